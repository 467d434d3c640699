"""Faults reported in other MLA kernels, each with an input whose right result is known."""

import math

import pytest
import torch

from tests.mla_cases import ERROR_LIMITS, DecodeCase
from tests.numerics import relative_error
from trtllm_kimi.ops.mla.append import mla_append
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.tiers import Tier

both_caches = pytest.mark.parametrize("fp8", [True, False], ids=["fp8", "unquantized"])


@pytest.fixture(params=["mla_decode", "mla_context"])
def attend(request, tuned_backend):
    """Each op that reads the cache, as a function of a `DecodeCase`."""
    if request.param == "mla_decode":
        return DecodeCase.run
    if tuned_backend.tier is Tier.HOPPER:
        pytest.skip("mla_context has no tuned kernel")

    def run_as_contexts(case, *scales, **more):
        if tuned_backend.interpreted and case.seq_lens.sum() > 100:
            pytest.skip("too slow for Triton's interpreter")
        return case.run_as_contexts(*scales, **more)

    return run_as_contexts


def assert_all(got, expected):
    """Each element is right to one rounding of the output."""
    expected = torch.as_tensor(expected, dtype=torch.float64, device=got.device).expand(got.shape)
    rtol = max(torch.finfo(got.dtype).eps, 1e-4)
    torch.testing.assert_close(got.double(), expected, rtol=rtol, atol=0)


@pytest.mark.parametrize("page", [58_255, 116_509])
def test_page_offset_does_not_wrap_in_32_bits(tuned_backend, attend, page):
    case = DecodeCase.of(tuned_backend, True, torch.zeros(1, 1, 12, 576), [torch.ones(1, 576)])
    # Only one page is touched, so on a CPU the rest is never backed by memory.
    case.kv_cache = torch.empty(page + 1, 64, 576, dtype=FP8, device=case.q.device)
    ones = torch.ones(1, 576, dtype=tuned_backend.dtype, device=case.q.device)
    row = torch.tensor([page * 64], dtype=torch.int32, device=case.q.device)
    case.kv_cache[page].view(torch.uint8).zero_()
    mla_append(ones, ones[0, :512], case.kv_cache, row, eps=0.0)
    case.block_table[0, 0] = page
    assert_all(case.kv_cache[page, 0].float(), 1)
    assert_all(attend(case), 1)


@pytest.mark.gpu
def test_more_rows_times_heads_than_a_grid_axis_holds(tuned_backend, attend):
    if tuned_backend.device.type != "cuda":
        pytest.skip("only a GPU has a grid")
    empty = torch.zeros(683, 1, 96, 576, device=tuned_backend.device)
    case = DecodeCase.of(tuned_backend, True, empty, list(empty[:, :, 0]))
    ones = torch.ones(683, 576, dtype=tuned_backend.dtype, device=case.q.device)
    q = ones.new_ones(683, 96, 576)
    mla_append(
        ones, ones[0, :512], case.kv_cache, case.block_table[:, 0] * 64,
        eps=0.0, q=q, q_rope=2 * q[..., 512:], quant_q=case.q[:, 0],
    )  # fmt: skip
    assert (case.q[..., :512].float() == 1).all() and (case.q[..., 512:].float() == 2).all()
    assert (attend(case) == 1).all()


@pytest.mark.gpu
@both_caches
def test_replay_does_not_keep_the_split_plan_of_its_capture(tuned_backend, fp8):
    if tuned_backend.device.type != "cuda":
        pytest.skip("graphs need a CUDA device")
    case = DecodeCase.random(tuned_backend, fp8, [65, 300], heads=12)
    eager, table = case.run(), case.block_table.clone()
    case.seq_lens.fill_(1)
    case.block_table.copy_(table.flip(0))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = case.run()
    graph.replay()
    case.seq_lens.copy_(torch.tensor([65, 300]))
    case.block_table.copy_(table)
    graph.replay()
    assert torch.equal(replayed, eager)


