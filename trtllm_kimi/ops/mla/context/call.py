"""What each tier of `mla_context` receives."""

from typing import NamedTuple

import torch


class MlaContextCall(NamedTuple):
    """The checked arguments of `mla_context`, with at least one query."""

    q: torch.Tensor
    kv_b_weight: torch.Tensor
    kv_cache: torch.Tensor
    block_table: torch.Tensor
    cu_seqlens: torch.Tensor
    cu_kv_lens: torch.Tensor
    out: torch.Tensor
    total_kv_len: int
    softmax_scale: float
    kv_scale: float

    @property
    def latent_dim(self) -> int:
        return self.kv_b_weight.shape[2]

    @property
    def rope_dim(self) -> int:
        return self.kv_cache.shape[2] - self.latent_dim

    @property
    def key_dim(self) -> int:
        """The columns of a head's key that are expanded from the latent."""
        return self.q.shape[2] - self.rope_dim
