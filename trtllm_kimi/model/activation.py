"""The gated activation of the feed-forward networks."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from trtllm_kimi.model.config import ModelConfig

Activation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def _swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return nn.functional.silu(gate) * up


def _situ(gate: torch.Tensor, up: torch.Tensor, beta: float, linear_beta: float) -> torch.Tensor:
    """K3's SwiGLU with both factors softly capped, in fp32."""
    a, u = gate.float(), up.float()
    product = (a / beta).tanh_().mul_(a.sigmoid()).mul_((u / linear_beta).tanh_())
    return product.mul_(beta * linear_beta).to(gate.dtype)


def activation(config: ModelConfig) -> Activation:
    beta, linear_beta = config.activation_situ_beta, config.activation_situ_linear_beta
    if config.hidden_act == "situ" and beta and linear_beta:
        return functools.partial(_situ, beta=beta, linear_beta=linear_beta)
    return _swiglu
