"""The Hopper kernel's GDN variant: one gate a head, and heads that share q and k."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.conftest import Backend
from tests.numerics import same_bits
from tests.prefill_cases import (
    BFLOAT16_EPSILON,
    FLAGS,
    assert_matches,
    check_nan_stays_in_row_one,
    cut_every,
    exact,
    indices,
    make_case,
    make_probe,
    probe_trace,
    with_snapshots,
)
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, kda_prefill
from trtllm_kimi.ops.runtime.tiers import Tier, record_tiers


def gdn_case(backend, lengths, *, heads=2, key_heads=1, biases=(-5, -1), **options):
    """Return a call on raw random inputs, whose heads' `dt_bias` spans `biases`."""
    case = make_case(backend, lengths, heads=heads, **options)
    return case | {
        **{name: case[name][:, :key_heads].contiguous() for name in "qk"},
        "g": case["g"][..., 0].contiguous(),
        "dt_bias": torch.linspace(*biases, heads, device=backend.device),
        "lower_bound": None,
    }


def gdn_probe(backend, x, g, **options):
    """Return `make_probe`'s call with float32 log decays, one for each token."""
    case = make_probe(backend, x, **options)
    return case | {"g": torch.tensor(g, device=backend.device)[:, None], "lower_bound": None}


def run(case):
    """Return the output and the new pool. A refusal fails here, where the shared `run` skips."""
    pool, out = case["state_pool"].clone(), torch.full_like(case["v"], math.nan)
    return kda_prefill(**case | {"state_pool": pool, "out": out}), pool


def check(case, tolerance=None):
    """Hold each head to the float64 result, so that a slow one cannot hide a fast one."""
    got, expected = run(case), exact(case)
    for head in range(case["v"].shape[1]):
        one = case | {"state_pool": case["state_pool"][:, head]}
        assert_matches(one, [x[:, head] for x in got], [x[:, head] for x in expected], tolerance)


@pytest.mark.parametrize(("heads", "key_heads"), [(2, 2), (4, 2), (6, 2)])
def test_groups_of_heads_in_a_ragged_batch(hopper, heads, key_heads):
    check(gdn_case(hopper, [37, 0, 1], heads=heads, key_heads=key_heads, biases=(-10, 2)))


def test_whole_row_goes_round_the_ring_twice(hopper):
    with cut_every(200):
        check(with_snapshots(gdn_case(hopper, [405], heads=1), [[203]], [[1]]))


def test_cut_rows_with_snapshots_sources_and_padding(hopper):
    case = gdn_case(hopper, [5, 200, 9, 131], biases=(-7, -3), spare_slots=4)
    case["state_indices"][2] = -1
    case["has_initial_states"][0] = False
    case["initial_state_indices"] = indices([7, 7, 7, 0], hopper.device)
    with cut_every(32):
        check(with_snapshots(case, [[0], [150], [3], [64]], [[-1], [4], [5], [6]]))


@pytest.mark.parametrize("bound", [0.0, -5.0, -3000.0])
def test_bounded_gate(hopper, bound):
    check(gdn_case(hopper, [40], biases=(-10, 0)) | {"lower_bound": bound})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_preamble_done_by_the_caller(hopper, dtype):
    raw = gdn_case(hopper, [40])
    case = raw | dict.fromkeys(FLAGS, False)
    case |= {x: F.normalize(raw[x].float(), dim=-1).bfloat16() for x in "qk"}
    case["g"] = -F.softplus(raw["g"] + raw["dt_bias"]).to(dtype)
    check(case | {"beta": raw["beta"].sigmoid().to(dtype)})


def test_float32_raw_gate_without_a_bias_on_a_bfloat16_pool(hopper):
    case = gdn_case(hopper, [40]) | {"dt_bias": None}
    check(case | {"g": case["g"].float() - 3, "state_pool": case["state_pool"].bfloat16()})


def test_huge_and_slow_decays_within_one_chunk(hopper):
    case = gdn_case(hopper, [170], biases=(0, 0))
    case["A_log"].fill_(math.log(2661 / 8))
    case["g"].fill_(-12)
    case["g"][3::7, 0] = case["g"][:150, 1] = 8
    with cut_every(32):
        check(case)


@pytest.mark.parametrize("huge", [-2661.0, -math.inf])
def test_slow_decay_survives_huge_ones_in_its_chunk(hopper, huge):
    g, beta = [huge] * 25 + [-(2**-9)] * 32, [0.5] * 25 + [0.0] * 32
    out, pool = run(gdn_probe(hopper, [2] * 57, g, beta=beta))
    expected = [1] * 25 + [math.exp(-t / 512) for t in range(1, 33)]
    assert probe_trace(out) == pytest.approx(expected, rel=BFLOAT16_EPSILON)
    assert pool[0, 0, 0, 0].item() == pytest.approx(expected[-1], rel=BFLOAT16_EPSILON)


def test_maps_keep_a_decay_that_bfloat16_would_round_away(hopper):
    start = 1 + 2**-12
    with cut_every(32):
        _, pool = run(gdn_probe(hopper, [0] * 256, [-(2**-16)] * 256, beta=0.0, start=start))
    assert pool[0, 0, 0, 0].item() == pytest.approx(start * math.exp(-(2**-8)), rel=1e-5)


def test_parallel_keys(hopper):
    # The error varies with the one key, so it is drawn on the CPU, alike for every device.
    case = gdn_case(Backend(hopper.tier, torch.device("cpu"), hopper.dtype), [80], biases=(-12, -3))
    case |= {name: x.to(hopper.device) for name, x in case.items() if torch.is_tensor(x)}
    case["k"] = case["k"][:1] + 0.05 * case["k"]
    check(case | {"beta": case["beta"] + 3})


def test_nan_stays_in_its_own_sequence(hopper):
    check_nan_stays_in_row_one(gdn_case(hopper, [5, 7, 6]), run)


def test_layers_share_a_plan_with_unaligned_gates(hopper):
    case = gdn_case(hopper, [20, 3])
    expected, plan = run(case), KdaPrefillPlan.build([20, 3], hopper.device)
    for offset in (1, 3):
        merged = case["g"].new_full((23, 7), math.nan)
        g = merged[:, offset : offset + 2].copy_(case["g"])
        assert all(map(same_bits, run(case | {"g": g, "plan": plan}), expected))


def test_shared_keys_with_a_gate_for_each_channel_are_refused(hopper):
    case = make_case(hopper, [3], heads=2)
    with pytest.raises(ValueError, match="one gate a head"):
        run(case | {name: case[name][:, :1] for name in "qk"})


@pytest.mark.hopper
@pytest.mark.parametrize("lengths", [[4099], [700, 1, 1024, 333]], ids=["cut", "whole"])
def test_qwen3_next_takes_the_kernel_by_default_and_repeats_bit_for_bit(lengths):
    gpu = Backend(Tier.HOPPER, torch.device("cuda", 0), torch.bfloat16)
    case = gdn_case(gpu, lengths, heads=32, key_heads=16, biases=(-10, 2))
    with record_tiers() as taken:
        first = run(case)
    assert taken == {"kda_prefill": {Tier.HOPPER}}
    check(case)
    for _ in range(50):
        assert all(map(same_bits, run(case), first))
