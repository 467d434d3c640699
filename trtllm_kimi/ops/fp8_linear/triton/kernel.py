"""The Triton kernel for row-wise E4M3 quantization."""

import triton
import triton.language as tl

from trtllm_kimi.ops.fp8_linear.call import QuantizeCall
from trtllm_kimi.ops.fp8_linear.reference import LARGEST, SMALLEST_SCALE

_LARGEST, _SMALLEST_SCALE = tl.constexpr(LARGEST), tl.constexpr(SMALLEST_SCALE)


@triton.jit
def _quantize_rows_kernel(
    x_ptr: tl.tensor,
    values_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    x_stride: tl.tensor,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + columns, columns < D, other=0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)) / _LARGEST, _SMALLEST_SCALE)
    tl.store(values_ptr + row * D + columns, x / scale, columns < D)
    tl.store(scales_ptr + row, scale)


def quantize_rows(call: QuantizeCall) -> None:
    """Launch the kernel on checked arguments."""
    x, values, scales = call
    rows, size = x.shape
    block = 1 << (size - 1).bit_length()
    _quantize_rows_kernel[(rows,)](x, values, scales, x.stride(0), size, block, num_warps=8)
