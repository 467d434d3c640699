"""The specification of the gated RMSNorm."""

import torch
import torch.nn.functional as F

ACTIVATIONS = ("sigmoid", "silu")


def gated_rms_norm(
    x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor, eps: float, activation: str
) -> torch.Tensor:
    """Return the result unrounded: in float32, or float64 for float64 inputs."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    normed = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()
    gate = gate.to(x.dtype)
    factor = weight.to(x.dtype) * (F.silu(gate) if activation == "silu" else gate.sigmoid())
    return torch.where(x == 0, 0.0, normed * factor)
