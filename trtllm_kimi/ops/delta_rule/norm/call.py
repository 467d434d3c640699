"""What each kernel of `gated_rms_norm` receives."""

from typing import NamedTuple

import torch


class NormCall(NamedTuple):
    """The checked arguments of `gated_rms_norm`."""

    x: torch.Tensor
    gate: torch.Tensor
    weight: torch.Tensor
    eps: float
    activation: str
    out: torch.Tensor
