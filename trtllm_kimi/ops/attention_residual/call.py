"""A checked call of `attention_residual`."""

from typing import NamedTuple

import torch


class ResidualCall(NamedTuple):
    """The arguments, with `out` allocated. `proj_weight` may still be `[1, D]`."""

    hidden: torch.Tensor
    blocks: torch.Tensor
    proj_weight: torch.Tensor
    norm_weight: torch.Tensor
    eps: float
    output_norm_weight: torch.Tensor | None
    output_norm_eps: float
    out: torch.Tensor
