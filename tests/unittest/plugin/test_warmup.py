"""What happens at an op's first call: compiling its variants, and the self-check."""

import dataclasses
import importlib
import os

import pytest
import torch

from tests.host_double.engine import PADDING, Config, Engine
from trtllm_kimi.bench.compilations import record_compilations
from trtllm_kimi.ops.runtime.scope import current_scope
from trtllm_kimi.ops.runtime.tiers import Tier, record_tiers

OPS = ("kda_prefill", "kda_decode", "mla_decode")
ON_GPU = Config(
    device="cuda", dtype=torch.bfloat16, kda_layers=2, kda_heads=12, mla_layers=2, mla_heads=12
)


@pytest.fixture
def small_cases(monkeypatch):
    importlib.import_module("trtllm_kimi_plugin")
    warmup = importlib.import_module("trtllm_kimi.hosts.warmup")
    monkeypatch.setattr(warmup, "_warmed", set())
    monkeypatch.setattr(warmup, "PREFILL_LENGTHS", ((3, 2),))
    monkeypatch.setattr(warmup, "DECODE_BATCHES", (2,))
    monkeypatch.setattr(warmup, "MLA_BATCHES_AND_TOKENS", ((2, 100),))
    os.environ["TRTLLM_KIMI_SELF_CHECK"] = "on"
    return warmup


def host_warm_up(engine):
    engine.step({0: 4})
    return engine.step({1: 1}, (0,))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_kernel_stops_the_warm_up(small_cases, monkeypatch, op, factor):
    right = getattr(small_cases, op)

    def wrong_unless_reference(*args, **kwargs):
        return right(*args, **kwargs) * (1 if current_scope().forced is Tier.REFERENCE else factor)

    monkeypatch.setattr(small_cases, op, wrong_unless_reference)
    with pytest.raises(RuntimeError, match=f"{op} failed .* TRTLLM_KIMI_{op.upper()}=off"):
        host_warm_up(Engine(Config(kda_layers=1, mla_layers=1)))


def test_the_check_runs_once_for_all_layers_and_leaves_no_trace(small_cases, monkeypatch):
    config, checked = Config(kda_layers=2, mla_layers=2), []
    compare = small_cases._compare
    monkeypatch.setattr(small_cases, "_compare", lambda *a: checked.append(a[0]) or compare(*a))
    random_state = torch.get_rng_state()
    with_check = host_warm_up(Engine(config))
    without = host_warm_up(Engine(config))
    assert checked == list(OPS)
    assert all(map(torch.equal, with_check, without))
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize(("capability", "checks"), [((9, 0), False), ((10, 0), True)])
def test_by_default_only_gpus_that_we_have_not_run_are_checked(monkeypatch, capability, checks):
    settings = importlib.import_module("trtllm_kimi.hosts.settings")
    monkeypatch.setattr(settings, "capability", lambda device: capability)
    host = importlib.import_module("trtllm_kimi_plugin.host").TENSORRT_LLM
    assert host.checks_kernels(torch.device("cuda")) == checks


@pytest.mark.gpu
def test_our_kernels_pass_the_check():
    os.environ["TRTLLM_KIMI_SELF_CHECK"] = "on"
    importlib.import_module("trtllm_kimi_plugin")
    with record_tiers() as taken:
        host_warm_up(Engine(ON_GPU))
    assert all(Tier.REFERENCE in taken[op] and len(taken[op]) > 1 for op in OPS)


@pytest.mark.gpu
def test_nothing_compiles_after_the_first_calls():
    importlib.import_module("trtllm_kimi_plugin")
    engine = Engine(dataclasses.replace(ON_GPU, kda_heads=6, mla_heads=6, max_blocks=300))
    host_warm_up(engine)
    with record_compilations() as compiled:
        engine.step({2: 4999}, (0, 1))
        engine.step({3: 16, 4: 64, 5: 1}, (0, 1, 2))
        engine.step({3: 777, 6: 300}, (2,))
        engine.step({0: 16384})
        engine.step({}, (0, 1, 2, 3, 4, 5, 6, PADDING))
    assert compiled == []