@pytest.mark.emulated
def test_nan_past_the_end_does_not_leak(tuned_backend, attend):
    case = DecodeCase.of(tuned_backend, True, torch.ones(1, 1, 12, 576), [torch.ones(13, 576)])
    pool_bytes = case.kv_cache.view(torch.uint8)
    pool_bytes[pool_bytes == 255] = 0x7F
    assert_all(attend(case), 1)


def test_writer_and_reader_agree_on_the_cache_scale(tuned_backend, attend):
    device, dtype = tuned_backend.device, tuned_backend.dtype
    case = DecodeCase.of(tuned_backend, True, torch.zeros(1, 1, 1, 576), [torch.zeros(2, 576)])
    e0 = torch.eye(1, 576, dtype=dtype, device=device)
    weight = torch.full((512,), 4 / math.sqrt(512), device=device)  # Norms e0 to 4 e0.
    q = e0[None].clone()
    mla_append(
        e0, weight, case.kv_cache, case.block_table[0, :1] * 64 + 1,
        eps=0.0, scale=0.5, q=q, q_rope=torch.zeros_like(q[..., 512:]), quant_q=case.q[0],
    )  # fmt: skip
    assert case.kv_cache[int(case.block_table[0, 0]), 1, 0].item() == 8
    assert_all(attend(case, 0.25 * 0.5 * 0.5, bmm2_scale=0.5)[..., 0], 4 / (1 + math.exp(-1)))


@pytest.mark.emulated
@pytest.mark.parametrize("batch", [1, pytest.param(600, marks=pytest.mark.gpu)])
def test_small_weights_do_not_vanish(tuned_backend, attend, batch):
    if batch > 1 and (tuned_backend.device.type != "cuda" or attend is not DecodeCase.run):
        pytest.skip("a shape for the GPU's decode kernels")
    rows, q = torch.ones(4096, 576), torch.zeros(1, 1, 1, 576)
    rows[0], q[..., 512] = 0, -8
    case = shared_by(DecodeCase.of(tuned_backend, True, q, [rows]), batch)
    mass = 4095 * math.exp(-8)
    assert_all(attend(case, 1.0), mass / (1 + mass))  # 0.5787


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 600])
def test_long_sum_does_not_drift(tuned_backend, attend, batch):
    if tuned_backend.device.type != "cuda" or (batch > 1 and attend is not DecodeCase.run):
        pytest.skip("a shape for the GPU's decode kernels")
    rows = torch.ones(131_072, 576, device=tuned_backend.device)
    case = shared_by(DecodeCase.of(tuned_backend, True, torch.zeros(1, 1, 12, 576), [rows]), batch)
    assert torch.all(attend(case) == 1)


def shared_by(case, batch):
    """Repeat a request. With more requests than programs, most lie in a single split."""
    case.q = case.q.expand(batch, -1, -1, -1)
    case.block_table = case.block_table.repeat(batch, 1)
    case.seq_lens = case.seq_lens.repeat(batch)
    return case


HEADS_AND_QUERIES = [
    pytest.param(
        heads, queries, marks=() if (heads, queries) in [(6, 8), (96, 1)] else pytest.mark.gpu
    )
    for heads in (6, 12, 24, 48, 96)
    for queries in (1, 2, 8, 128)
]


@pytest.mark.parametrize(("heads", "queries"), HEADS_AND_QUERIES)
def test_head_tiles_need_not_divide_the_heads(tuned_backend, heads, queries):
    case = DecodeCase.random(tuned_backend, True, [200], heads, queries)
    errors = map(relative_error, case.run().unbind(2), case.expected().unbind(2))
    assert all(error < ERROR_LIMITS[case.out_dtype] for error in errors)
    assert_all(DecodeCase.of(tuned_backend, True, case.q, [torch.ones(200, 576)]).run(), 1)


@both_caches
def test_split_wholly_masked_for_a_query_adds_no_nan(tuned_backend, attend, fp8):
    rows = torch.zeros(260, 576)
    rows[-4:] = 1
    got = attend(DecodeCase.of(tuned_backend, fp8, torch.zeros(1, 8, 16, 576), [rows]))
    expected = torch.tensor([0, 0, 0, 0, 1 / 257, 2 / 258, 3 / 259, 4 / 260])
    assert_all(got, expected[:, None, None])
