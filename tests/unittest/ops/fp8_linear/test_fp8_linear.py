"""Row-wise E4M3 quantization and the scaled matmul."""

import torch

from tests.layouts import far_apart, spaced
from tests.numerics import relative_error
from trtllm_kimi.ops.fp8_linear import fp8_linear, quantize_rows


def test_each_row_gets_its_own_scale(backend):
    # Multiples of E4M3 values, so that the interpreter's rounding cannot differ from a GPU's.
    torch.manual_seed(0)
    exact = (100 * torch.randn(3, 80)).clamp(-448, 448).to(torch.float8_e4m3fn).float()
    exact[:, 5], exact[2] = -448, 0
    [x] = far_apart(exact.to(backend.device, backend.dtype))
    values, scales = quantize_rows(x.copy_(exact * torch.tensor([[2**-6], [8], [1]])))
    assert torch.equal(values.float().cpu(), exact)
    torch.testing.assert_close(scales[:2].cpu(), torch.tensor([2**-6, 8]))
    assert scales[2] > 0


def test_product_of_the_quantized_operands(backend):
    torch.manual_seed(0)
    x, weight = (spaced(n, 64, dtype=backend.dtype, device=backend.device) for n in (3, 32))
    quantized = [quantize_rows(operand) for operand in (x, weight)]
    left, right = (values.double() * scales[:, None] for values, scales in quantized)
    assert relative_error(fp8_linear(x, *quantized[1]), left @ right.T) < 4e-3
