"""The layout of the paged latent cache, shared by the ops that read and write it."""

import torch

from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_rows
from trtllm_kimi.ops.runtime.tiers import capability

LATENT_DIM = 512  # The normed part of a row, which is also its value.
ROPE_DIM = 64  # Key channels shared by all heads. Kimi models do not rotate them.
ROW_DIM = LATENT_DIM + ROPE_DIM
PAGE_SIZES = (16, 32, 64, 128)
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
CACHE_DTYPES = (FP8, *FLOAT_DTYPES)


def check_cache(
    kv_cache: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Check a pool `[pages, tokens_per_block, 576]`: any page stride, and E4M3 or `dtype`."""
    dtypes = CACHE_DTYPES if dtype is None else (FP8, dtype)
    check_rows("kv_cache", kv_cache, ("pages", "tokens_per_block", ROW_DIM), dtypes, device)
    pages, tokens_per_block, _ = kv_cache.shape
    if pages == 0:
        raise ValueError("kv_cache must have at least one page")
    if tokens_per_block not in PAGE_SIZES:
        raise ValueError(
            f"kv_cache pages must hold one of {PAGE_SIZES} rows, got {tokens_per_block}"
        )


def triton_refusal(rows: torch.Tensor) -> str | None:
    """Say why Triton cannot handle the dtype of a pool or of queries on their GPU, if it cannot."""
    if rows.dtype == FP8 and (0, 0) < capability(rows.device) < (8, 9):
        return "FP8 needs compute capability 8.9 or later"
    return None
