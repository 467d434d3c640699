"""`mla_context` equals absorbed attention, however its contexts fall across windows."""

from itertools import accumulate

import pytest
import torch

from tests.mla_cases import ERROR_LIMITS, SOFTMAX_SCALE, nan_tensor, paged, random_rows
from tests.numerics import relative_error
from trtllm_kimi.ops.latent import FP8
from trtllm_kimi.ops.mla_context import mla_context
from trtllm_kimi.ops.mla_decode.reference import mla_decode_reference
from trtllm_kimi.ops.tiers import Tier


def check_contexts(backend, new, cached, heads, fp8):
    """Compare each context with the absorbed form, in float64."""
    device, dtype, scale = backend.device, backend.dtype, 0.5 if fp8 else 1.0
    lengths = [n + c for n, c in zip(new, cached, strict=True)]
    q, weight, *rows = random_rows([sum(new) * heads, heads * 256, *lengths], device)
    q = q[:, :192].reshape(-1, heads, 192).to(dtype).contiguous()
    weight = (weight[:, :512] / 512**0.5).view(heads, 256, 512).to(dtype)
    pool, table = paged(rows, FP8 if fp8 else dtype, tokens_per_block=32)
    cu_seqlens, cu_kv_lens = (
        torch.tensor([0, *accumulate(n)], dtype=torch.int32, device=device) for n in (new, lengths)
    )
    out = nan_tensor((sum(new), heads, 128), dtype, device)
    mla_context(
        q, weight, pool, table, cu_seqlens, cu_kv_lens,
        total_kv_len=sum(lengths), softmax_scale=SOFTMAX_SCALE, kv_scale=scale, out=out,
    )  # fmt: skip

    q, weight, kv_lens = q.double(), weight.double(), cu_kv_lens.diff()
    absorbed = torch.cat(
        [torch.einsum("thk,hkl->thl", q[..., :128], weight[:, :128]), q[..., 128:]], 2
    )
    for n, (queries, got) in enumerate(zip(absorbed.split(new), out.split(new), strict=True)):
        mixed = mla_decode_reference(
            queries[None], pool, table[n : n + 1], kv_lens[n : n + 1],
            SOFTMAX_SCALE * scale, scale, torch.float64,
        )  # fmt: skip
        expected = torch.einsum("thl,hvl->thv", mixed[0], weight[:, 128:])
        assert relative_error(got, expected) < ERROR_LIMITS[dtype]


@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unquantized"])
def test_fresh_resumed_and_empty_contexts(backend, fp8):
    check_contexts(backend, new=[70, 0, 1, 5], cached=[0, 3, 0, 34], heads=2, fp8=fp8)


def test_contexts_that_span_windows(backend, monkeypatch):
    if backend.tier is Tier.TRITON:
        monkeypatch.setattr("trtllm_kimi.ops.mla_context.portable.MIN_WINDOW", 40)
    check_contexts(backend, new=[20, 17], cached=[70, 25], heads=1, fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("new", "cached", "heads"),
    [([1300, 547, 128, 1], [0, 20_000, 0, 8191], 12), ([257, 300], [0, 77], 96)],
)
def test_large_contexts(backend, new, cached, heads):
    if backend.tier is Tier.REFERENCE:
        pytest.skip("a shape for the GPU kernels")
    check_contexts(backend, new, cached, heads, fp8=True)
