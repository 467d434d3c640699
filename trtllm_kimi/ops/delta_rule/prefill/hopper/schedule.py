"""The cost model that decides whether, and how finely, long sequences are cut into pieces."""

import functools
from typing import NamedTuple

from trtllm_kimi.ops.runtime.tuning import Rule, Table

# A block of the second launch walks all of a row's earlier pieces.
_MAX_PLACES = 32
_LEAST_PIECES = 2
_LEAST_PIECE_TOKENS = 32
# Costs, in tokens of one block's recurrence.
_BLOCK_START = 152  # filling the pipeline, and moving the state in and out
_FINISH_START = 130
_WALK_STEP = 24
_FINISHED_TOKEN = 0.006  # for each head: the second launch is bound by memory
# Cutting takes scratch memory, so it must win by a margin.
_MARGIN = 1.05
# The second launch takes a piece's tokens in rounds of this many.
_FINISH_TOKENS = 128


class Cut(NamedTuple):
    """A row is cut into `length // piece_tokens` pieces if those are at least `least_pieces`."""

    piece_tokens: int
    least_pieces: int

    def places(self, tokens: int, rows: int) -> int:
        """Return the places that pieces may need. Only a first row is sure to start on one."""
        return tokens // self.piece_tokens if rows == 1 else -(-tokens // self.piece_tokens)

    def slices(self, tokens: int, rows: int, heads: int, blocks: int) -> int:
        """Return how many blocks of the second launch share a piece, so that they fill the GPU."""
        pieces = tokens // self.piece_tokens
        later_pieces = max(pieces - min(rows, pieces // self.least_pieces), 1)
        return max(
            min(blocks // (later_pieces * heads), -(-self.piece_tokens // _FINISH_TOKENS)), 1
        )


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
    most = min((_MAX_PLACES - 1) // rows, length // _LEAST_PIECE_TOKENS)
    for pieces in range(_LEAST_PIECES, most + 1):
        costs[pieces] = _cut_cost(pieces, length // pieces, rows, heads, blocks)
    return min(costs, key=costs.__getitem__)


def _cut_cost(pieces: int, piece_tokens: int, rows: int, heads: int, blocks: int) -> int:
    """The first launch has one block for a row's first piece, and two for each other."""
    first = _waves_cost(-(-piece_tokens // 16) * 16, (2 * pieces - 1) * rows * heads, blocks)
    finished = (pieces - 1) * piece_tokens * rows * heads * _FINISHED_TOKEN
    return int(_MARGIN * (first + _FINISH_START + (pieces - 1) * _WALK_STEP + finished))


def _waves_cost(tokens: int, tasks: int, blocks: int) -> int:
    return -(-tasks // blocks) * (tokens + _BLOCK_START)


CUT = Table(
    Rule(None, "there is nothing to cut", lambda f: not f.rows),
    Rule(
        None,
        "each entry of the snapshots' tables would take 97 KiB of scratch a head",
        lambda f: f.snapshots > max(f.tokens // 64, 64),
    ),
    Rule(lambda f: choose_cut(f.tokens, f.rows, f.heads, f.blocks), "the cost model's best"),
)
