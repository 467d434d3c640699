"""What each tier of `mla_decode` receives."""

import math
from typing import NamedTuple

import torch

from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

# Work is dealt to programs as runs of consecutive rows, so only a program's first and last request
# can be split. That is two fp32 partial results of up to 64 query rows an SM, and their weights.
WORKSPACE_BYTES_PER_SM = 272 * 1024


class MlaDecodeCall(NamedTuple):
    """Checked arguments, with at least one query."""

    q: torch.Tensor  # [B, (Q,) H, W] or packed [T, H, W]; contiguous, of the cache's dtype
    kv_cache: torch.Tensor  # [pages, tokens_per_block, W], dense pages at any stride
    block_table: torch.Tensor  # int32 [B, max_blocks], dense rows at any stride
    seq_lens: torch.Tensor  # int32 [B], contiguous; to be clamped to `capacity`
    bmm1_scale: float | torch.Tensor  # a tensor is fp32, on the device, and read at index 0
    bmm2_scale: float | torch.Tensor
    cu_seqlens: torch.Tensor | None  # int32 [B + 1], contiguous; to be clamped to `tokens`
    max_query_len: int  # without `cu_seqlens`, every request has this many query tokens
    out: torch.Tensor  # contiguous, like q with the value's width
    lse: torch.Tensor | None  # contiguous fp32, like q without its last axis
    workspace: torch.Tensor | None  # uint8, holding anything

    @property
    def tokens(self) -> int:
        """The query tokens, padding included."""
        return math.prod(self.q.shape[:-2])

    @property
    def heads(self) -> int:
        return self.q.shape[-2]

    @property
    def capacity(self) -> int:
        """The most cache rows that a request can have."""
        return self.block_table.shape[1] * self.kv_cache.shape[1]

    def most_items(self, item_rows: int) -> int:
        """Bound the parts of up to `item_rows` query rows that the requests fall into."""
        if self.cu_seqlens is None:
            return len(self.seq_lens) * -(-self.max_query_len * self.heads // item_rows)
        return len(self.seq_lens) + self.tokens * self.heads // item_rows

    def checked_workspace(self) -> torch.Tensor | None:
        """Return the workspace, having checked what a traced call cannot."""
        if (workspace := self.workspace) is not None:
            if (got := workspace.numel()) < (size := workspace_size(self.q.device)):
                raise ValueError(f"workspace must have at least {size} bytes, got {got}")
            if workspace.data_ptr() % 16:
                raise ValueError("workspace must be 16-byte aligned")
        return workspace


def workspace_size(device: torch.device) -> int:
    """Return the bytes of scratch that any `mla_decode` call on `device` needs."""
    return multiprocessor_count(device) * WORKSPACE_BYTES_PER_SM
