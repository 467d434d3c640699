"""How the portable prefill divides its tokens.

A piece is a run of one row's tokens after which a state is written: the whole row, or the stretch
between two snapshots. `bounds` holds the pieces' token offsets, as `cu_seqlens` holds the rows'.
Chunks start afresh in each piece.
"""

import triton
import triton.language as tl


@triton.jit
def load_bound(bounds_ptr: tl.tensor, index: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """Return a token offset, clamped so that a wrong one cannot lead outside the tensors."""
    return tl.minimum(tl.maximum(tl.load(bounds_ptr + index), 0), tokens).to(tl.int32)


@triton.jit
def first_chunk(piece_start: tl.tensor, piece: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """Number a piece's first chunk with no prefix sum, by allowing each piece one partial chunk."""
    return piece_start // CHUNK + piece


@triton.jit
def find_piece(
    bounds_ptr: tl.tensor,
    pieces: tl.tensor,
    tokens: tl.tensor,
    chunk: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Return the piece that a chunk number falls to, and its place there, which may be unused."""
    low, high = 0, pieces
    while high - low > 1:
        middle = (low + high) // 2
        reached = first_chunk(load_bound(bounds_ptr, middle, tokens), middle, CHUNK) <= chunk
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle)
    return low, chunk - first_chunk(load_bound(bounds_ptr, low, tokens), low, CHUNK)


@triton.jit
def _stops(
    positions_ptr: tl.tensor, entry: tl.tensor, snapshots: tl.tensor, length: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Return where each entry ends a piece, and whether it asks for a state within the row."""
    position = tl.load(positions_ptr + entry, entry < snapshots, -1)
    within = (position >= 0) & (position <= length)
    return tl.where(within, position, length), within


@triton.jit(
    do_not_specialize=["snapshots"],
    do_not_specialize_on_alignment=["cu_seqlens_ptr", "positions_ptr", "snapshot_slots_ptr"],
)
def cut_at_snapshots(
    cu_seqlens_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    snapshot_slots_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    piece_slots_ptr: tl.tensor,
    snapshots: tl.tensor,
) -> None:
    """Sort one of a row's `snapshots + 1` stops into place. Unused ones make empty last pieces."""
    BLOCK: tl.constexpr = 128
    row, entry = tl.program_id(0) // (snapshots + 1), tl.program_id(0) % (snapshots + 1)
    start = tl.load(cu_seqlens_ptr + row)
    length = tl.load(cu_seqlens_ptr + row + 1) - start
    positions_ptr += row * snapshots
    stop, within = _stops(positions_ptr, entry, snapshots, length)
    piece = row * (snapshots + 1)
    for block in range(0, snapshots, BLOCK):
        other = block + tl.arange(0, BLOCK)
        other_stop, _ = _stops(positions_ptr, other, snapshots, length)
        earlier = (other_stop < stop) | ((other_stop == stop) & (other < entry))
        piece += tl.sum(earlier.to(tl.int32))
    slot = tl.load(snapshot_slots_ptr + row * snapshots + entry, within, -1)
    tl.store(piece_slots_ptr + piece, slot)
    tl.store(bounds_ptr + piece + 1, start + stop)
    if tl.program_id(0) == 0:
        tl.store(bounds_ptr, start)
