"""Layers whose weights are left unset, for a checkpoint to fill."""

import torch
from torch import nn


class Linear(nn.Module):
    """A matrix `[out, in]` with no bias."""

    def __init__(self, inputs: int, outputs: int, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight = empty_parameter((outputs, inputs), device, dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return nn.functional.linear(x, self.weight)


def empty_parameter(
    shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape, device=device, dtype=dtype), requires_grad=False)
