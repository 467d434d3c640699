"""How the portable kernels deal a batch to programs, on the device, from its live lengths.

An item is up to `item_rows` of a request's query rows, and takes all of the request's cache in
tiles of BLOCK_N, or one tile if that is empty. The tiles of all items are laid end to end and each
split takes an equal run of them, however uneven the lengths. A split finishes the items that lie
wholly inside its run. For the at most two others it leaves a partial result: in its slot 1 if the
item starts there, else in its slot 0.

`batch` is the tuple (seq_lens, cu_seqlens or None, requests, query tokens, heads, capacity,
item_rows).
"""

import triton
import triton.language as tl

_SCAN = tl.constexpr(256)  # Requests read at a time.


@triton.jit
def first_row_of(batch: tl.tuple, request: tl.tensor) -> tl.tensor:
    cu_seqlens, requests, tokens, heads = batch[1], batch[2], batch[3], batch[4]
    if cu_seqlens is None:
        return request * (tokens // requests) * heads
    else:
        return tl.minimum(tl.maximum(tl.load(cu_seqlens + request), 0), tokens) * heads


@triton.jit
def read_request(
    batch: tl.tuple, request: tl.tensor, BLOCK_N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a request's first query row, its query rows, its length and its tiles."""
    seq_lens, requests, capacity = batch[0], batch[2], batch[5]
    inside = tl.minimum(request, requests - 1)
    first_row = first_row_of(batch, inside)
    rows = tl.where(
        request < requests, tl.maximum(first_row_of(batch, inside + 1) - first_row, 0), 0
    )
    length = tl.minimum(tl.maximum(tl.load(seq_lens + inside), 0), capacity)
    return first_row, rows, length, tl.maximum(tl.cdiv(length, BLOCK_N), 1)


@triton.jit
def locate(
    batch: tl.tuple, place: tl.tensor, BLOCK_N: tl.constexpr, IN_ITEMS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Find the batch's tile or item number `place`.

    Return its request, its number within that, and the tiles ahead of the request.
    """
    request = 0
    ahead = 0
    tiles_ahead = 0
    scanned = 0
    for base in range(0, batch[2], _SCAN):
        _, rows, _, tiles = read_request(batch, base + tl.arange(0, _SCAN), BLOCK_N)
        items = tl.cdiv(rows, batch[6])
        counts = items if IN_ITEMS else items * tiles
        is_ahead = scanned + tl.cumsum(counts, 0) <= place
        request += tl.sum(is_ahead.to(tl.int32))
        ahead += tl.sum(tl.where(is_ahead, counts, 0))
        tiles_ahead += tl.sum(tl.where(is_ahead, items * tiles, 0))
        scanned += tl.sum(counts)
    return request, place - ahead, tiles_ahead


@triton.jit
def count_tiles(batch: tl.tuple, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Return the tiles of all items."""
    total = 0
    for base in range(0, batch[2], _SCAN):
        _, rows, _, tiles = read_request(batch, base + tl.arange(0, _SCAN), BLOCK_N)
        total += tl.sum(tl.cdiv(rows, batch[6]) * tiles)
    return total
