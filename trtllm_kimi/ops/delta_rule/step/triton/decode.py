"""The Triton kernel for `kda_decode`."""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.conv.triton.window import (
    convolve,
    load_taps,
    load_window,
    store_window,
)
from trtllm_kimi.ops.delta_rule.norm.triton.kernel import gated_norm
from trtllm_kimi.ops.delta_rule.step import tuning
from trtllm_kimi.ops.delta_rule.step.call import StepCall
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
    step_arguments,
    tile_offsets,
)


@triton.jit
def _load_conv(
    step: StepArguments, conv: tl.tuple, slot: tl.tensor, channels: tl.tensor
) -> tl.tuple:
    everywhere = channels >= 0
    window = load_window(conv, slot, channels, everywhere)
    return window, load_taps(step.conv_weight, channels, everywhere)


@triton.jit(do_not_specialize=UNSPECIALISED)
def _kda_decode_kernel(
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
    HEADS: tl.constexpr,
    SPAN: tl.constexpr,
    ROWS: tl.constexpr,
    FOLD: tl.constexpr,
) -> None:
    """A program takes SPAN state rows of HEADS heads of one request, ROWS at a time.

    With a convolution it takes every head that reads its q and k, whole: no other program may
    read a window that this one shifts.
    """
    TILES: tl.constexpr = SPAN // ROWS
    PER_REQUEST: tl.constexpr = H * V // (HEADS * SPAN)
    request = tl.program_id(0) // PER_REQUEST
    first = tl.program_id(0) % PER_REQUEST * (HEADS * SPAN)
    keys = first // V // (H // KEY_HEADS) * K + tl.arange(0, K)
    out_ptr = row_ptr(step.out, request)

    slot = tl.load(row_ptr((slots_ptr, slots_stride), request))
    if (slot < 0) | (slot >= num_slots):
        for i in tl.static_range(HEADS):
            tl.store(out_ptr + first + i * SPAN + tl.arange(0, SPAN), 0.0)
        return

    tile_ptrs = row_ptr(step.state, slot) + first * K + tile_offsets(ROWS, K, FOLD)
    for i in tl.static_range(HEADS):
        head = first // V + i
        values = first + i * SPAN + tl.arange(0, SPAN)
        gates = gate_channels(head, K, PER_HEAD_GATE)
        # Every load is issued before the first use, so that their latencies overlap.
        g = tl.load(row_ptr((g_ptr, g_stride), request) + gates)
        beta = tl.load(row_ptr((beta_ptr, beta_stride), request) + head)
        gate_parameters = load_gate_parameters(step, head, gates)
        v = tl.load(row_ptr(step.v, request) + values)
        if step.output_gate is not None:
            output_gate = tl.load(row_ptr(step.output_gate, request) + values)
            norm_weight = tl.load(step.norm_weight + tl.arange(0, V))
        if conv is not None:
            v_window, v_taps = _load_conv(step, conv, slot, 2 * KEY_HEADS * K + values)
        if i == 0:
            q = tl.load(row_ptr(step.q, request) + keys)
            k = tl.load(row_ptr(step.k, request) + keys)
            if conv is not None:
                q_window, q_taps = _load_conv(step, conv, slot, keys)
                k_window, k_taps = _load_conv(step, conv, slot, KEY_HEADS * K + keys)
            upcoming = tl.load(tile_ptrs)
            if conv is not None:
                q, q_window = convolve(q_window, q, q_taps)
                k, k_window = convolve(k_window, k, k_taps)
            q, k = prepare_keys(q, k, step.scale, L2_NORM)
            q, k = fold(q, upcoming), fold(k, upcoming)
        if conv is not None:
            v, v_window = convolve(v_window, v, v_taps)
            tl.debug_barrier()
            store_window(conv, slot, 2 * KEY_HEADS * K + values, v_window, values >= 0)
            if i == 0:
                store_window(conv, slot, keys, q_window, keys >= 0)
                store_window(conv, slot, KEY_HEADS * K + keys, k_window, keys >= 0)
        decay = fold(decay_of(step, g, gate_parameters), upcoming)
        beta = prepare_beta(beta, BETA_SIGMOID)
        v = v.to(tl.float32)

        out = tl.zeros((TILES, ROWS), tl.float32)
        for j in tl.static_range(TILES):
            state = upcoming.to(tl.float32)
            if i + 1 < HEADS or j + 1 < TILES:
                upcoming = tl.load(tile_ptrs + ROWS * K)
            v_part = v if TILES == 1 else tl.gather(v, j * ROWS + tl.arange(0, ROWS), 0)
            state, out_part, _ = delta_rule(state, q, k, v_part, decay, beta)
            tl.store(tile_ptrs, state)
            out = tl.where(tl.arange(0, TILES)[:, None] == j, out_part[None, :], out)
            tile_ptrs += ROWS * K
        out = tl.reshape(out, (SPAN,))
        if step.output_gate is not None:
            out = gated_norm(out, output_gate, norm_weight, step.norm_eps, V, SILU_GATE)
        tl.store(out_ptr + values, out)


def run(call: StepCall) -> None:
    """Launch the kernel."""
    batch, heads, value_size = call.out.shape
    _, key_heads, key_size = call.inputs.q.shape
    whole_heads = call.conv_pool is not None or call.output_gate is not None
    tile = tuning.DECODE_TILE.choose(
        key_size=key_size, value_size=value_size, whole_heads=whole_heads
    )
    span = value_size if whole_heads else tile.rows
    group = 1 if call.conv_pool is None else heads // key_heads
    grid = (batch * heads * value_size // (group * span),)
    _kda_decode_kernel[grid](
        *step_arguments(call), group, span, tile.rows, tile.fold, num_warps=tile.warps
    )
