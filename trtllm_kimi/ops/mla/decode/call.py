"""What each tier of `mla_decode` receives."""

from typing import NamedTuple

import torch

from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

# Work is dealt to programs as runs of consecutive rows, so only a program's first and last request
# can be split. That is two fp32 partial results of up to 64 query rows an SM, and their weights.
WORKSPACE_BYTES_PER_SM = 272 * 1024


class MlaDecodeCall(NamedTuple):
    """Checked arguments, with at least one request."""

    q: torch.Tensor  # [B, (Q,) H, 576], contiguous, of the cache's dtype
    kv_cache: torch.Tensor  # [pages, tokens_per_block, 576], dense pages at any stride
    block_table: torch.Tensor  # int32 [B, max_blocks], dense rows at any stride
    seq_lens: torch.Tensor  # int32 [B], contiguous; to be clamped to the table's capacity
    bmm1_scale: float | torch.Tensor  # a tensor is fp32, on the device, and read at index 0
    bmm2_scale: float | torch.Tensor
    out: torch.Tensor  # [B, (Q,) H, 512], contiguous
    workspace: torch.Tensor | None  # uint8, holding anything

    def as_chains(self) -> "MlaDecodeCall":
        """Return the call with the axis Q, having checked what a traced call cannot."""
        if (workspace := self.workspace) is not None:
            if (got := workspace.numel()) < (size := workspace_size(self.q.device)):
                raise ValueError(f"workspace must have at least {size} bytes, got {got}")
            if workspace.data_ptr() % 16:
                raise ValueError("workspace must be 16-byte aligned")
        if self.q.dim() == 4:
            return self
        return self._replace(q=self.q.unsqueeze(1), out=self.out.unsqueeze(1))


def workspace_size(device: torch.device) -> int:
    """Return the bytes of scratch that any `mla_decode` call on `device` needs."""
    return multiprocessor_count(device) * WORKSPACE_BYTES_PER_SM
