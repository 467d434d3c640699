"""Tile sizes of the portable prefill."""

from typing import Any, NamedTuple

import torch

from trtllm_kimi.ops.runtime.tuning import Rule, Table


class PortableConfig(NamedTuple):
    """Tiles and launch options of the two kernels."""

    chunk: int
    block_k: int
    prepare_warps: int
    block_v: int
    recurrence_warps: int
    recurrence_stages: int


def _config(facts: Any, **changes: int) -> PortableConfig:
    # Whole rows are fastest until they spill: at 256, blocks of 64 beat 128 by 1.3x.
    block_k = 64 if facts.key_size == 256 else facts.key_size
    # Each warp takes 16 rows of a tile; further warps would repeat its work.
    return PortableConfig(32, block_k, 2, min(64, facts.value_size), 4, 3)._replace(**changes)


PORTABLE = Table(
    Rule(
        lambda f: _config(
            f, chunk=16 if f.dtype == torch.float32 else 32, block_v=min(128, f.value_size)
        ),
        "the interpreter takes the GPUs' chunks, but its time goes by the number of tiles",
        lambda f: f.interpreted,
    ),
    Rule(
        lambda f: _config(
            f, chunk=16, prepare_warps=4, block_v=min(32, f.value_size), recurrence_stages=2
        ),
        "exact float32 products do not use tensor cores, and are unrolled: keep them small",
        lambda f: f.dtype == torch.float32,
    ),
    Rule(
        lambda f: _config(
            f, recurrence_stages=1 + (64 <= f.key_size <= 128 and f.value_size >= 64)
        ),
        "shared memory may be only 64 KiB, and Triton 3.6 pipelines no narrower tiles for gfx950",
        lambda f: f.generation not in (9, 10),
    ),
    Rule(
        lambda f: _config(f, block_v=128, recurrence_warps=8),
        "one program fills a multiprocessor, so twice the warps run the recurrence 1.3x faster",
        lambda f: f.key_size == 256 and f.value_size >= 128,
    ),
    Rule(_config, "on an H200, chunks of 32 beat 64 by 5 to 28%, and 3 stages beat 2 and 5"),
)
