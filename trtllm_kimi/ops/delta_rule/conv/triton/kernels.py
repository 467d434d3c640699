"""Triton kernels for the width-4 causal convolution."""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.conv.call import ConvDecodeCall, ConvPrefillCall
from trtllm_kimi.ops.delta_rule.conv.triton.window import (
    HISTORY,
    convolve,
    load_taps,
    load_tokens,
    load_window,
    store_window,
    strided,
    window_after,
)

# A prefill program walks TOKENS tokens of CHANNELS channels, with UNROLL rows in flight.
TOKENS, CHANNELS, UNROLL, WARPS = 32, 128, 4, 1


@triton.jit
def _bit_range(begin: tl.tensor, end: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    """Set bits begin..end-1, clipped to 0..BITS-1, where BITS is at most 32."""
    begin = tl.minimum(tl.maximum(begin, 0), BITS)
    end = tl.minimum(tl.maximum(end, begin), BITS)
    one = tl.full((), 1, tl.int64)
    return ((one << end.to(tl.int64)) - (one << begin.to(tl.int64))).to(tl.int32)


@triton.jit
def _classify_tokens(
    cu_seqlens_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    num_sequences: tl.tensor,
    num_slots: tl.tensor,
    first: tl.tensor,
    TOKENS: tl.constexpr,
) -> tl.tuple:
    """Return two bit sets over a block's tokens: in a real sequence, and among its first three."""
    real = tl.zeros((32,), tl.int32)
    leading = tl.zeros((32,), tl.int32)
    for base in range(0, num_sequences, 32):
        rows = base + tl.arange(0, 32)
        exists = rows < num_sequences
        slot = tl.load(slots_ptr + rows, exists, other=-1)
        begin = tl.load(cu_seqlens_ptr + rows, exists, other=0).to(tl.int32) - first
        end = tl.load(cu_seqlens_ptr + rows + 1, exists, other=0).to(tl.int32) - first
        end = tl.where((slot >= 0) & (slot < num_slots), end, begin)
        real += _bit_range(begin, end, TOKENS)
        leading += _bit_range(begin, tl.minimum(begin + HISTORY, end), TOKENS)
    return tl.sum(real), tl.sum(leading)


@triton.jit(
    do_not_specialize=["num_tokens", "num_sequences", "num_slots", "num_snapshots"],
    do_not_specialize_on_alignment=[
        "cu_seqlens_ptr",
        "slots_ptr",
        "sources_ptr",
        "resumed_ptr",
        "snapshot_positions_ptr",
        "snapshot_slots_ptr",
    ],
)
def _conv_prefill_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    pool: tl.tuple,
    out_ptr: tl.tensor,
    cu_seqlens_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    resumed_ptr: tl.tensor,
    snapshot_positions_ptr: tl.tensor,
    snapshot_slots_ptr: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    num_tokens: tl.tensor,
    num_sequences: tl.tensor,
    num_slots: tl.tensor,
    num_snapshots: tl.tensor,
    C: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNROLL: tl.constexpr,
) -> None:
    """One job for each sequence, then one for each block of packed tokens.

    A sequence's job alone touches its windows, and writes the three outputs that depend on them.
    A block's job convolves straight across sequence boundaries and skips those outputs.
    """
    job = tl.program_id(0) // tl.cdiv(C, CHANNELS)
    channels = tl.program_id(0) % tl.cdiv(C, CHANNELS) * CHANNELS + tl.arange(0, CHANNELS)
    mask = (channels < C) | (C % CHANNELS == 0)
    x_ptrs, out_ptrs = x_ptr + channels, out_ptr + channels

    if job < num_sequences:
        slot = tl.load(slots_ptr + job).to(tl.int64)
        if (slot < 0) | (slot >= num_slots):
            return
        begin = tl.load(cu_seqlens_ptr + job).to(tl.int64)
        length = tl.minimum(tl.load(cu_seqlens_ptr + job + 1), num_tokens) - begin
        source = tl.load(sources_ptr + job).to(tl.int64)
        resumed = (source >= 0) & (source < num_slots)
        resumed &= False if resumed_ptr is None else tl.load(resumed_ptr + job) != 0
        initial = load_window(pool, source, channels, mask & resumed)
        sequence = (x_ptrs + begin * x_stride, x_stride)
        leading_rows = load_tokens(sequence, begin * 0, length, mask, HISTORY)
        final = window_after(sequence, initial, length, mask)
        history, taps = initial, load_taps(weight_ptr, channels, mask)
        for i in tl.static_range(HISTORY):
            y, history = convolve(history, leading_rows[i], taps)
            tl.store(out_ptrs + (begin + i) * out_stride, y, mask & (i < length))
        tl.debug_barrier()
        store_window(pool, slot, channels, final, mask)
        for entry in range(job * num_snapshots, (job + 1) * num_snapshots):
            position = tl.load(snapshot_positions_ptr + entry)
            target = tl.load(snapshot_slots_ptr + entry).to(tl.int64)
            if (target >= 0) & (target < num_slots) & (position >= 0) & (position <= length):
                snapshot = window_after(sequence, initial, position, mask)
                store_window(pool, target, channels, snapshot, mask)
    else:
        first = (job - num_sequences) * TOKENS
        packed = (x_ptrs, x_stride)
        window = load_tokens(packed, first - HISTORY, num_tokens, mask, HISTORY)
        rows = load_tokens(packed, first, num_tokens, mask, UNROLL)
        real, leading = _classify_tokens(
            cu_seqlens_ptr, slots_ptr, num_sequences, num_slots, first, TOKENS
        )
        taps = load_taps(weight_ptr, channels, mask)
        limit = tl.minimum(first + TOKENS, num_tokens)
        present = _bit_range(0, limit - first, TOKENS)
        computed, zeroed = present & real & ~leading, present & ~real
        window = (window[0].to(tl.float32), window[1].to(tl.float32), window[2].to(tl.float32))
        out_ptrs += first.to(tl.int64) * out_stride
        for base in range(0, TOKENS, UNROLL):
            upcoming = load_tokens(packed, first + base + UNROLL, limit, mask, UNROLL)
            for i in tl.static_range(UNROLL):
                y, window = convolve(window, rows[i].to(tl.float32), taps)
                tl.store(out_ptrs, y, mask & (computed & (1 << i) != 0))
                tl.store(out_ptrs, 0.0, mask & (zeroed & (1 << i) != 0))
                out_ptrs += out_stride
            rows, computed, zeroed = upcoming, computed >> UNROLL, zeroed >> UNROLL


