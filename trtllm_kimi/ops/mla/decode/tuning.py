"""Tile shapes of the portable `mla_decode`."""

from typing import NamedTuple

import torch
import triton

from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import capability
from trtllm_kimi.ops.runtime.tuning import Rule, Table


class Tiling(NamedTuple):
    """`block_m * programs_per_sm` may not exceed 64, which is what the workspace holds."""

    block_m: int  # Queries a program.
    block_n: int  # Cache rows a step.
    num_warps: int
    num_stages: int
    programs_per_sm: int
    transposed: bool = False  # Cache rows, not queries, take the matrix unit's 64-wide side.


# Loading a page id and then its page halves the pipeline's depth: 5 stages are two tiles in flight.
TILING = Table(
    Rule(
        Tiling(16, 16, 8, 1, 2), "fits the smallest GPU's 99 KB", lambda f: f.dtype == torch.float32
    ),
    Rule(
        lambda f: Tiling(64, 32, 8, 5 if f.dtype == FP8 else 3, 1),
        "Blackwell needs a 64-wide side; not timed, but it fits and keeps spills out of the loop",
        lambda f: f.generation == 10,
    ),
    Rule(Tiling(16, 32, 4, 2, 2), "fits the smallest GPU's 99 KB", lambda f: f.generation != 9),
    Rule(
        Tiling(16, 64, 4, 5, 2, transposed=True),
        "transposing is 2x faster with few queries",
        lambda f: f.dtype == FP8 and f.rows <= 16,
    ),
    Rule(Tiling(64, 64, 8, 5, 1), "and 1.8x slower with many", lambda f: f.dtype == FP8),
    Rule(Tiling(16, 32, 4, 5, 2), "timed on Hopper", lambda f: f.rows <= 16),
    Rule(Tiling(64, 32, 8, 5, 1), "timed on Hopper"),
)


def choose_tiling(rows: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    """Return the tiling for `rows` = Q * H queries a request."""
    # The interpreter takes Hopper's tiles, so that tests without a GPU cover those.
    generation = capability(device)[0] or (9 if triton.knobs.runtime.interpret else 0)
    return TILING.choose(rows=rows, dtype=dtype, generation=generation)


class MergeTiling(NamedTuple):
    """The block of partial results that a merge program reads at a time."""

    parts: int
    rows: int
    columns: int


MERGE_TILING = Table(
    Rule(
        MergeTiling(32, 1, 128),
        "a small batch has many parts an item, and needs narrow programs to fill the GPU",
        lambda f: f.splits > 8 * f.items,
    ),
    Rule(MergeTiling(2, 4, 512), "whole rows"),
)
