"""Tile sizes of the portable prefill."""

from typing import NamedTuple

import torch
import triton

from trtllm_kimi.ops.tiers import capability


class PortableConfig(NamedTuple):
    """Tiles and launch options of the two kernels."""

    chunk: int
    prepare_warps: int
    block_v: int
    recurrence_warps: int
    recurrence_stages: int


def portable_config(
    key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> PortableConfig:
    """Choose tiles that fit the device's shared memory."""
    block_v = min(64, value_size)
    if dtype == torch.float32:
        # Exact float32 products do not use tensor cores, and are unrolled: keep them small.
        return PortableConfig(16, 4, min(32, value_size), 4, 2)
    # These have 227 KiB of shared memory a block; the others may have as little as 64.
    roomy = capability(device)[0] in (9, 10) or triton.knobs.runtime.interpret
    if not roomy:
        # Triton 3.6 cannot pipeline 16-token chunks for gfx950.
        chunk, stages = (32, 2) if key_size <= 128 else (16, 1)
        return PortableConfig(chunk, 4, block_v, 4, stages)
    return PortableConfig(64 if key_size <= 128 else 32, 4, block_v, 4, 3)
