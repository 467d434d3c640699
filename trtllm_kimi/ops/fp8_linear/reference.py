"""The specification of row-wise E4M3 quantization."""

import torch

LARGEST = 448.0
SMALLEST_SCALE = 1e-20  # For a row of zeros.


def quantize_rows(x: torch.Tensor, values: torch.Tensor, scales: torch.Tensor) -> None:
    """Scale each row so that its largest magnitude is E4M3's, and round it."""
    x = x.float()
    scales.copy_((x.abs().amax(1) / LARGEST).clamp_min(SMALLEST_SCALE))
    values.copy_(x / scales[:, None])