@triton.jit(do_not_specialize=["num_slots"], do_not_specialize_on_alignment=["slots_ptr"])
def _conv_decode_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    pool: tl.tuple,
    out_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    num_slots: tl.tensor,
    C: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    mask = channels < C
    slot = tl.load(slots_ptr + row).to(tl.int64)
    real = (slot >= 0) & (slot < num_slots)
    x = tl.load(x_ptr + row * x_stride + channels, mask)
    taps = load_taps(weight_ptr, channels, mask)
    y, window = convolve(load_window(pool, slot, channels, mask & real), x, taps)
    tl.store(out_ptr + row * out_stride + channels, tl.where(real, y, 0.0), mask)
    tl.debug_barrier()
    store_window(pool, slot, channels, window, mask & real)


def conv_prefill(call: ConvPrefillCall) -> None:
    """Launch the prefill kernel on checked arguments."""
    x, weight, conv_pool, state_indices, cu_seqlens, has_initial_states = call[:6]
    initial_state_indices, snapshot_positions, snapshot_indices, out = call[6:]
    tokens, channels = x.shape
    sequences = state_indices.shape[0]
    if snapshot_positions is None or snapshot_indices is None:
        # Empty tables, not None, which would compile a second kernel.
        snapshot_positions = snapshot_indices = state_indices.unsqueeze(1)[:, :0]
    jobs = sequences + -(-tokens // TOKENS)
    _conv_prefill_kernel[(jobs * -(-channels // CHANNELS),)](
        x,
        weight,
        strided(conv_pool),
        out,
        cu_seqlens,
        state_indices,
        initial_state_indices,
        has_initial_states,
        snapshot_positions,
        snapshot_indices,
        x.stride(0),
        out.stride(0),
        tokens,
        sequences,
        conv_pool.shape[0],
        snapshot_indices.shape[1],
        channels,
        TOKENS,
        CHANNELS,
        UNROLL,
        num_warps=WARPS,
    )


def conv_decode(call: ConvDecodeCall) -> None:
    """Launch the decode kernel on checked arguments."""
    x, weight, conv_pool, state_indices, out = call
    batch, channels = x.shape
    block = 256
    _conv_decode_kernel[(batch, -(-channels // block))](
        x,
        weight,
        strided(conv_pool),
        out,
        state_indices,
        x.stride(0),
        out.stride(0),
        conv_pool.shape[0],
        channels,
        block,
    )
