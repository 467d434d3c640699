import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.fp8_linear import quantize_rows
from trtllm_kimi.ops.runtime import OpKernel, Reference, Triton, call_counts, kernels
from trtllm_kimi.ops.runtime.cuda import SM90, compiler
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier, record_tiers
from trtllm_kimi.ops.runtime.tuning import Rule, Table

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)
TRITON = Triton("never:imported")
BOTH = [OpKernel("hopper", print, arch=SM90), TRITON]
REFUSING = [OpKernel("hopper", print, lambda call: "odd pitch", SM90), TRITON]


def select_tier(op, device, table):
    return Tier(kernels.choose_kernel(op, [*table, Reference(print)], None, device).name)


@pytest.fixture(autouse=True)
def hopper_machine(monkeypatch):
    """A Hopper GPU with both compilers and no interpreter, on which nothing is launched."""
    monkeypatch.setattr(compiler, "capability", lambda device: (9, 0) if device == GPU else (0, 0))
    monkeypatch.setattr(kernels, "_import_failure", lambda package: None)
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
    monkeypatch.setattr(compiler, "capability", lambda device: capability)
    assert select_tier("op", device, BOTH) is expected
    assert caplog.records == []


def test_refusal_falls_back_and_is_logged_once(caplog):
    assert [select_tier("op", GPU, REFUSING) for _ in range(2)] == [Tier.TRITON] * 2
    message = "op: falling back from the hopper kernel: odd pitch"
    assert caplog.record_tuples == [("trtllm_kimi", logging.WARNING, message)]


def test_tier_without_its_package_is_never_asked(monkeypatch, caplog):
    monkeypatch.setattr(kernels, "_import_failure", lambda package: "triton is not installed")
    table = [Triton("never:imported", lambda call: pytest.fail("a refusal may import it"))]
    assert select_tier("op", GPU, table) is Tier.REFERENCE
    assert "triton is not installed" in caplog.text


def test_forced_tier_raises_rather_than_fall_back():
    with force_tier(Tier.HOPPER), pytest.raises(ValueError, match=r"op: .*hopper.*odd pitch"):
        select_tier("op", GPU, REFUSING)


def test_forced_hopper_means_triton_for_an_op_without_a_tuned_kernel():
    with force_tier(Tier.HOPPER):
        assert select_tier("op", GPU, [TRITON]) is Tier.TRITON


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


def test_recorders_see_only_their_own_block_and_counts_see_all():
    x, before = torch.ones(1, 1, 4), call_counts()
    with record_tiers() as outer:
        quantize_rows(x[0])
        with record_tiers() as inner:
            gated_rms_norm(x, x, x[0, 0])
    gated_rms_norm(x, x, x[0, 0])
    assert inner == {"gated_rms_norm": {Tier.REFERENCE}}
    assert outer == inner | {"quantize_rows_into": {Tier.REFERENCE}}
    earlier = before.get("gated_rms_norm", {}).get("reference", 0)
    assert call_counts()["gated_rms_norm"]["reference"] == earlier + 2


def test_forcing_and_overriding_hold_for_one_thread():
    table = Table(Rule(1, "few", lambda f: f.rows < 8), Rule(lambda f: f.rows // 4, "many"))

    def choices():
        return select_tier("op", GPU, BOTH), table.choose(rows=7), table.choose(rows=8)

    with force_tier(Tier.TRITON), table.override(5), ThreadPoolExecutor(1) as pool:
        assert choices() == (Tier.TRITON, 5, 5)
        assert pool.submit(choices).result() == (Tier.HOPPER, 1, 2)
    assert choices() == (Tier.HOPPER, 1, 2)


def test_an_override_joins_those_that_hold_when_it_is_entered():
    tables = [Table(Rule(0, "the default")) for _ in range(2)]
    first, second = tables[0].override(1), tables[1].override(2)
    with first, second:
        assert [table.choose() for table in tables] == [1, 2]
        made_inside = tables[1].override(3)
    with made_inside:
        assert [table.choose() for table in tables] == [0, 3]
