"""What each kernel of the quantization receives."""

from typing import NamedTuple

import torch


class QuantizeCall(NamedTuple):
    """The checked arguments of `quantize_rows`."""

    x: torch.Tensor
    values: torch.Tensor
    scales: torch.Tensor
