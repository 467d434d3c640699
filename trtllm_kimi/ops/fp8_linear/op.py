"""Row-wise E4M3 quantization, and the scaled matmul on its results."""

import torch

from trtllm_kimi.ops.fp8_linear import reference
from trtllm_kimi.ops.fp8_linear.call import QuantizeCall
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime import Reference, Triton, op
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_tensor
from trtllm_kimi.ops.runtime.tiers import capability


def quantize_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return E4M3 values `[N, D]` and float32 scales `[N]` whose product approximates `x`."""
    check_tensor("x", x, ("rows", "columns"), FLOAT_DTYPES, dense_from=1)
    if x.shape[1] == 0:
        raise ValueError("x must have at least one column")
    values = x.new_empty(x.shape, dtype=FP8)
    scales = x.new_empty(x.shape[0], dtype=torch.float32)
    quantize_rows_into(x, values, scales)
    return values, scales


def fp8_linear(x: torch.Tensor, weight: torch.Tensor, weight_scales: torch.Tensor) -> torch.Tensor:
    """Multiply `x` `[T, D]` by the transpose of a weight that `quantize_rows` made.

    Each token gets its own scale, so tokens never affect one another. On a GPU, D and the
    weight's rows must be multiples of 16, and the result is rounded to bfloat16 whatever its dtype.
    """
    values, scales = quantize_rows(x)
    check_tensor("weight", weight, ("rows", x.shape[1]), (FP8,), x.device, dense_from=1)
    rows = weight.shape[:1]
    check_tensor("weight_scales", weight_scales, rows, (torch.float32,), x.device, dense_from=0)
    if x.is_cuda and (weight.shape[0] % 16 or weight.shape[1] % 16):
        raise ValueError(f"weight's sizes must be multiples of 16, got {list(weight.shape)}")
    scales, weight_scales = scales[:, None], weight_scales[None, :]
    if x.is_cuda:
        result = torch._scaled_mm(values, weight.T, scales, weight_scales, out_dtype=torch.bfloat16)
    else:
        result = values.float() @ weight.float().T * scales * weight_scales
    return result.to(x.dtype)


def fp8_refusal(device: torch.device) -> str | None:
    """Say why this GPU has no FP8 arithmetic."""
    major, minor = version = capability(device)
    if (0, 0) < version < (8, 9):
        return f"FP8 needs compute capability 8.9 or above, got {major}.{minor}"
    return None


@op(
    Triton(
        "trtllm_kimi.ops.fp8_linear.triton.kernel:quantize_rows",
        lambda call: fp8_refusal(call.x.device),
    ),
    Reference(reference.quantize_rows),
    writes=("values", "scales"),
)
def quantize_rows_into(x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> QuantizeCall:
    """Fill the two results of `quantize_rows`, which has checked `x`."""
    return QuantizeCall(x, values, scales)
