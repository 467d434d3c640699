"""Tile shapes of the portable `mla_decode`."""

from typing import NamedTuple

import torch

from trtllm_kimi.ops.latent import FP8
from trtllm_kimi.ops.tiers import capability


class Tiling(NamedTuple):
    """`block_m * programs_per_sm` may not exceed 64, which is what the workspace holds."""

    block_m: int  # Queries a program.
    block_n: int  # Cache rows a step.
    num_warps: int
    num_stages: int
    programs_per_sm: int
    swap: bool = True
    qk16: bool = False


def choose_tiling(rows: int, dtype: torch.dtype, device: torch.device) -> Tiling:
    """Return the tiling for `rows` = Q * H queries a request."""
    if dtype == torch.float32 or (device.type == "cuda" and capability(device)[0] not in (9, 10)):
        return Tiling(16, 32 if dtype == FP8 else 16, 4, 2, 2)
    if rows <= 16:
        return Tiling(16, 64, 4, 2, 2 if dtype == FP8 else 1)
    return Tiling(32, 64, 8, 2, 1)


class MergeTiling(NamedTuple):
    """The block of partial results that a merge program reads at a time."""

    parts: int
    rows: int
    columns: int


def choose_merge_tiling(batch: int, splits: int) -> MergeTiling:
    """A small batch has many parts a request, and needs narrow programs to fill the GPU."""
    return MergeTiling(32, 1, 128) if splits > 8 * batch else MergeTiling(2, 4, 512)
