"""The Hopper kernels, in each regime of their schedule and layout, on the GPU and emulated."""

import random
from types import SimpleNamespace

import pytest
import torch

from tests.mla_cases import ERROR_LIMITS, SOFTMAX_SCALE, DecodeCase, nan_tensor
from tests.numerics import relative_error
from trtllm_kimi.ops import mla_decode
from trtllm_kimi.ops.mla.decode.call import workspace_size
from trtllm_kimi.ops.mla.decode.hopper.variants import FOOTPRINT, choose_variant, kernels
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.cuda.compiler import compile_cubin
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

BF16 = torch.bfloat16
GPU_ONLY = [pytest.param("gpu", marks=pytest.mark.hopper)]


def make_case(device, dtype, lengths, heads, queries=1, page_size=64):
    backend = SimpleNamespace(device=device, dtype=BF16)
    return DecodeCase.random(
        backend, dtype == FP8, lengths, heads, queries, tokens_per_block=page_size
    )


def assert_matches_reference(case, bmm1_scale=SOFTMAX_SCALE, bmm2_scale=0.5):
    device = case.q.device
    workspace = nan_tensor((workspace_size(device),), torch.uint8, device)
    out = case.run(bmm1_scale, bmm2_scale=bmm2_scale, workspace=workspace)
    # Rounding the result to bf16 costs 0.17%, and bf16 weights about as much again. The GPU also
    # sums FP8 scores in a narrow accumulator, which the emulator does not model.
    limit = ERROR_LIMITS[BF16] if case.q.dtype == FP8 and case.q.is_cuda else 0.003
    for request, expected in enumerate(case.expected(bmm1_scale, bmm2_scale)):
        assert relative_error(out[request], expected) < limit, f"request {request}"


@pytest.mark.parametrize(
    ("dtype", "lengths", "heads", "queries", "page_size"),
    [
        pytest.param(FP8, [1000], 12, 1, 64, id="one request over all workers"),
        pytest.param(FP8, [200, 0, 256], 6, 1, 128, id="equal workers a request"),
        pytest.param(FP8, [1, 2100, 0, 64, 13], 12, 1, 16, id="one long among short"),
        pytest.param(FP8, [n * 37 % 150 for n in range(35)], 1, 1, 32, id="several a worker"),
        pytest.param(FP8, [260, 2], 4, 4, 64, id="a piece hidden from early queries"),
        pytest.param(FP8, [70, 500], 12, 8, 16, id="a pair of blocks"),
        pytest.param(FP8, [130, 65], 85, 2, 128, id="two items a request"),
        pytest.param(FP8, [300], 60, 1, 64, id="the widest block"),
        pytest.param(BF16, [1, 450, 0, 33], 12, 1, 16, id="bf16"),
        pytest.param(BF16, [200, 31], 45, 2, 64, id="bf16 pair of blocks"),
        pytest.param(BF16, [300, 7], 25, 5, 32, id="the widest bf16 pair"),
        pytest.param(FP8, [1500, 200, 700], 100, 3, 64, id="items that start mid-piece"),
    ],
)
def test_schedules_and_layouts(hopper_device, dtype, lengths, heads, queries, page_size):
    assert_matches_reference(make_case(hopper_device, dtype, lengths, heads, queries, page_size))


@pytest.mark.parametrize(("sign", "heads"), [(1, 12), (-1, 12), (1, 96)])
def test_scores_that_keep_rising_or_falling(hopper_device, sign, heads):
    """Rising scores move the softmax reference, and so rescale the output, on every other tile."""
    batch = max(3, multiprocessor_count(hopper_device) // 2)  # so that a block has many tiles
    case = make_case(hopper_device, FP8, [1024] * batch, heads)
    # Integers, which Hopper's narrow FP8 accumulator adds exactly.
    for tensor in (case.q, case.kv_cache):
        tensor.copy_(tensor.float().round())
    case.q[..., -1] = (torch.arange(heads) % 5).to(FP8)
    for block in range(16):
        key = torch.tensor(16.0 * block).to(FP8).view(torch.uint8).item()
        case.kv_cache.view(torch.uint8)[case.block_table[:, block], :, -1] = key
    scale = torch.tensor([sign * SOFTMAX_SCALE], device=hopper_device)
    assert_matches_reference(case, scale, scale)


@pytest.mark.parametrize("hopper_device", GPU_ONLY, indirect=True)
@pytest.mark.parametrize("dtype", [FP8, BF16])
@pytest.mark.parametrize("rows", [(12, 1), (12, 2), (48, 1), (64, 1), (80, 1), (128, 3)], ids=str)
def test_random_batches_that_fill_the_gpu(hopper_device, dtype, rows):
    draw = random.Random(sum(rows))
    for batch, longest in ((1, 60_000), (20, 9000), (200, 1500)):
        lengths = [draw.randint(0, longest) for _ in range(batch)]
        page_size = draw.choice([16, 32, 64, 128])
        assert_matches_reference(make_case(hopper_device, dtype, lengths, *rows, page_size))


@pytest.mark.parametrize("hopper_device", GPU_ONLY, indirect=True)
@pytest.mark.parametrize("heads", [12, 96])
def test_lengths_and_pages_that_arrive_after_the_kernel_has_started(hopper_device, heads):
    from tests.late_copy import late_copy

    case = make_case(hopper_device, FP8, [5000, 70, 1300], heads)
    # One buffer, so that one kernel writes both.
    indices = torch.cat([case.block_table, case.seq_lens[None].expand(3, 3)], 1)
    case.block_table, case.seq_lens = indices[:, :-3], indices[0, -3:]
    live, expected = indices.clone(), case.run()
    for stale in (live.roll(1, 0), live // 2, torch.full_like(live, 2**31 - 1), live):
        indices.copy_(stale)
        late_copy(indices, live)
        got = mla_decode(*case.tensors, bmm1_scale=SOFTMAX_SCALE)
        assert torch.equal(got, expected)


@pytest.mark.parametrize(
    ("fp8", "rows"), [(True, 12), (True, 48), (True, 96), (True, 128), (False, 96), (False, 128)]
)
def test_builds_without_spills_or_serialised_wgmma(fp8, rows):
    """ptxas only mentions either in its log, and each would cost much of the speed."""
    pytest.importorskip("cuda.bindings")
    variant = choose_variant(fp8, rows, rows)
    attend, _ = kernels(variant, FOOTPRINT.choose(**variant._asdict()))
    _, log = compile_cubin(attend.source, attend.defines)
    assert log.count(" 0 bytes spill stores") == 2, log
    assert "Performance Loss" not in log, log
