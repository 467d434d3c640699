"""The layout of the paged latent cache, shared by the ops that read and write it."""

import torch

from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_rows
from trtllm_kimi.ops.runtime.tiers import capability

# The widths of Kimi's and DeepSeek's models, for which the Hopper kernels are built.
LATENT_DIM = 512  # The normed part of a row, which is also its value.
ROPE_DIM = 64  # Key channels shared by all heads. Kimi models do not rotate them.
ROW_DIM = LATENT_DIM + ROPE_DIM
FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
CACHE_DTYPES = (FP8, *FLOAT_DTYPES)
_TRITON_LATENT_DIMS = (64, 128, 256, 512)
_TRITON_ROPE_DIMS = (32, 64)


def check_cache(
    kv_cache: torch.Tensor, device: torch.device, dtype: torch.dtype | None = None
) -> None:
    """Check a pool `[pages, tokens_per_block, W]`: any page stride, and E4M3 or `dtype`."""
    dtypes = CACHE_DTYPES if dtype is None else (FP8, dtype)
    check_rows("kv_cache", kv_cache, ("pages", "tokens_per_block", "W"), dtypes, device)
    if kv_cache.numel() == 0:
        raise ValueError(
            f"kv_cache must have at least one page of at least one row, got {list(kv_cache.shape)}"
        )


def triton_refusal(rows: torch.Tensor, latent_dim: int) -> str | None:
    """Say why Triton cannot handle the dtype or the widths of a pool or of queries, if so."""
    if rows.dtype == FP8 and (0, 0) < capability(rows.device) < (8, 9):
        return "FP8 needs compute capability 8.9 or later"
    rope_dim = rows.shape[-1] - latent_dim
    if latent_dim not in _TRITON_LATENT_DIMS or rope_dim not in _TRITON_ROPE_DIMS:
        return (
            f"it needs rows of {_TRITON_LATENT_DIMS} latent and {_TRITON_ROPE_DIMS} other columns, "
            f"got {latent_dim} and {rope_dim}"
        )
    return None
