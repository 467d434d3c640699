"""Serving-sized calls, where a kernel may cut a sequence into pieces or run many waves."""

import pytest
import torch

from tests.conftest import Backend
from tests.prefill_cases import (
    PARALLEL_KEYS_TOLERANCE,
    assert_matches,
    exact,
    indices,
    make_case,
    run,
    with_snapshots,
)
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan
from trtllm_kimi.ops.runtime.tiers import Tier, capability, force_tier

pytestmark = pytest.mark.gpu
GPU = Backend(Tier.TRITON, torch.device("cuda", 0), torch.bfloat16)


def check_kernels(case, tolerance=None):
    """Hold every kernel of this GPU, with and without a plan, to one run of the token loop."""
    expected = exact(case)
    plan = KdaPrefillPlan.build(case["cu_seqlens"].diff().tolist(), GPU.device)
    for tier in [Tier.TRITON, Tier.HOPPER][: 2 if capability(GPU.device) == (9, 0) else 1]:
        with force_tier(tier):
            assert_matches(case, run(case), expected, tolerance)
            assert_matches(case, run(case | {"plan": plan}), expected, tolerance)


@pytest.mark.parametrize("gates", ["fast", "slow", "very slow"])
def test_one_long_prompt(gates):
    check_kernels(make_case(GPU, [8192], heads=12, gates=gates))


def test_one_longer_fresh_prompt_on_six_heads():
    case = make_case(GPU, [20011], heads=6)
    case["state_pool"].fill_(torch.nan)
    check_kernels(case | {"has_initial_states": None})


def test_early_history_reaches_the_end():
    case = make_case(GPU, [8200], heads=6, gates="very slow")
    case["beta"][100:] = -30
    check_kernels(case)


def test_nearly_parallel_keys():
    case = make_case(GPU, [4096], heads=4, gates="slow")
    case["k"] = 0.9**0.5 * case["k"][:1] + 0.1**0.5 * case["k"]
    case["beta"].fill_(2.2)
    check_kernels(case, PARALLEL_KEYS_TOLERANCE)


@pytest.mark.parametrize("heads", [6, 12])
@pytest.mark.parametrize("pool_dtype", [torch.float32, torch.bfloat16], ids=str)
def test_long_beside_short_with_snapshots_and_a_shared_source(heads, pool_dtype):
    case = make_case(GPU, [3, 8269, 0, 700, 64, 1], heads=heads, gates="slow", spare_slots=9)
    case["state_pool"] = case["state_pool"].to(pool_dtype)
    case["state_indices"][4] = -1
    case["has_initial_states"][0] = False
    case["initial_state_indices"] = indices([5, 4, 6, 6, 1, 6], GPU.device)
    unused = [-1] * 5
    positions = [[2, *unused], [4096, 1, 8268, 2731, 2735, 6000], *[[333, *unused]] * 4]
    slots = [[7, *unused], [8, 9, 10, 11, 12, 13], *[[14, *unused]] * 4]
    check_kernels(with_snapshots(case, positions, slots))


def test_a_snapshot_at_every_page():
    case = make_case(GPU, [8500], heads=6, gates="slow", spare_slots=132)
    pages = range(1, 133)
    check_kernels(with_snapshots(case, [[64 * page for page in pages]], [list(pages)]))


def test_long_padding_row_and_long_unowned_tail():
    case = make_case(GPU, [5000, 2000, 3000], heads=6)
    case["state_indices"][0] = -1
    case["cu_seqlens"][3] = 7001
    check_kernels(case)


@pytest.mark.parametrize(
    ("heads", "lengths"), [(96, [1300, 547, 271]), (24, [40] * 70), (48, [2048]), (32, [999, 1025])]
)
def test_many_heads_or_rows(heads, lengths):
    check_kernels(make_case(GPU, lengths, heads=heads))
