"""The contract of `mla_decode`, on every tier."""

import pytest
import torch
from torch.nn import functional as F

from tests.conftest import Backend
from tests.mla_cases import ERROR_LIMITS, SOFTMAX_SCALE, DecodeCase, nan_tensor, random_rows
from tests.numerics import relative_error
from trtllm_kimi.ops import mla_decode
from trtllm_kimi.ops.mla.decode import workspace_size
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

CPU = Backend(Tier.REFERENCE, torch.device("cpu"), torch.float32)
both_caches = pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unquantized"])


def assert_matches(case, got, **scales):
    # Request by request: a long one's small outputs must not hide behind a short one's.
    for request, expected in zip(got, case.expected(**scales), strict=True):
        assert relative_error(request, expected) < ERROR_LIMITS[got.dtype]


def test_reference_is_causal_attention():
    q, rows = (x.double() for x in random_rows([3 * 5, 70], "cpu"))
    q = q.view(1, 3, 5, 576)
    mask = torch.ones(3, 70, dtype=torch.bool).tril(70 - 3)
    expected = F.scaled_dot_product_attention(
        q[0].transpose(0, 1), rows[None], rows[None, :, :512], mask, scale=0.1
    )
    got = DecodeCase.of(CPU, False, q, [rows]).expected(0.1, 2.0)
    assert relative_error(got[0], 2 * expected.transpose(0, 1)) < 1e-12


@both_caches
def test_ragged_batch_with_a_dirty_workspace(tuned_backend, fp8):
    case = DecodeCase.random(tuned_backend, fp8, [1, 700, 0, 64, 65], heads=6)
    workspace = nan_tensor(workspace_size(case.q.device), torch.uint8, case.q.device)
    got = case.run(workspace=workspace)
    assert_matches(case, got)
    assert not got[2].any()


@pytest.mark.parametrize("tokens_per_block", [16, 32, 128])
def test_page_sizes(tuned_backend, tokens_per_block):
    case = DecodeCase.random(tuned_backend, True, [17, 200], 4, tokens_per_block=tokens_per_block)
    assert_matches(case, case.run())


def test_chain_longer_than_its_request_starts_with_zeros(tuned_backend):
    case = DecodeCase.random(tuned_backend, True, [2, 66], heads=3, queries=4)
    got = case.run()
    assert_matches(case, got)
    assert not got[0, :2].any()


def test_scales_on_the_device(tuned_backend):
    case = DecodeCase.random(tuned_backend, True, [5, 130], heads=2)
    scales = torch.tensor([0.025, 9.0, 1.75], device=case.q.device)
    got = case.run(scales[:2], bmm2_scale=scales[2:])
    assert_matches(case, got, bmm1_scale=0.025, bmm2_scale=1.75)


def test_lengths_are_clamped_to_the_table(tuned_backend):
    case = DecodeCase.random(tuned_backend, True, [128, 9], heads=2, max_blocks=2)
    expected = case.run()
    case.seq_lens.copy_(torch.tensor([2**31 - 1, -5]))
    got = case.run()
    assert torch.equal(got[0], expected[0])
    assert not got[1].any()


@pytest.mark.parametrize("capability", [(8, 9), (10, 0)])
@pytest.mark.parametrize("backend", ["triton"], indirect=True)
def test_tilings_of_other_gpus(backend, capability, monkeypatch):
    from trtllm_kimi.ops.mla.decode import tuning

    monkeypatch.setattr(tuning, "capability", lambda _: capability)
    case = DecodeCase.random(backend, True, [33, 100], heads=3, queries=2)
    assert_matches(case, case.run())


def test_one_query_needs_no_query_axis_and_fp8_gives_bf16():
    case = DecodeCase.random(CPU, True, [3, 70], heads=2)
    got = mla_decode(case.q[:, 0], *case.tensors[1:], bmm1_scale=SOFTMAX_SCALE)
    assert got.dtype == torch.bfloat16
    assert_matches(case, got[:, None])


