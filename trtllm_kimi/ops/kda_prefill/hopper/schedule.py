"""The cost model that decides whether, and how finely, long sequences are cut into pieces."""

import functools
from typing import NamedTuple

# One lane of the scan looks at each place.
MAX_PLACES = 32
# Costs are in tokens of one block's recurrence.
_BLOCK_START = 128  # filling the pipeline, and moving the state in and out
_SCAN_STEP = 32
_EXTRA_LAUNCHES = 128


class Cut(NamedTuple):
    """A row is cut into `length // piece_tokens` pieces if those are at least `least_pieces`."""

    piece_tokens: int
    least_pieces: int


@functools.lru_cache(maxsize=1024)
def choose_cut(tokens: int, rows: int, heads: int, blocks: int) -> Cut | None:
    """Return the rule for a batch, or None if cutting cannot pay, when `blocks` run at once.

    The lengths are on the device, so the rule comes from shapes alone. If cutting pays for rows
    of equal length, that fixes the size of a piece. Otherwise the size is the best for one row
    that holds nearly all tokens, and only rows that gain from it are cut.
    """
    length = tokens // rows
    if pieces := _best_pieces(length, rows, heads, blocks):
        return Cut(length // pieces, 3)
    pieces = _best_pieces(tokens, 1, heads, blocks)
    if not pieces:
        return None
    piece_tokens = tokens // pieces
    # Just-under-full rows would lose a piece to rounding, and with few pieces, the whole gain.
    piece_tokens -= piece_tokens // 16 if pieces <= 4 else 0
    least = max(3, length // piece_tokens + 1)
    while least <= pieces and not _pays(least, piece_tokens, heads, blocks):
        least += 1
    return Cut(piece_tokens, least) if least <= pieces else None


def _best_pieces(length: int, rows: int, heads: int, blocks: int) -> int:
    """Return the quickest number of pieces for rows of one length, or 0 to leave them whole."""
    costs = {0: _whole_cost(length, rows * heads, blocks)}
    for pieces in range(3, min((MAX_PLACES - 1) // rows, length // _BLOCK_START) + 1):
        costs[pieces] = _cut_cost(pieces, length // pieces, rows, heads, blocks)
    return min(costs, key=costs.__getitem__)


def _pays(pieces: int, piece_tokens: int, heads: int, blocks: int) -> bool:
    whole = _whole_cost(pieces * piece_tokens, heads, blocks)
    return _cut_cost(pieces, piece_tokens, 1, heads, blocks) < whole


def _whole_cost(length: int, tasks: int, blocks: int) -> int:
    return -(-tasks // blocks) * (length + _BLOCK_START)


def _cut_cost(pieces: int, piece_tokens: int, rows: int, heads: int, blocks: int) -> int:
    """The first pass runs the first piece and two blocks for each inner one; the second, the rest."""
    first = _whole_cost(piece_tokens, (2 * pieces - 3) * rows * heads, blocks)
    second = _whole_cost(piece_tokens, (pieces - 1) * rows * heads, blocks)
    return first + (pieces - 2) * rows * _SCAN_STEP + second + _EXTRA_LAUNCHES
