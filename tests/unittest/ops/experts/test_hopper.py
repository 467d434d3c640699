"""The Hopper kernels' tiles, items and slabs, and what only a GPU can hold."""

import pytest
import torch

from tests.expert_cases import checkpoint, exact, routing
from tests.numerics import relative_error, same_bits
from trtllm_kimi.ops import Mxfp4Experts, routed_experts
from trtllm_kimi.ops.experts import tuning
from trtllm_kimi.ops.runtime import loaded_kernels
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

LIMIT = 0.005
GPU_TIERS = [
    pytest.param(Tier.HOPPER, marks=pytest.mark.hopper),
    pytest.param(Tier.TRITON, marks=pytest.mark.gpu),
]


def tokens_for(count, hidden, device):
    return (
        torch.randn(count, hidden, generator=torch.Generator().manual_seed(2)).to(device).bfloat16()
    )


def worst_row(got, expected):
    return ((got - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-300)).max()


@pytest.mark.parametrize("name", ["SLICED", "SMALL", "MEDIUM", "LARGE"])
def test_every_tile_size(hopper_device, name):
    """Five panels leave a warpgroup without one, and five chunks make uneven slices."""
    variant = getattr(tuning, name)
    sizes = [1, 0, variant.tile_rows + 1]
    if hopper_device.type == "cuda":
        sizes += [*range(variant.tile_rows + 1), 2 * variant.tile_rows + 1]
    ids = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    ids = ids[torch.randperm(len(ids)), None].to(hopper_device)
    tensors, x = (
        checkpoint(len(sizes), 288, 288, hopper_device),
        tokens_for(len(ids), 288, hopper_device),
    )
    weights = torch.ones_like(ids, dtype=torch.float32)
    with tuning.VARIANT.override(variant):
        got = routed_experts(x, Mxfp4Experts.pack(*tensors), ids, weights)
    assert worst_row(got, exact(tensors, x, ids, weights)) < 2 * LIMIT


def test_more_slices_than_chunks_are_refused(hopper_device):
    experts = Mxfp4Experts.pack(*checkpoint(2, 96, 288, hopper_device))
    with tuning.VARIANT.override(tuning.SLICED), pytest.raises(ValueError, match="4 chunks"):
        routed_experts(tokens_for(1, 288, hopper_device), experts, *routing(1, 2, 1, hopper_device))


def test_fp8_activations_round_only_the_tokens(hopper_device):
    tensors, x = checkpoint(2, 64, 96, hopper_device), tokens_for(190, 96, hopper_device)
    tensors[1][:, :, 0] -= 10
    x *= torch.logspace(-2, 0, len(x), device=hopper_device)[:, None]
    x[1], x[2, 5] = 0, torch.nan
    experts, (ids, weights) = Mxfp4Experts.pack(*tensors), routing(len(x), 2, 1, hopper_device)
    got = routed_experts(x, experts, ids, weights, fp8_activations=True)
    assert not got[1].any() and got[2].isnan().all()
    factors = torch.full((), 448.0) / x.float().abs().amax(1, keepdim=True)
    rounded = (x * factors).to(torch.float8_e4m3fn).float() / factors
    assert worst_row(got[3:], exact(tensors, rounded, ids, weights)[3:]) < 2 * LIMIT
    assert LIMIT < relative_error(got[3:], exact(tensors, x, ids, weights)[3:]) < 0.05


def test_the_cut_of_the_work_changes_no_bit(hopper_device):
    tensors, x = checkpoint(40, 32, 640, hopper_device), tokens_for(12, 640, hopper_device)
    experts, (ids, weights) = Mxfp4Experts.pack(*tensors), routing(12, 40, 9, hopper_device)
    expected = routed_experts(x, experts, ids, weights)
    assert relative_error(expected, exact(tensors, x, ids, weights)) < LIMIT
    with (
        tuning.VARIANT.override(tuning.LARGE),
        tuning.SLABS.override(2),
        tuning.SORT_BLOCKS.override(3),
    ):
        assert same_bits(routed_experts(x, experts, ids, weights), expected)
    assert same_bits(routed_experts(x[3:4], experts, ids[3:4], weights[3:4]), expected[3:4])


