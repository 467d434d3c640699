"""The fused Triton kernel for `kda_verify`."""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.conv.triton.window import (
    convolve,
    load_taps,
    load_window,
    store_window,
    window_after,
)
from trtllm_kimi.ops.delta_rule.norm.triton.kernel import gated_norm
from trtllm_kimi.ops.delta_rule.step import tuning
from trtllm_kimi.ops.delta_rule.step.call import VerifyCall
from trtllm_kimi.ops.delta_rule.step.triton.commit import clamp, load_record, replay
from trtllm_kimi.ops.delta_rule.step.triton.token import (
    UNSPECIALISED,
    StepArguments,
    decay_of,
    delta_rule,
    fold,
    gate_channels,
    load_gate_parameters,
    prepare_beta,
    prepare_keys,
    row_ptr,
    rows_of,
    step_arguments,
    tile_offsets,
)


@triton.jit
def _load_token(
    sources: tl.tuple, offsets: tl.tuple, token: tl.tensor, stop: tl.tensor
) -> tl.tuple:
    loaded: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        x = tl.load(row_ptr(sources[i], token) + offsets[i], token < stop)
        loaded = loaded + (x,)  # noqa: RUF005
    return loaded


@triton.jit
def _accepted_window(
    conv: tl.tuple,
    slot: tl.tensor,
    inputs_ptr: tl.tensor,
    channels: tl.tensor,
    accepted: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    window = load_window(conv, slot, channels, channels < C)
    return window_after((inputs_ptr + channels, C), window, accepted, channels < C)


@triton.jit
def _write_zeros(out: tl.tuple, begin: tl.tensor, end: tl.tensor, values: tl.tensor) -> None:
    for token in range(begin, end):
        tl.store(row_ptr(out, token) + values, 0.0)


@triton.jit(
    do_not_specialize=[
        *UNSPECIALISED, "record_rows_ptr", "record_rows_stride", "num_records",
        "accepted_ptr", "bounds_ptr", "tokens", "count",
    ]
)  # fmt: skip
def _kda_verify_kernel(
    step: StepArguments,
    conv: tl.tuple,
    g_ptr: tl.tensor,
    g_stride: tl.tensor,
    beta_ptr: tl.tensor,
    beta_stride: tl.tensor,
    slots_ptr: tl.tensor,
    slots_stride: tl.tensor,
    num_slots: tl.tensor,
    H: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    PER_HEAD_GATE: tl.constexpr,
    L2_NORM: tl.constexpr,
    BETA_SIGMOID: tl.constexpr,
    SILU_GATE: tl.constexpr,
    steps: tl.tuple,
    conv_inputs: tl.tuple,
    record_rows_ptr: tl.tensor,
    record_rows_stride: tl.tensor,
    num_records: tl.tensor,
    accepted_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    tokens: tl.tensor,
    count: tl.tensor,
    CAPACITY: tl.constexpr,
    FOLD: tl.constexpr,
) -> None:
    """A program takes one request's key head, and in turn each value head that reads it.

    It alone touches their windows and records. A state is read once, written once after the
    replay, and then carried through the new tokens in registers. With `bounds_ptr`, `count` is
    the most of those that a request has.
    """
    GROUP: tl.constexpr = H // KEY_HEADS
    C: tl.constexpr = 2 * KEY_HEADS * K + H * V
    request, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    keys, rows = key_head * K + tl.arange(0, K), tl.arange(0, V)

    slot = tl.load(row_ptr((slots_ptr, slots_stride), request))
    record_row = tl.load(row_ptr((record_rows_ptr, record_rows_stride), request))
    real = (slot >= 0) & (slot < num_slots) & (record_row >= 0) & (record_row < num_records)
    accepted = tl.zeros((), tl.int32)
    if accepted_ptr is not None:
        accepted = clamp(tl.load(accepted_ptr + request), 0, CAPACITY)
    first, end = request * count, request * count + count
    if bounds_ptr is not None:
        first = clamp(tl.load(bounds_ptr + request), 0, tokens)
        end = clamp(tl.load(bounds_ptr + request + 1), first, tokens)
    stop = tl.where(real, tl.minimum(end, first + count), first)
    # The first and last requests also zero the tokens that belong to none.
    end = tl.where(request + 1 == tl.num_programs(0) // KEY_HEADS, tokens, end)
    for value_head in range(key_head * GROUP, (key_head + 1) * GROUP):
        _write_zeros(step.out, 0, tl.where(request == 0, first, 0), value_head * V + rows)
        _write_zeros(step.out, stop, end, value_head * V + rows)
    if (not real) | ((stop == first) & (accepted == 0)):
        return

    if conv is not None:
        k_channels, inputs_ptr = KEY_HEADS * K + keys, row_ptr(conv_inputs, record_row)
        q_start = _accepted_window(conv, slot, inputs_ptr, keys, accepted, C)
        k_start = _accepted_window(conv, slot, inputs_ptr, k_channels, accepted, C)
        q_taps = load_taps(step.conv_weight, keys, keys >= 0)
        k_taps = load_taps(step.conv_weight, k_channels, keys >= 0)
    for member in tl.static_range(GROUP):
        head = key_head * GROUP + member
        values, gates = head * V + rows, gate_channels(head, K, PER_HEAD_GATE)
        sources = (step.q, step.k, step.v, (g_ptr, g_stride), (beta_ptr, beta_stride))
        offsets = (keys, keys, values, gates, head)
        upcoming = _load_token(sources, offsets, first, stop)
        gate_parameters = load_gate_parameters(step, head, gates)
        if step.output_gate is not None:
            norm_weight = tl.load(step.norm_weight + rows)
        if conv is not None:
            v_channels = 2 * KEY_HEADS * K + values
            q_window, k_window = q_start, k_start
            v_window = _accepted_window(conv, slot, inputs_ptr, v_channels, accepted, C)
            v_taps = load_taps(step.conv_weight, v_channels, rows >= 0)
        tile_ptrs = row_ptr(step.state, slot) + head * V * K + tile_offsets(V, K, FOLD)
        record_ptr = row_ptr(steps, record_row) + head * (CAPACITY * (2 * K + V))
        record = load_record(record_ptr, rows, accepted > 0, K)
        state = tl.load(tile_ptrs).to(tl.float32)
        if accepted_ptr is not None:
            state, _ = replay(state, record, record_ptr, rows, 0, accepted, accepted, K, V)
            tl.store(tile_ptrs, state, accepted > 0)

        # The old windows and records have been read by every warp before any overwrites them.
        tl.debug_barrier()
        if conv is not None:
            store_window(conv, slot, v_channels, v_window, accepted > 0)
            if member == 0:
                store_window(conv, slot, keys, q_window, accepted > 0)
                store_window(conv, slot, k_channels, k_window, accepted > 0)
        for token in range(first, stop):
            q, k, v, g, beta = upcoming
            upcoming = _load_token(sources, offsets, token + 1, stop)
            if step.output_gate is not None:
                output_gate = tl.load(row_ptr(step.output_gate, token) + values)
            if conv is not None:
                tl.store(inputs_ptr + (token - first) * C + v_channels, v)
                if member == 0:
                    tl.store(inputs_ptr + (token - first) * C + keys, q)
                    tl.store(inputs_ptr + (token - first) * C + k_channels, k)
                q, q_window = convolve(q_window, q, q_taps)
                k, k_window = convolve(k_window, k, k_taps)
                v, v_window = convolve(v_window, v, v_taps)
            decay = decay_of(step, g, gate_parameters)
            q, k = prepare_keys(q, k, step.scale, L2_NORM)
            beta = prepare_beta(beta, BETA_SIGMOID)
            state, out, update = delta_rule(
                state, fold(q, state), fold(k, state), v.to(tl.float32), fold(decay, state), beta
            )
            tl.store(record_ptr + tl.arange(0, K), decay)
            tl.store(record_ptr + K + tl.arange(0, K), k)
            tl.store(record_ptr + 2 * K + rows, update)
            record_ptr += 2 * K + V
            if step.output_gate is not None:
                out = gated_norm(out, output_gate, norm_weight, step.norm_eps, V, SILU_GATE)
            tl.store(row_ptr(step.out, token) + values, out)


def verify(verify_call: VerifyCall) -> None:
    """Launch the kernel."""
    call, (records, record_rows, num_accepted, bounds, count) = verify_call
    tokens, key_heads, key_size = call.inputs.q.shape
    tile = tuning.VERIFY_TILE.choose(key_size=key_size, value_size=call.out.shape[2])
    _kda_verify_kernel[(call.state_indices.shape[0] * key_heads,)](
        *step_arguments(call), *map(rows_of, records), *rows_of(record_rows), len(records.steps),
        num_accepted, bounds, tokens, count, records.capacity, tile.fold, num_warps=tile.warps,
    )  # fmt: skip
