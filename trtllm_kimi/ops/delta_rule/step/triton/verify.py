"""The fused Triton kernel for `kda_verify`."""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.conv.triton.window import convolve, load_taps, store_window
from trtllm_kimi.ops.delta_rule.norm.triton.kernel import gated_norm
from trtllm_kimi.ops.delta_rule.step import tuning
from trtllm_kimi.ops.delta_rule.step.call import VerifyCall
from trtllm_kimi.ops.delta_rule.step.triton.commit import accepted_window, commit_state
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
def _load_token(sources: tl.tuple, offsets: tl.tuple, token: tl.tensor) -> tl.tuple:
    loaded: tl.tuple = ()
    for i in tl.static_range(len(sources)):
        loaded = loaded + (tl.load(row_ptr(sources[i], token) + offsets[i]),)  # noqa: RUF005
    return loaded


@triton.jit(do_not_specialize=[*UNSPECIALISED, "accepted_ptr", "count"])
def _kda_verify_kernel(
    step: StepArguments,
    g_ptr: tl.tensor,
    g_stride: tl.tensor,
    beta_ptr: tl.tensor,
    beta_stride: tl.tensor,
    slots_ptr: tl.tensor,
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
    accepted_ptr: tl.tensor,
    count: tl.tensor,
    CAPACITY: tl.constexpr,
    FOLD: tl.constexpr,
) -> None:
    """A program takes one request's key head, and in turn each value head that reads it.

    It alone touches their windows and records. A state is read once, written once after the
    replay, and then carried through the `count` new tokens in registers.
    """
    GROUP: tl.constexpr = H // KEY_HEADS
    C: tl.constexpr = 2 * KEY_HEADS * K + H * V
    request, key_head = tl.program_id(0) // KEY_HEADS, tl.program_id(0) % KEY_HEADS
    first, last = request * count, request * count + count - 1
    keys, rows = key_head * K + tl.arange(0, K), tl.arange(0, V)

    slot = tl.load(slots_ptr + request)
    accepted = tl.minimum(tl.maximum(tl.load(accepted_ptr + request), 0), CAPACITY).to(tl.int32)
    if (slot < 0) | (slot >= num_slots):
        for token in range(first, last + 1):
            for head in range(key_head * GROUP, (key_head + 1) * GROUP):
                tl.store(row_ptr(step.out, token) + head * V + rows, 0.0)
        return

    if step.conv is not None:
        k_channels = KEY_HEADS * K + keys
        q_start = accepted_window(step.conv, conv_inputs, slot, keys, accepted, C)
        k_start = accepted_window(step.conv, conv_inputs, slot, k_channels, accepted, C)
        q_taps = load_taps(step.conv_weight, keys, keys >= 0)
        k_taps = load_taps(step.conv_weight, k_channels, keys >= 0)
    for member in tl.static_range(GROUP):
        head = key_head * GROUP + member
        values, gates = head * V + rows, gate_channels(head, K, PER_HEAD_GATE)
        sources = (step.q, step.k, step.v, (g_ptr, g_stride), (beta_ptr, beta_stride))
        offsets = (keys, keys, values, gates, head)
        upcoming = _load_token(sources, offsets, first)
        gate_parameters = load_gate_parameters(step, head, gates)
        if step.output_gate is not None:
            norm_weight = tl.load(step.norm_weight + rows)
        if step.conv is not None:
            v_channels = 2 * KEY_HEADS * K + values
            q_window, k_window = q_start, k_start
            v_window = accepted_window(step.conv, conv_inputs, slot, v_channels, accepted, C)
            v_taps = load_taps(step.conv_weight, v_channels, rows >= 0)
        tile_ptrs = row_ptr(step.state, slot) + head * V * K + tile_offsets(V, K, FOLD)
        record_ptr = row_ptr(steps, slot) + head * (CAPACITY * (2 * K + V))
        state = commit_state(tile_ptrs, record_ptr, rows, accepted, K, V)

        # The old windows and records have been read by every warp before any overwrites them.
        tl.debug_barrier()
        if step.conv is not None:
            window_ptr, inputs_ptr = row_ptr(step.conv, slot), row_ptr(conv_inputs, slot)
            store_window(window_ptr, v_channels, v_window, accepted > 0)
            if member == 0:
                store_window(window_ptr, keys, q_window, accepted > 0)
                store_window(window_ptr, k_channels, k_window, accepted > 0)
        for token in range(first, last + 1):
            q, k, v, g, beta = upcoming
            upcoming = _load_token(sources, offsets, tl.minimum(token + 1, last))
            if step.output_gate is not None:
                output_gate = tl.load(row_ptr(step.output_gate, token) + values)
            if step.conv is not None:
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
    call, records, num_accepted = verify_call
    batch = call.state_indices.shape[0]
    tokens, key_heads, key_size = call.inputs.q.shape
    tile = tuning.VERIFY_TILE.choose(key_size=key_size, value_size=call.out.shape[2])
    _kda_verify_kernel[(batch * key_heads,)](
        *step_arguments(call), *map(rows_of, records), num_accepted, tokens // batch,
        records.capacity, tile.fold, num_warps=tile.warps,
    )  # fmt: skip
