"""`mla_context` equals absorbed attention, however its contexts fall across windows."""

from itertools import accumulate

import pytest
import torch

from tests.conftest import Backend
from tests.layouts import int32
from tests.mla_cases import ERROR_LIMITS, SOFTMAX_SCALE, nan_tensor, paged, random_rows
from tests.numerics import relative_error
from trtllm_kimi.ops.mla.context import mla_context
from trtllm_kimi.ops.mla.decode.reference import mla_decode_reference
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import Tier

CPU = Backend(Tier.REFERENCE, torch.device("cpu"), torch.float32)


def check_contexts(backend, new, cached, heads, fp8, keys=128, values=128, row=(512, 64), page=32):
    """Compare each context with the absorbed form, in float64."""
    device, dtype, scale = backend.device, backend.dtype, 0.5 if fp8 else 1.0
    lengths = [n + c for n, c in zip(new, cached, strict=True)]
    (latent, rope), counts = row, [sum(new) * heads, heads * (keys + values), *lengths]
    q, weight, *rows = random_rows(counts, device, width=latent + rope)
    q = q[:, : keys + rope].reshape(-1, heads, keys + rope).to(dtype).contiguous()
    weight = (weight[:, :latent] / latent**0.5).view(heads, keys + values, latent).to(dtype)
    pool, table = paged(rows, FP8 if fp8 else dtype, page)
    cu_seqlens, cu_kv_lens = (int32(backend, 0, *accumulate(n)) for n in (new, lengths))
    out = nan_tensor((sum(new), heads, values), dtype, device)
    mla_context(
        q, weight, pool, table, cu_seqlens, cu_kv_lens,
        total_kv_len=sum(lengths), softmax_scale=SOFTMAX_SCALE, kv_scale=scale, out=out,
    )  # fmt: skip

    q, weight, kv_lens = q.double(), weight.double(), cu_kv_lens.diff()
    absorbed = torch.cat(
        [torch.einsum("thk,hkl->thl", q[..., :keys], weight[:, :keys]), q[..., keys:]], 2
    )
    for n, (queries, got) in enumerate(zip(absorbed.split(new), out.split(new), strict=True)):
        mixed = mla_decode_reference(
            queries[None], pool, table[n : n + 1], kv_lens[n : n + 1],
            SOFTMAX_SCALE * scale, scale, torch.float64, value_width=latent,
        )  # fmt: skip
        expected = torch.einsum("thl,hvl->thv", mixed[0], weight[:, keys:])
        assert relative_error(got, expected) < ERROR_LIMITS[dtype]


@pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unquantized"])
def test_fresh_resumed_and_empty_contexts(backend, fp8):
    check_contexts(backend, new=[70, 0, 1, 5], cached=[0, 3, 0, 34], heads=2, fp8=fp8)


@pytest.mark.parametrize(
    ("keys", "values"),
    [(16, 32), *(pytest.param(*x, marks=pytest.mark.gpu) for x in [(32, 64), (64, 16)])],
)
def test_other_head_sizes(backend, keys, values):
    cached = [0 if backend.interpreted else 300]
    check_contexts(backend, [20], cached, heads=2, fp8=True, keys=keys, values=values)


@pytest.mark.parametrize(("row", "page"), [((128, 32), 1), ((512, 64), 272), ((18, 6), 7)], ids=str)
def test_other_widths_and_page_sizes(backend, row, page):
    if backend.tier is Tier.TRITON and row == (18, 6):
        pytest.skip("only the reference takes these widths")
    check_contexts(backend, [9], [280], heads=2, fp8=True, keys=16, values=16, row=row, page=page)


def test_reference_ignores_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        check_contexts(CPU, [9], [20], heads=2, fp8=False)


def test_contexts_that_span_windows(backend, monkeypatch):
    if backend.tier is Tier.TRITON:
        monkeypatch.setattr("trtllm_kimi.ops.mla.context.triton.launch.MIN_WINDOW", 40)
    check_contexts(backend, new=[20, 17], cached=[70, 25], heads=1, fp8=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("new", "cached", "heads"),
    [
        ([1300, 547, 128, 1], [0, 20_000, 0, 8191], 12),
        ([257, 300], [0, 77], 96),
        ([63, 0, 65, 28, 1], [0] * 5, 12),
        ([8191, 1], [0, 0], 1),
        *(([1, 2, 8, 128], [199, 198, 192, 72], heads) for heads in (6, 24, 48)),
    ],
)
def test_large_contexts(backend, new, cached, heads):
    if backend.tier is Tier.REFERENCE:
        pytest.skip("a shape for the GPU kernels")
    check_contexts(backend, new, cached, heads, fp8=True)
