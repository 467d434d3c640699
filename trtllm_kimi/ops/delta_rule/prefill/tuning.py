"""Tile sizes of the portable prefill."""

from typing import NamedTuple

import torch
import triton

from trtllm_kimi.ops.runtime.tiers import capability


class PortableConfig(NamedTuple):
    """Tiles and launch options of the two kernels."""

    chunk: int
    block_k: int
    prepare_warps: int
    block_v: int
    recurrence_warps: int
    recurrence_stages: int


def portable_config(
    key_size: int, value_size: int, dtype: torch.dtype, device: torch.device
) -> PortableConfig:
    """Choose tiles by head size, within the device's shared memory.

    Each warp takes 16 rows of a tile; further warps would repeat its work. On an H200, chunks of
    32 tokens were 5 to 28% faster than chunks of 64, and 3 stages faster than 2 or 5.
    """
    # Whole rows are fastest until they spill: at 256, blocks of 64 beat 128 by 1.3x.
    block_k, block_v = 64 if key_size == 256 else key_size, min(64, value_size)
    if triton.knobs.runtime.interpret:
        # The interpreter's time goes by the number of tiles, not by their size.
        return PortableConfig(64, block_k, 4, min(128, value_size), 4, 1)
    if dtype == torch.float32:
        # Exact float32 products do not use tensor cores, and are unrolled: keep them small.
        return PortableConfig(16, block_k, 4, min(32, value_size), 4, 2)
    # Hopper and Blackwell have 227 KiB of shared memory a block; others may have only 64.
    if capability(device)[0] not in (9, 10):
        # Triton 3.6 cannot pipeline narrower tiles for gfx950.
        pipelined = 64 <= key_size <= 128 and block_v == 64
        return PortableConfig(32, block_k, 2, block_v, 4, 2 if pipelined else 1)
    if key_size == 256 and value_size >= 128:
        # One program fills a multiprocessor, so twice the warps run the recurrence 1.3x faster.
        return PortableConfig(32, block_k, 2, 128, 8, 3)
    return PortableConfig(32, block_k, 2, block_v, 4, 3)
