import logging

import pytest
import torch

from trtllm_kimi.ops.runtime import tiers
from trtllm_kimi.ops.runtime.tiers import Tier, accepts, force_tier, record_tiers, select_tier

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
BOTH = {Tier.HOPPER: accepts, Tier.TRITON: accepts}


@pytest.fixture(autouse=True)
def hopper_machine(monkeypatch):
    """A Hopper GPU with both compilers and no interpreter, on which nothing is launched."""
    monkeypatch.setattr(tiers, "capability", lambda device: (9, 0) if device == GPU else (0, 0))
    monkeypatch.setattr(tiers, "_load_compiler", lambda tier: None)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.mark.parametrize(
    ("device", "capability", "expected"),
    [
        (GPU, (9, 0), Tier.HOPPER),
        (GPU, (8, 9), Tier.TRITON),
        (GPU, (10, 0), Tier.TRITON),
        (CPU, (0, 0), Tier.REFERENCE),
    ],
)
def test_each_device_takes_its_fastest_tier_quietly(
    monkeypatch, caplog, device, capability, expected
):
    monkeypatch.setattr(tiers, "capability", lambda device: capability)
    assert select_tier("op", device, BOTH) is expected
    assert caplog.records == []


def test_refusal_falls_back_and_is_logged_once(caplog):
    kernels = {Tier.HOPPER: lambda: "odd pitch", Tier.TRITON: accepts}
    assert [select_tier("op", GPU, kernels) for _ in range(2)] == [Tier.TRITON] * 2
    message = "op: falling back from the hopper kernel: odd pitch"
    assert caplog.record_tuples == [("trtllm_kimi", logging.WARNING, message)]


def test_tier_without_its_package_is_never_asked(monkeypatch, caplog):
    monkeypatch.setattr(tiers, "_load_compiler", lambda tier: "triton is not installed")
    kernels = {Tier.TRITON: lambda: pytest.fail("a refusal may import the package")}
    assert select_tier("op", GPU, kernels) is Tier.REFERENCE
    assert "triton is not installed" in caplog.text


def test_forced_tier_raises_rather_than_fall_back():
    with force_tier(Tier.HOPPER), pytest.raises(ValueError, match=r"op: .*hopper.*odd pitch"):
        select_tier("op", GPU, {Tier.HOPPER: lambda: "odd pitch", Tier.TRITON: accepts})


def test_forced_hopper_means_triton_for_an_op_without_a_tuned_kernel():
    with force_tier(Tier.HOPPER):
        assert select_tier("op", GPU, {Tier.TRITON: accepts}) is Tier.TRITON


def test_triton_runs_on_a_cpu_only_when_forced_and_interpreted(monkeypatch):
    with force_tier(Tier.TRITON), pytest.raises(ValueError, match="does not run on cpu"):
        select_tier("op", CPU, BOTH)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert select_tier("op", CPU, BOTH) is Tier.REFERENCE
    with force_tier(Tier.TRITON):
        assert select_tier("op", CPU, BOTH) is Tier.TRITON


def test_forcing_nests_and_ends_with_an_exception():
    with pytest.raises(KeyError), force_tier(Tier.REFERENCE):
        with force_tier(None):
            assert select_tier("op", GPU, BOTH) is Tier.HOPPER
        assert select_tier("op", GPU, BOTH) is Tier.REFERENCE
        raise KeyError
    assert select_tier("op", GPU, BOTH) is Tier.HOPPER


def test_recorders_see_only_their_own_block():
    with record_tiers() as outer:
        select_tier("op", GPU, BOTH)
        with record_tiers() as inner:
            select_tier("op", CPU, BOTH)
    select_tier("later", CPU, BOTH)
    assert outer == {"op": {Tier.HOPPER, Tier.REFERENCE}}
    assert inner == {"op": {Tier.REFERENCE}}
