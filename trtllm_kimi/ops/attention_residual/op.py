"""The contract of `attention_residual`, its checks and its kernels."""

import torch

from trtllm_kimi.ops.attention_residual import reference
from trtllm_kimi.ops.attention_residual.call import ResidualCall
from trtllm_kimi.ops.runtime import Reference, Triton, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_positive, check_rows, check_tensor

_WIDEST = 16384  # The kernel keeps three float32 rows in registers.


def _triton_refusal(call: ResidualCall) -> str | None:
    width = call.hidden.shape[1]
    return f"it takes rows of {_WIDEST} at most, not {width}" if width > _WIDEST else None


@op(
    Triton("trtllm_kimi.ops.attention_residual.triton.kernel:launch", _triton_refusal),
    Reference(reference.run),
    writes=("out",),
    returns="out",
    empty=lambda call: not call.out.numel(),
)
def attention_residual(
    hidden: torch.Tensor,
    blocks: torch.Tensor,
    proj_weight: torch.Tensor,
    norm_weight: torch.Tensor,
    *,
    eps: float = 1e-5,
    output_norm_weight: torch.Tensor | None = None,
    output_norm_eps: float = 1e-5,
    out: torch.Tensor | None = None,
) -> ResidualCall:
    """Return each token's weighted sum of its rows in `blocks` and `hidden`, in float32.

    The weights are the softmax, over those rows u, of `proj_weight . (norm_weight * u / rms(u))`.

    Args:
        hidden: `[T, D]`, the running sum, at any token stride.
        blocks: `[n, T, D]` in `hidden`'s dtype, at any block and token strides. n may be 0.
        proj_weight: `[D]` or `[1, D]`. The three weights may have any float dtype.
        norm_weight: `[D]`.
        eps: Added to the mean square of each row.
        output_norm_weight: `[D]`. If given, the sum goes through an RMSNorm with this weight.
        output_norm_eps: That norm's epsilon.
        out: Like `hidden`, and may be `hidden`.

    Returns:
        `[T, D]` in `hidden`'s dtype.
    """
    check_tensor("hidden", hidden, ("T", "D"), FLOAT_DTYPES, dense_from=1)
    shape, dtype, device = hidden.shape, (hidden.dtype,), hidden.device
    check_tensor("blocks", blocks, ("n", *shape), dtype, device, dense_from=2)
    is_matrix = isinstance(proj_weight, torch.Tensor) and proj_weight.dim() == 2
    proj_shape = (1, shape[1]) if is_matrix else shape[1:]
    check_tensor("proj_weight", proj_weight, proj_shape, FLOAT_DTYPES, device, dense_from=0)
    check_tensor("norm_weight", norm_weight, shape[1:], FLOAT_DTYPES, device, dense_from=0)
    if output_norm_weight is not None:
        check_tensor(
            "output_norm_weight", output_norm_weight, shape[1:], FLOAT_DTYPES, device, dense_from=0
        )
    eps = check_positive("eps", eps)
    output_norm_eps = check_positive("output_norm_eps", output_norm_eps)
    if out is None:
        out = hidden.new_empty(shape)
    else:
        check_rows("out", out, shape, dtype, device)
        check_apart(out, ("hidden", "blocks"), (hidden, blocks), in_place=("hidden",))
    return ResidualCall(
        hidden, blocks, proj_weight, norm_weight, eps, output_norm_weight, output_norm_eps, out
    )
