"""The attention residual, against its formula in float64."""

import math

import pytest
import torch

from tests.numerics import relative_error, same_bits
from trtllm_kimi.ops import attention_residual

# The result is rounded once, which costs at most half a unit in the last place.
LIMITS = {torch.float32: 2e-6, torch.float16: 2**-11, torch.bfloat16: 2**-8}


def make(backend, tokens, blocks, width):
    """Rows of unequal sizes in a token-major bank with spare, poisoned rows; and three weights."""
    torch.manual_seed(0)
    bank = torch.randn(tokens, blocks + 2, width) * torch.rand(tokens, blocks + 2, 1).exp()
    bank[:, -1] = torch.nan
    bank = bank.to(backend.device, backend.dtype).transpose(0, 1)
    proj, norm, output_norm = torch.randn(3, width).to(backend.device)
    hidden = bank[blocks].repeat(1, 2)[:, :width]
    return hidden, bank[:blocks], proj[None] / width**0.5, norm.half(), output_norm


def rms_norm(x, weight, eps):
    return x / (x.square().mean(-1, keepdim=True) + eps).sqrt() * weight.double()


def formula(hidden, blocks, proj, norm, eps):
    rows = torch.stack([*blocks, hidden], 1).double()
    weights = (rms_norm(rows, norm, eps) @ proj[0].double()).softmax(1)
    return torch.einsum("tn,tnd->td", weights, rows)


@pytest.mark.parametrize(("blocks", "width"), [(0, 64), (1, 50), (3, 256), (8, 7168)])
def test_matches_the_formula(backend, blocks, width):
    *inputs, output_norm = make(backend, 3, blocks, width)
    expected = formula(*inputs, 0.5)
    assert relative_error(attention_residual(*inputs, eps=0.5), expected) < LIMITS[backend.dtype]
    normed = attention_residual(
        *inputs, eps=0.5, output_norm_weight=output_norm, output_norm_eps=0.25, out=inputs[0]
    )
    assert relative_error(normed, rms_norm(expected, output_norm, 0.25)) < LIMITS[backend.dtype]


@pytest.mark.parametrize("sharpness", [math.log(3) / 2, 1e4, -1e4])
def test_scores_of_any_size(backend, sharpness):
    """Rows of 1 and of -2 have the scores +s and -s."""
    ones = torch.ones(1, 16, device=backend.device, dtype=backend.dtype)
    proj = torch.full((16,), sharpness / 16, device=backend.device)
    got = attention_residual(-2 * ones, ones[None], proj, ones[0], eps=1e-12)
    share = torch.tensor(2 * sharpness).sigmoid().item()
    assert relative_error(got, (3 * share - 2) * ones.double()) < LIMITS[backend.dtype]


def test_a_nan_reaches_its_own_token_alone(backend):
    hidden, blocks, proj, norm, _ = make(backend, 3, 2, 64)
    clean = attention_residual(hidden, blocks, proj, norm)
    blocks[0, 1, 5] = torch.nan
    got = attention_residual(hidden, blocks, proj, norm)
    assert got[1].isnan().all() and same_bits(got[::2], clean[::2])


def test_no_tokens(backend):
    assert attention_residual(*make(backend, 0, 2, 64)[:4]).shape == (0, 64)


@pytest.mark.gpu
def test_offsets_past_32_bits():
    hidden, weight = torch.randn(2, 3, 64, device="cuda").bfloat16()
    storage = hidden.new_empty(2**31 + 192)
    for strides in ((2**30, 64, 1), (64, 2**30, 1)):
        blocks = storage.as_strided((3, 3, 64), strides).normal_()
        got, compact = (
            attention_residual(hidden, x, *weight[:2]) for x in (blocks, blocks.contiguous())
        )
        assert same_bits(got, compact)