def test_empty_batch():
    q, kv_cache, table, lengths = DecodeCase.random(CPU, False, [3], heads=2).tensors
    assert mla_decode(q[:0], kv_cache, table[:0], lengths[:0], bmm1_scale=1).shape == (0, 1, 2, 512)


def test_torch_compile_holds_the_op():
    case = DecodeCase.random(CPU, False, [3, 70], heads=2)
    compiled = torch.compile(mla_decode, backend="aot_eager", fullgraph=True)
    assert_matches(case, compiled(*case.tensors, bmm1_scale=SOFTMAX_SCALE))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("q", torch.zeros(2, 2, 512), r"q must have shape \[B, H, 576\]"),
        ("q", torch.zeros(2, 2, 576).to(FP8), "q must have dtype torch.float32"),
        ("kv_cache", torch.zeros(2, 0, 576), "of at least one row"),
        ("kv_cache", torch.zeros(0, 64, 576), "at least one page"),
        ("kv_cache", torch.zeros(2, 64, 640)[..., :576], "kv_cache must be contiguous"),
        ("kv_cache", torch.zeros(2, 64, 576, device="meta"), "kv_cache must be on cpu"),
        ("block_table", torch.zeros(2, 2, dtype=torch.int64), "block_table must have dtype"),
        ("block_table", torch.zeros(2, 0, dtype=torch.int32), "at least one column"),
        ("seq_lens", torch.zeros(3, dtype=torch.int32), r"seq_lens must have shape \[2\]"),
        ("bmm1_scale", float("nan"), "bmm1_scale must be finite"),
        ("bmm2_scale", torch.ones(1, dtype=torch.float64), "bmm2_scale must have dtype"),
        ("out", torch.zeros(2, 1, 2, 576), "out must have shape"),
        ("workspace", torch.zeros(64, dtype=torch.uint8), "workspace must have at least"),
    ],
)
def test_bad_argument_is_named(name, value, message):
    case = DecodeCase.random(CPU, False, [3, 70], heads=2)
    arguments = dict(zip(("q", "kv_cache", "block_table", "seq_lens"), case.tensors, strict=True))
    with pytest.raises(ValueError, match=message):
        mla_decode(**{**arguments, "bmm1_scale": 1.0, name: value})


@pytest.fixture
def gpu_backend(tuned_backend):
    if tuned_backend.tier is Tier.REFERENCE:
        pytest.skip("a shape for the GPU kernels")
    return tuned_backend


@pytest.mark.gpu
@both_caches
@pytest.mark.parametrize(
    ("heads", "queries"), [(1, 1), (12, 1), (17, 1), (96, 1), (128, 1), (12, 4), (24, 3), (96, 8)]
)
def test_very_uneven_batch(gpu_backend, fp8, heads, queries):
    case = DecodeCase.random(gpu_backend, fp8, [9, 20_000, 0, 64, 1025, 63], heads, queries)
    got = case.run()
    assert_matches(case, got)
    assert torch.equal(case.run(), got)


@pytest.mark.gpu
def test_more_requests_than_programs(gpu_backend):
    lengths = torch.randint(400, (700,), generator=torch.Generator().manual_seed(0)).tolist()
    case = DecodeCase.random(gpu_backend, True, lengths, heads=12)
    assert_matches(case, case.run())


@pytest.mark.gpu
def test_longest_context(gpu_backend):
    (rows,) = random_rows([8192], gpu_backend.device)
    q = torch.randn(1, 1, 12, 576, generator=torch.Generator().manual_seed(0))
    case = DecodeCase.of(gpu_backend, True, q, [rows], max_blocks=128)
    expected = case.expected()
    # 128 passes over the same pages weigh each row as one pass does.
    case.block_table = case.block_table.repeat(1, 128)
    case.seq_lens.fill_(1_048_576)
    assert relative_error(case.run(), expected) < ERROR_LIMITS[torch.bfloat16]


@pytest.mark.gpu
def test_float32_on_the_portable_tier():
    backend = Backend(Tier.TRITON, torch.device("cuda", 0), torch.float32)
    case = DecodeCase.random(backend, False, [1, 700, 65], heads=6, queries=2)
    with force_tier(backend.tier):
        assert_matches(case, case.run())
