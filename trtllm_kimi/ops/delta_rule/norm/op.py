"""The contract of `gated_rms_norm`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.delta_rule.inputs import ACTIVATION_DTYPES
from trtllm_kimi.ops.delta_rule.norm import reference
from trtllm_kimi.ops.delta_rule.norm.call import NormCall
from trtllm_kimi.ops.runtime import Reference, Triton, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import check_positive, check_rows, check_tensor

_INPUTS = ("x", "gate")


def _triton_refusal(call: NormCall) -> str | None:
    return "it does not compute in float64" if call.x.dtype == torch.float64 else None


@op(
    Triton("trtllm_kimi.ops.delta_rule.norm.triton.kernel:launch", _triton_refusal),
    Reference(lambda call: call.out.copy_(reference.gated_rms_norm(*call[:5]))),
    writes=("out",),
    returns="out",
)
def gated_rms_norm(
    x: torch.Tensor,
    gate: torch.Tensor,
    weight: torch.Tensor,
    *,
    eps: float = 1e-5,
    activation: str = "sigmoid",
    out: torch.Tensor | None = None,
) -> NormCall:
    """Return `x / sqrt(mean(x^2) + eps) * weight * activation(gate)`, head by head, in float32.

    A zero stays zero whatever its gate holds, so padding tokens need no valid one.

    Args:
        x: `[T, H, V]`, at any token stride.
        gate: Like `x`.
        weight: `[V]`, shared by the heads.
        eps: Positive.
        activation: "sigmoid" for KDA, "silu" for GDN.
        out: Where to write the result. It may be `x` or `gate`.

    Returns:
        `[T, H, V]` in `x`'s dtype.
    """
    check_tensor("x", x, ("tokens", "heads", "head size"), ACTIVATION_DTYPES, dense_from=1)
    check_norm(gate, weight, eps, activation, x)
    if out is None:
        out = x.new_empty(x.shape)
    else:
        check_rows("out", out, x.shape, (x.dtype,), x.device)
        check_apart(out, _INPUTS, (x, gate), in_place=_INPUTS)
    return NormCall(x, gate, weight, float(eps), activation, out)


def check_norm(
    gate: torch.Tensor, weight: torch.Tensor, eps: float, activation: str, x: torch.Tensor
) -> None:
    """Check the norm's arguments for an input like `x`."""
    check_tensor("output gate", gate, x.shape, ACTIVATION_DTYPES, x.device, dense_from=1)
    check_tensor("norm weight", weight, x.shape[2:], ACTIVATION_DTYPES, x.device, dense_from=0)
    check_positive("norm eps", eps)
    if not isinstance(activation, str) or activation not in reference.ACTIVATIONS:
        raise ValueError(f"gate activation must be 'sigmoid' or 'silu', got {activation!r}")
