"""The serial half of the portable prefill: carry the state through a row's prepared chunks.

Every product has the value axis as its rows, so the float32 state [V, K] stays in accumulator
registers and is itself the left operand:

    update = v^T solve^T + S k_in^T
    output = scale (S q_in^T + update qk^T)
    S      = S diag(decay) + update k_out
"""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.prefill.triton.pieces import first_chunk, load_bound


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor | None = None) -> tl.tensor:
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def _row_units(state: tl.tensor, update: tl.tensor) -> tl.tensor:
    """Return the power of two that brings each row's largest entry to between 64 and 128.

    The state's range is float32's. In these units it, and the sums over its rows, fit float16.
    """
    largest = tl.maximum(tl.max(tl.abs(state), 1), tl.max(tl.abs(update), 1))
    exponent = tl.maximum(largest, 2.0**-100).to(tl.int32, bitcast=True) & 0x7F800000
    return exponent.to(tl.float32, bitcast=True)[:, None] / 64


@triton.jit
def _advance(
    state: tl.tensor,
    v: tl.tensor,
    scratch_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    live: tl.tensor,
    K: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the state after a chunk, and the chunk's unscaled output [V, CHUNK]."""
    rows_ptr = scratch_ptr + tl.arange(0, CHUNK)[:, None] * (3 * K + 2 * CHUNK)
    wide_ptr = rows_ptr + tl.arange(0, K)[None, :]
    square_ptr = rows_ptr + 3 * K + tl.arange(0, CHUNK)[None, :]
    q_in = tl.load(wide_ptr, live, 0.0)
    k_in = tl.load(wide_ptr + K, live, 0.0)
    k_out = tl.load(wide_ptr + 2 * K, live, 0.0)
    qk = tl.load(square_ptr, live, 0.0)
    solve = tl.load(square_ptr + CHUNK, live, 0.0)
    decay = tl.load(decay_ptr + tl.arange(0, K))

    update = _dot(tl.trans(v), tl.trans(solve))
    if v.dtype == tl.float16:
        unit = _row_units(state, update)
        state, update = state / unit, update / unit
    operand = state.to(v.dtype)
    update = _dot(operand, tl.trans(k_in), update).to(v.dtype)
    output = _dot(operand, tl.trans(q_in))
    state = _dot(update, k_out, state * decay[None, :])
    output = _dot(update, tl.trans(qk), output)
    if v.dtype == tl.float16:
        state, output = state * unit, output * unit
    return state, output


@triton.jit
def _is_slot(slot: tl.tensor, slots: tl.tensor) -> tl.tensor:
    return (slot >= 0) & (slot < slots)


@triton.jit(
    do_not_specialize=["tokens", "slots", "row_pieces", "heads", "any_resumed"],
    do_not_specialize_on_alignment=[
        "bounds_ptr",
        "slots_ptr",
        "sources_ptr",
        "resumed_ptr",
    ],
)
def run_chunks(
    v_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    resumed_ptr: tl.tensor,
    piece_slots_ptr: tl.tensor,
    v_pitch: tl.tensor,
    out_pitch: tl.tensor,
    pool_pitch: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    row_pieces: tl.tensor,
    heads: tl.tensor,
    any_resumed: tl.tensor,
    scale: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    CHUNK: tl.constexpr,
    BLOCK_V: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Run one row for BLOCK_V values of one head. Neighbouring programs share scratch in L2."""
    BLOCKS: tl.constexpr = V // BLOCK_V
    row, head = tl.program_id(0) // BLOCKS // heads, tl.program_id(0) // BLOCKS % heads
    value = head * V + tl.program_id(0) % BLOCKS * BLOCK_V + tl.arange(0, BLOCK_V)
    in_slot = value[:, None] * K + tl.arange(0, K)[None, :]
    offset = tl.arange(0, CHUNK)[:, None]

    own_slot = tl.load(slots_ptr + row).to(tl.int64)
    source = tl.load(sources_ptr + row).to(tl.int64)
    real = _is_slot(own_slot, slots)
    resumed = tl.load(resumed_ptr + row, any_resumed != 0, 0) != 0
    resumed &= real & _is_slot(source, slots)
    state = tl.zeros((BLOCK_V, K), tl.float32)
    if resumed:
        state = tl.load(pool_ptr + source * pool_pitch + in_slot).to(tl.float32)

    row_start = load_bound(bounds_ptr, row * row_pieces, tokens)
    last_piece = (row + 1) * row_pieces - 1
    for piece in range(row * row_pieces, last_piece + 1):
        start = load_bound(bounds_ptr, piece, tokens)
        end = load_bound(bounds_ptr, piece + 1, tokens)
        chunk = first_chunk(start, piece, CHUNK).to(tl.int64)
        for place in tl.range(tl.cdiv(end - start, CHUNK), num_stages=STAGES):
            first = start.to(tl.int64) + place * CHUNK
            live = offset < end - start - place * CHUNK
            v = tl.load(v_ptr + (first + offset) * v_pitch + value[None, :], live, 0.0)
            state, output = _advance(
                state,
                v,
                scratch_ptr + (head.to(tl.int64) * tokens + first) * (3 * K + 2 * CHUNK),
                decay_ptr + ((chunk + place) * heads + head) * K,
                live,
                K,
                CHUNK,
            )
            output = tl.trans(tl.where(real, output * scale, 0.0).to(v.dtype))
            tl.store(out_ptr + (first + offset) * out_pitch + value[None, :], output, live)
        slot = tl.load(piece_slots_ptr + piece, piece < last_piece, own_slot)
        unchanged = resumed & (slot == source) & (end == row_start)
        if real & _is_slot(slot, slots) & ~unchanged:
            tl.store(pool_ptr + slot * pool_pitch + in_slot, state)
