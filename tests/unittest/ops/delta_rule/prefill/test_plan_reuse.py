"""A step's layers repeat the first one's remembered launch. Each still gets its result."""

import pytest
import torch

from tests.conftest import Backend
from tests.numerics import same_bits
from tests.prefill_cases import make_case, run, with_snapshots
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, kda_prefill, op
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier, record_tiers

LENGTHS = [20, 3]


@pytest.fixture
def layer(hopper_device):
    """The second layer's call, on its own tensors, with a plan that the first layer has used."""
    backend = Backend(Tier.HOPPER, hopper_device, torch.bfloat16)
    plan = KdaPrefillPlan.build(LENGTHS, hopper_device)
    first, second = (
        with_snapshots(make_case(backend, LENGTHS, seed=seed), [[7 + seed], [0]], [[2], [-1]])
        for seed in (0, 1)
    )
    run(first | {"plan": plan})
    return second | {"plan": plan}


def agrees_without_the_plan(case):
    return all(map(same_bits, run(case), run(case | {"plan": None})))


def test_same_layout_skips_the_checks_and_reads_the_new_tensors(layer, monkeypatch):
    expected = run(layer | {"plan": None})
    monkeypatch.setattr(op, "check_inputs", lambda *_: pytest.fail("checked again"))
    assert all(map(same_bits, run(layer), expected))


def test_each_call_allocates_its_own_output(layer):
    expected, _ = run(layer | {"plan": None})
    outputs = [kda_prefill(**layer | {"state_pool": layer["state_pool"].clone()}) for _ in range(3)]
    assert len({out.data_ptr() for out in outputs}) == 3
    assert all(same_bits(out, expected) for out in outputs)


CHANGES = {
    "q": lambda x: x.repeat(1, 2, 1)[:, 1:],
    "beta": lambda x: x.float(),
    "state_pool": lambda x: x[:2],
    "has_initial_states": lambda x: None,
    "dt_bias": lambda x: None,
    "lower_bound": lambda x: -1.0,
    "scale": lambda x: 1.0,
    "use_beta_sigmoid_in_kernel": lambda x: False,
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_layout_or_option_takes_effect(layer, name):
    layer["beta"] = layer["beta"].sigmoid()
    assert agrees_without_the_plan(layer | {name: CHANGES[name](layer.get(name))})
    assert agrees_without_the_plan(layer)


def test_misaligned_address_gives_the_same_bits(layer):
    expected, k = run(layer), layer["k"]
    layer["k"] = torch.cat([k.new_zeros(1), k.flatten()])[1:].view(k.shape)
    assert all(map(same_bits, run(layer), expected))


@pytest.mark.parametrize("spoil", [lambda x: x[:-1], lambda x: x.tolist()], ids=["short", "list"])
def test_bad_input_is_still_refused(layer, spoil):
    with pytest.raises((ValueError, TypeError), match="beta must"):
        run(layer | {"beta": spoil(layer["beta"])})


def test_forcing_another_tier_is_obeyed(layer):
    with force_tier(Tier.REFERENCE), record_tiers() as taken:
        assert agrees_without_the_plan(layer)
    assert taken == {"kda_prefill": {Tier.REFERENCE}}
