"""What each tier of `mla_append` receives."""

from typing import NamedTuple

import torch


class MlaAppendCall(NamedTuple):
    """The checked arguments of `mla_append`."""

    latent: torch.Tensor
    norm_weight: torch.Tensor
    kv_cache: torch.Tensor
    cache_rows: torch.Tensor
    q: torch.Tensor | None
    q_rope: torch.Tensor | None
    quant_q: torch.Tensor | None
    eps: float
    scale: float
