"""What each kernel of the convolution receives."""

from typing import NamedTuple

import torch


class ConvPrefillCall(NamedTuple):
    """The checked arguments of `causal_conv_prefill`."""

    x: torch.Tensor
    weight: torch.Tensor
    conv_pool: torch.Tensor
    state_indices: torch.Tensor
    cu_seqlens: torch.Tensor
    has_initial_states: torch.Tensor | None
    initial_state_indices: torch.Tensor
    snapshot_positions: torch.Tensor | None
    snapshot_indices: torch.Tensor | None
    out: torch.Tensor


class ConvDecodeCall(NamedTuple):
    """The checked arguments of `causal_conv_decode`."""

    x: torch.Tensor
    weight: torch.Tensor
    conv_pool: torch.Tensor
    state_indices: torch.Tensor
    out: torch.Tensor