def test_more_experts_than_the_sort_has_threads(hopper_device):
    tensors, x = checkpoint(1100, 32, 32, hopper_device), tokens_for(3, 32, hopper_device)
    ids = torch.tensor([[1099, 0], [1024, 1023], [1099, 5]], device=hopper_device)
    weights = torch.ones_like(ids, dtype=torch.float32)
    got = routed_experts(x, Mxfp4Experts.pack(*tensors), ids, weights)
    assert relative_error(got, exact(tensors, x, ids, weights)) < LIMIT


@pytest.mark.parametrize("tier", GPU_TIERS)
@pytest.mark.parametrize(
    ("tokens", "count", "top_k", "inner"), [(1, 64, 16, 384), (700, 64, 16, 384), (900, 6, 2, 3072)]
)
def test_true_widths_give_the_same_bits_every_time(tier, tokens, count, top_k, inner):
    tensors, x = checkpoint(count, inner, 3584, "cuda"), tokens_for(tokens, 3584, "cuda")
    experts, (ids, weights) = Mxfp4Experts.pack(*tensors), routing(tokens, count, top_k, "cuda")
    with force_tier(tier):
        first = routed_experts(x, experts, ids, weights)
        for _ in range(20):
            routed_experts(-x, experts, ids.flip(0), weights)
            assert same_bits(routed_experts(x, experts, ids, weights), first)
    assert worst_row(first, exact(tensors, x, ids, weights)) < LIMIT


@pytest.mark.parametrize("tier", GPU_TIERS)
def test_a_graph_replays_with_new_routing(tier):
    tensors, x = checkpoint(16, 128, 256, "cuda"), tokens_for(300, 256, "cuda")
    experts, (ids, weights) = Mxfp4Experts.pack(*tensors), routing(300, 16, 4, "cuda")
    captured, graph = torch.full_like(ids, -1), torch.cuda.CUDAGraph()
    with force_tier(tier):
        routed_experts(x, experts, captured, weights)
        with torch.cuda.graph(graph):
            got = routed_experts(x, experts, captured, weights)
    for new in (ids, torch.full_like(ids, 3), ids * 3):
        captured.copy_(new)
        graph.replay()
        assert relative_error(got, exact(tensors, x, new, weights)) < LIMIT


@pytest.mark.parametrize("tier", GPU_TIERS)
def test_offsets_past_32_bits(tier):
    """The weights, the tokens and both kinds of scratch row each reach past 4 GiB."""
    count, inner, hidden, tokens, top_k = 760, 3072, 3584, 45000, 16
    tensors = checkpoint(1, inner, hidden, "cuda")
    one = Mxfp4Experts.pack(*tensors)
    fields = [field.new_zeros(count, *field.shape[1:]) for field in one[:4]]
    for field, values in zip(fields, one, strict=False):
        field[-1] = values[0]
    x = torch.zeros(tokens, 2**16, dtype=torch.bfloat16, device="cuda")[:, :hidden]
    x[-3:] = tokens_for(3, hidden, "cuda")
    ids = torch.zeros(tokens, top_k, dtype=torch.int32, device="cuda")
    ids[-3:, 5] = count - 1
    weights = torch.ones_like(ids, dtype=torch.float32)
    with force_tier(tier), tuning.SLABS.override(1):
        got = routed_experts(x, Mxfp4Experts(*fields, hidden, inner), ids, weights)
    assert not got[:-3].any()
    assert (
        relative_error(got[-3:], exact(tensors, x[-3:], ids[-3:] - (count - 1), weights[-3:]))
        < LIMIT
    )


@pytest.mark.hopper
def test_new_token_counts_compile_nothing():
    experts = Mxfp4Experts.pack(*checkpoint(16, 64, 128, "cuda"))

    def call(tokens):
        routed_experts(tokens_for(tokens, 128, "cuda"), experts, *routing(tokens, 16, 4, "cuda"))

    for power in range(12):
        call(2**power)
    built = len(loaded_kernels())
    for tokens in range(1, 2048, 37):
        call(tokens)
    assert len(loaded_kernels()) == built
