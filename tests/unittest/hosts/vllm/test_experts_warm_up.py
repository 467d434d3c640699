"""The experts' warm-up at K3's counts, in the default dtype with which vLLM loads a model."""

import pytest
import torch

from trtllm_kimi.hosts import warmup
from trtllm_kimi.hosts.vllm.support import VLLM
from trtllm_kimi.ops import Mxfp4Experts, routed_experts
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier


@pytest.fixture
def bf16_by_default():
    torch.set_default_dtype(torch.bfloat16)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("held", [range(896), range(840, 896), range(7, 14)], ids=str)
def test_it_reaches_a_ranks_first_and_last_expert(held, bf16_by_default, monkeypatch):
    chosen = set()

    def watch(x, experts, ids, weights, **options):
        chosen.update(ids.flatten().tolist())
        return routed_experts(x, experts, ids, weights, **options)

    monkeypatch.setenv("TRTLLM_KIMI_SELF_CHECK", "on")
    monkeypatch.setattr(warmup, "_warmed", set())
    monkeypatch.setattr(warmup, "routed_experts", watch)
    matrix = [torch.full((len(held), 32, size), 120, dtype=torch.uint8) for size in (16, 1)]
    expert_map = torch.full((896,), -1, dtype=torch.int32)
    expert_map[held.start : held.stop] = torch.arange(len(held))
    x, ids, weights = torch.empty(1, 32), torch.empty(1, 16).int(), torch.empty(1, 16).float()
    with force_tier(Tier.REFERENCE):
        experts = Mxfp4Experts.pack(*matrix * 3)
        assert warmup.warm_experts(VLLM, x, experts, ids, weights, 8, expert_map=expert_map)
    assert {held[0], held[-1]} <= chosen <= {-1, *held}
