"""The cost model that decides whether, and how finely, long sequences are cut into pieces."""

import functools
from typing import NamedTuple

from trtllm_kimi.ops.runtime.tuning import Rule, Table

# One lane of the scan looks at each place.
_MAX_PLACES = 32
# The first two pieces and the last one need no map, so with fewer nothing runs side by side.
_LEAST_PIECES = 4
_LEAST_PIECE_TOKENS = 32
# Costs, in tokens of one block's recurrence.
_BLOCK_START = 152  # filling the pipeline, and moving the state in and out
_SCAN_STEP = 44
_RESTART = 32  # between the two pieces of a first-pass block
# Cutting triples the memory traffic, which the costs leave out, so it must win by a margin.
_MARGIN = 1.05
# The scan's blocks for each head.
SCAN_BLOCKS = 4


class Cut(NamedTuple):
    """A row is cut into `length // piece_tokens` pieces if those are at least `least_pieces`."""

    piece_tokens: int
    least_pieces: int

    def places(self, tokens: int, rows: int) -> int:
        """Return the places that pieces may need. Only a first row is sure to start on a pair."""
        pair_tokens = 2 * self.piece_tokens
        return 2 * (tokens // pair_tokens if rows == 1 else -(-tokens // pair_tokens))


@functools.lru_cache(maxsize=1024)
def choose_cut(tokens: int, rows: int, heads: int, blocks: int) -> Cut | None:
    """Return the rule for a batch, or None if cutting cannot pay, when `blocks` run at once.

    The lengths are on the device, so the rule comes from shapes alone. If cutting pays for rows
    of equal length, that fixes the size of a piece. Otherwise the size is the best for one row
    that holds nearly all tokens, and only rows that gain from it are cut.
    """
    length = tokens // rows
    if pieces := _best_pieces(length, rows, heads, blocks):
        return Cut(length // pieces, _LEAST_PIECES)
    if not (pieces := _best_pieces(tokens, 1, heads, blocks)):
        return None
    # With a spare piece, a row just short of the whole batch keeps the best count.
    piece_tokens = tokens // (pieces + 1) + 1
    for least in range(max(_LEAST_PIECES, length // piece_tokens + 1), pieces + 1):
        whole = _waves_cost(least * piece_tokens, heads, blocks)
        if _cut_cost(least, piece_tokens, 1, heads, blocks) < whole:
            return Cut(piece_tokens, least)
    return None


def _best_pieces(length: int, rows: int, heads: int, blocks: int) -> int:
    """Return the quickest number of pieces for rows of one length, or 0 to leave them whole."""
    costs = {0: _waves_cost(length, rows * heads, blocks)}
    most = min((_MAX_PLACES - 2) // rows, length // _LEAST_PIECE_TOKENS)
    for pieces in range(_LEAST_PIECES, most + 1):
        costs[pieces] = _cut_cost(pieces, length // pieces, rows, heads, blocks)
    return min(costs, key=costs.__getitem__)


def _cut_cost(pieces: int, piece_tokens: int, rows: int, heads: int, blocks: int) -> int:
    """The first pass takes pieces in pairs: one block for the first pair, two for each other."""
    tokens = -(-piece_tokens // 16) * 16
    first = _waves_cost(2 * tokens + _RESTART, (pieces // 2 * 2 - 1) * rows * heads, blocks)
    second = _waves_cost(tokens, (pieces - 2) * rows * heads, blocks)
    scan = -(-SCAN_BLOCKS * heads // blocks) * (pieces - 3) * rows * _SCAN_STEP
    return int(_MARGIN * (first + scan + second))


def _waves_cost(tokens: int, tasks: int, blocks: int) -> int:
    return -(-tasks // blocks) * (tokens + _BLOCK_START)


CUT = Table(
    Rule(None, "there is nothing to cut", lambda f: not f.rows),
    Rule(lambda f: choose_cut(f.tokens, f.rows, f.heads, f.blocks), "the cost model's best"),
)
