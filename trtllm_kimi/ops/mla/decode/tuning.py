"""Tile shapes of the portable `mla_decode`."""

from typing import NamedTuple

import torch
import triton

from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import capability


class Tiling(NamedTuple):
    """`block_m * programs_per_sm` may not exceed 64, which is what the workspace holds."""

    block_m: int  # Queries a program.
    block_n: int  # Cache rows a step.
    num_warps: int
    num_stages: int
    programs_per_sm: int
    transposed: bool = False  # Cache rows, not queries, take the matrix unit's 64-wide side.


# Timed on Hopper.
# Loading a page id and then its page halves the pipeline's depth: 5 stages are two tiles in flight.
# With few queries, transposing is 2x faster in FP8; with many, it is 1.8x slower.
_FP8_NARROW = Tiling(16, 64, 4, 5, 2, transposed=True)
_FP8_WIDE = Tiling(64, 64, 8, 5, 1)
_HALF_NARROW = Tiling(16, 32, 4, 5, 2)
_HALF_WIDE = Tiling(64, 32, 8, 5, 1)
# Blackwell's matrix instructions need a 64-wide side. Not timed: chosen to fit shared memory
# and to keep spills out of the loop.
_BLACKWELL_FP8 = Tiling(64, 32, 8, 5, 1)
_BLACKWELL_HALF = Tiling(64, 32, 8, 3, 1)
# These fit the 99 KB of shared memory of the smallest GPU.
_SMALL = Tiling(16, 32, 4, 2, 2)
_FLOAT32 = Tiling(16, 16, 8, 1, 2)


def choose_tiling(rows: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    """Return the tiling for `rows` = Q * H queries a request."""
    fp8 = dtype == FP8
    # The interpreter takes Hopper's tiles, so that tests without a GPU cover those.
    generation = capability(device)[0] or (9 if triton.knobs.runtime.interpret else 0)
    if dtype == torch.float32:
        return _FLOAT32
    if generation == 10:
        return _BLACKWELL_FP8 if fp8 else _BLACKWELL_HALF
    if generation != 9:
        return _SMALL
    if rows <= 16:
        return _FP8_NARROW if fp8 else _HALF_NARROW
    return _FP8_WIDE if fp8 else _HALF_WIDE


class MergeTiling(NamedTuple):
    """The block of partial results that a merge program reads at a time."""

    parts: int
    rows: int
    columns: int


def choose_merge_tiling(batch: int, splits: int) -> MergeTiling:
    """A small batch has many parts a request, and needs narrow programs to fill the GPU."""
    return MergeTiling(32, 1, 128) if splits > 8 * batch else MergeTiling(2, 4, 512)
