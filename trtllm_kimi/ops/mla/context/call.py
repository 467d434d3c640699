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
