"""The specification of row-wise E4M3 quantization."""

from trtllm_kimi.ops.fp8_linear.call import QuantizeCall

LARGEST = 448.0
SMALLEST_SCALE = 1e-20  # For a row of zeros.


def quantize_rows(call: QuantizeCall) -> None:
    """Scale each row so that its largest magnitude is E4M3's, and round it."""
    x, values, scales = call
    x = x.float()
    scales.copy_((x.abs().amax(1) / LARGEST).clamp_min(SMALLEST_SCALE))
    values.copy_(x / scales[:, None])
