"""`mla_append` writes the rows it is given, and no others."""

import pytest
import torch
from torch.nn import functional as F

from tests.layouts import far_apart, int32
from tests.mla_cases import ERROR_LIMITS, nan_tensor
from tests.numerics import relative_error, same_bits
from trtllm_kimi.ops.mla.append import mla_append
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import Tier

FP8_LIMIT = 0.035  # Rounding a normal variable to E4M3 gives 2.7%.


def randn(backend, *shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).to(backend.device, backend.dtype)


@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unquantized"])
def test_rows_are_normed_and_padding_is_skipped(backend, fp8):
    layers = nan_tensor((3, 2, 16, 576), FP8 if fp8 else backend.dtype, backend.device)
    latent, weight = randn(backend, 5, 704)[:, 64:640], randn(backend, 512)
    mla_append(latent, weight, layers[:, 1], int32(backend, -1, 47, 48, 0, 17), eps=0.1, scale=0.5)

    real = latent[[1, 3, 4]].double()
    expected = torch.cat(
        [F.rms_norm(real[:, :512], (512,), weight.double(), 0.1), real[:, 512:]], 1
    )
    got = layers.double()[[2, 0, 1], 1, [15, 0, 1]] * (0.5 if fp8 else 1)
    assert relative_error(got, expected) < (FP8_LIMIT if fp8 else ERROR_LIMITS[backend.dtype])
    assert (layers.view(torch.uint8) != 255).any(-1).sum() == 3


def test_step_of_only_padding_writes_nothing(backend):
    pool = nan_tensor((1, 16, 576), FP8, backend.device)
    mla_append(randn(backend, 2, 576), randn(backend, 512), pool, int32(backend, -1, -1), eps=0.1)
    assert torch.all(pool.view(torch.uint8) == 255)


def test_queries_are_finished_and_quantized(backend):
    pool, quant_q = (nan_tensor(s, FP8, backend.device) for s in [(1, 16, 576), (2, 3, 576)])
    q, q_rope = randn(backend, 2, 3, 576), randn(backend, 2, 3, 192)[..., 128:]
    expected = torch.cat([q[..., :512], q_rope], -1)
    mla_append(
        randn(backend, 3, 576), randn(backend, 512), pool, int32(backend, 0, 1, 2),
        eps=0.1, scale=0.25, q=q, q_rope=q_rope, quant_q=quant_q,
    )  # fmt: skip
    assert torch.equal(q, expected)
    assert torch.equal(quant_q.float(), (expected * 4).to(FP8).float())


@pytest.mark.parametrize(("latent_dim", "rope_dim"), [(128, 32), (14, 6)])
def test_other_widths_and_page_sizes(backend, latent_dim, rope_dim):
    if backend.tier is Tier.TRITON and latent_dim == 14:
        pytest.skip("only the reference takes these widths")
    width = latent_dim + rope_dim
    pool, latent = (
        nan_tensor((2, 3, width), backend.dtype, backend.device),
        randn(backend, 1, width),
    )
    q, q_rope, weight = (
        randn(backend, *s) for s in [(1, 2, width), (1, 2, rope_dim), (latent_dim,)]
    )
    mla_append(latent, weight, pool, int32(backend, 4), eps=0.1, q=q, q_rope=q_rope)
    expected = latent[0].double()
    expected[:latent_dim] = F.rms_norm(expected[:latent_dim], (latent_dim,), weight.double(), 0.1)
    assert relative_error(pool[1, 1], expected) < ERROR_LIMITS[backend.dtype]
    assert torch.equal(q[..., latent_dim:], q_rope)


def test_token_offsets_past_32_bits(backend):
    def append(latent, q_rope):
        pool, q = nan_tensor((1, 16, 576), FP8, backend.device), randn(backend, 3, 2, 576)
        queries = {"q": q, "q_rope": q_rope, "quant_q": nan_tensor(q.shape, FP8, q.device)}
        mla_append(latent, randn(backend, 512), pool, int32(backend, 0, 1, 2), eps=0.1, **queries)
        return pool, q, queries["quant_q"]

    compact = randn(backend, 3, 576), randn(backend, 3, 2, 64)
    assert all(map(same_bits, append(*far_apart(*compact)), append(*compact)))


def test_quantization_saturates(backend):
    pool, quant_q = (nan_tensor(s, FP8, backend.device) for s in [(1, 16, 576), (1, 1, 576)])
    signs = randn(backend, 1, 576).sign()
    q = signs[None] * torch.inf
    mla_append(
        signs * 500, torch.full_like(signs[0, :512], 1000), pool, int32(backend, 0),
        eps=0.1, q=q, q_rope=q[..., 512:].clone(), quant_q=quant_q,
    )  # fmt: skip
    assert torch.equal(pool[0, :1].float(), signs.float() * 448)
    assert torch.equal(quant_q[0].float(), signs.float() * 448)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 0.0}, "scale must be positive"),
        ({"cache_rows": torch.zeros(3, dtype=torch.int32)}, "cache_rows must have shape"),
        ({"latent": torch.ones(1, 576).half()}, "kv_cache must have dtype"),
        ({"q": torch.zeros(1, 2, 576)}, "q and q_rope must be given together"),
    ],
)
def test_bad_argument_leaves_the_cache_alone(change, message):
    pool = torch.zeros(1, 16, 576)
    arguments = {"latent": torch.ones(1, 576), "cache_rows": torch.zeros(1, dtype=torch.int32)}
    with pytest.raises(ValueError, match=message):
        mla_append(norm_weight=torch.ones(512), kv_cache=pool, eps=0.1, **arguments | change)
    assert not pool.any()
