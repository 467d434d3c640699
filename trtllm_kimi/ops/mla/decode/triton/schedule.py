"""How the portable kernels deal a batch to programs, on the device, from its live lengths.

Each request is cut into tiles of BLOCK_N rows, and an empty one counts as one tile. The tiles of
all requests are laid end to end and each split takes an equal run of them, however uneven the
lengths. A split finishes the requests that lie wholly inside its run. For the at most two others
it leaves a partial result: in its slot 1 if the request starts there, else in its slot 0.
"""

import triton
import triton.language as tl

_SCAN = tl.constexpr(256)  # Requests read at a time.


@triton.jit
def load_length(seq_lens: tl.tensor, request: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(seq_lens + request), 0), capacity)


@triton.jit
def count_tiles(length: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    return tl.maximum(tl.cdiv(length, BLOCK_N), 1)


@triton.jit
def _scan_tiles(
    seq_lens: tl.tensor, request: tl.tensor, batch: tl.tensor, capacity: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    length = load_length(seq_lens, tl.minimum(request, batch - 1), capacity)
    return tl.where(request < batch, count_tiles(length, BLOCK_N), 0)


@triton.jit
def sum_tiles(
    seq_lens: tl.tensor, request: tl.tensor, batch: tl.tensor, capacity: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the number of tiles ahead of `request`, and in the whole batch."""
    ahead = 0
    total = 0
    for base in range(0, batch, _SCAN):
        i_request = base + tl.arange(0, _SCAN)
        tiles = _scan_tiles(seq_lens, i_request, batch, capacity, BLOCK_N)
        ahead += tl.sum(tl.where(i_request < request, tiles, 0))
        total += tl.sum(tiles)
    return ahead, total


@triton.jit
def locate_tile(
    seq_lens: tl.tensor, tile: tl.tensor, batch: tl.tensor, capacity: tl.tensor,
    BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the request that holds the batch's `tile`, and the tile's index within it."""
    request = 0
    ahead = 0
    scanned = 0
    for base in range(0, batch, _SCAN):
        tiles = _scan_tiles(seq_lens, base + tl.arange(0, _SCAN), batch, capacity, BLOCK_N)
        is_ahead = scanned + tl.cumsum(tiles, 0) <= tile
        request += tl.sum(is_ahead.to(tl.int32))
        ahead += tl.sum(tl.where(is_ahead, tiles, 0))
        scanned += tl.sum(tiles)
    return request, tile - ahead
