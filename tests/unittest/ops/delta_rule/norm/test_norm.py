"""The gated RMSNorm, against `torch.nn.functional.rms_norm`."""

import pytest
import torch
import torch.nn.functional as F

from tests.generation import OUTPUT_LIMIT
from tests.layouts import spaced
from tests.numerics import relative_error
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm


def _problem(backend, *shape):
    torch.manual_seed(0)
    x, gate = (spaced(*shape, dtype=backend.dtype, device=backend.device) for _ in range(2))
    return x, gate, torch.randn(shape[2], device=backend.device)


@pytest.mark.parametrize(
    ("shape", "activation"),
    [
        ((7, 12, 128), "sigmoid"),
        ((1, 6, 128), "silu"),
        ((9, 3, 80), "silu"),
        ((0, 12, 128), "sigmoid"),
    ],
)
@pytest.mark.parametrize("in_place", [False, True])
def test_matches_torch(backend, shape, activation, in_place):
    x, gate, weight = _problem(backend, *shape)
    x *= 0.05  # Small enough for eps to matter.
    normed = F.rms_norm(x.double(), shape[2:], weight.double(), 1e-3)
    expected = normed * (F.silu if activation == "silu" else torch.sigmoid)(gate.double())
    out = gated_rms_norm(
        x, gate, weight, eps=1e-3, activation=activation, out=x if in_place else None
    )
    assert (out is x) == in_place
    assert relative_error(out, expected) < OUTPUT_LIMIT[backend.dtype]


def test_bad_arguments(backend):
    x, gate, weight = _problem(backend, 2, 2, 32)
    with pytest.raises(ValueError, match="norm weight must have shape"):
        gated_rms_norm(x, gate, weight[1:])
    with pytest.raises(ValueError, match="output gate must be contiguous"):
        gated_rms_norm(x, gate.mT.contiguous().mT, weight)
    with pytest.raises(ValueError, match="eps must be positive"):
        gated_rms_norm(x, gate, weight, eps=0)
