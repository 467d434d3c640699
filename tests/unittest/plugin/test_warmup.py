"""What happens in the host's warm-up: compiling, the self-check, and the report of kernels."""

import importlib
import os
import pkgutil

import pytest
import torch

from tests.host_double import CONV_HOOK, NEWER, OLDER, SNAPSHOTS
from tests.host_double.decoder import Decoder
from tests.host_double.engine import PADDING, Config, Engine
from tests.host_double.worker import STAGE_OPS, host_warm_up, reported_kernels
from trtllm_kimi.hosts import usage, warmup
from trtllm_kimi.model.random_checkpoint import SMALL, write_random_checkpoint
from trtllm_kimi.ops.runtime import loaded_kernels
from trtllm_kimi.ops.runtime.tiers import Tier, capability, record_tiers

# Each setting's op, and the module that runs its cases.
OPS = {
    "kda_prefill": "trtllm_kimi.hosts.warmup.kda_prefill",
    "kda_decode": "trtllm_kimi.hosts.warmup.kda_decode",
    "mla_decode": "trtllm_kimi.hosts.warmup.mla_decode",
    "experts": "trtllm_kimi.hosts.warmup.routed_experts",
    "attention_residual": "trtllm_kimi_plugin.residuals.attention_residual",
}
ON_GPU = {"device": "cuda", "dtype": torch.bfloat16}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Three KDA layers, one MLA layer and three layers of experts."""
    folder = tmp_path_factory.mktemp("k3")
    write_random_checkpoint(folder, **SMALL, routed_expert_hidden_size=128)
    return folder


@pytest.fixture(autouse=True)
def new_worker(host, monkeypatch):
    monkeypatch.setattr(warmup, "_warmed", set())
    monkeypatch.setattr(usage, "_scratch_calls", usage._all_calls())
    os.environ["TRTLLM_KIMI_SELF_CHECK"] = "on"
    importlib.import_module("trtllm_kimi_plugin")


@pytest.fixture
def small_cases(monkeypatch):
    monkeypatch.setattr(warmup, "PREFILL_LENGTHS", ((3, 2),))
    monkeypatch.setattr(warmup, "DECODE_BATCHES", (2,))
    monkeypatch.setattr(warmup, "MLA_BATCHES_AND_TOKENS", ((2, 100),))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_kernel_stops_the_warm_up(small_cases, checkpoint, monkeypatch, op, factor):
    right, factors = pkgutil.resolve_name(OPS[op]), iter([factor])  # The reference runs second.
    monkeypatch.setattr(OPS[op], lambda *args, **kwargs: right(*args, **kwargs) * next(factors, 1))
    with pytest.raises(RuntimeError, match=f"{op} failed .* TRTLLM_KIMI_{op.upper()}=off"):
        host_warm_up(Decoder(checkpoint, max_tokens=4))


def test_the_check_runs_once_for_all_layers_and_leaves_no_trace(small_cases, monkeypatch):
    config, checked = Config(kda_layers=2, mla_layers=2), []
    compare = warmup._compare
    monkeypatch.setattr(warmup, "_compare", lambda *a: checked.append(a[0]) or compare(*a))
    random_state = torch.get_rng_state()
    with_check = host_warm_up(Engine(config))
    without = host_warm_up(Engine(config))
    assert checked == ["kda_prefill", "kda_decode", "mla_decode"]
    assert all(map(torch.equal, with_check, without))
    assert torch.equal(torch.get_rng_state(), random_state)


def test_the_report_counts_the_hosts_calls_and_not_the_self_checks(small_cases, checkpoint, caplog):
    os.environ["TRTLLM_KIMI_KDA_DECODE"] = "off"
    Decoder(checkpoint)  # An earlier model must not make the line come twice.
    host_warm_up(Decoder(checkpoint, max_tokens=4))
    assert [message for message in caplog.messages if "kernel calls" in message] == [
        "trtllm_kimi kernel calls, rank 0: attention_residual (reference 16), "
        "kda_prefill (reference 6), mla_decode (reference 1), routed_experts (reference 6)"
    ]


@pytest.mark.parametrize(
    ("host", "revision"),
    [(NEWER, NEWER), (OLDER, OLDER)],
    ids=["newer", "older"],
    indirect=["host"],
)
def test_the_report_follows_the_engine_under_either_name(small_cases, caplog, revision):
    os.environ["TRTLLM_KIMI_STRICT"] = "1"
    host_warm_up(Engine(Config("DeepseekV3ForCausalLM", mla_layers=1)), revision)
    assert reported_kernels(caplog.text) == {"mla_decode": {"reference"}}


def test_the_report_shows_a_part_that_is_installed_but_never_runs(caplog):
    engine = Engine(Config("DeepseekV3ForCausalLM", mla_layers=1))
    engine.metadata.beam_width = 2
    host_warm_up(engine)
    assert "mla_decode: trtllm_kimi" in caplog.text and reported_kernels(caplog.text) == {}


@pytest.mark.parametrize(("capability", "checks"), [((9, 0), False), ((10, 0), True)])
def test_by_default_only_gpus_that_we_have_not_run_are_checked(monkeypatch, capability, checks):
    del os.environ["TRTLLM_KIMI_SELF_CHECK"]
    settings = importlib.import_module("trtllm_kimi.hosts.settings")
    monkeypatch.setattr(settings, "capability", lambda device: capability)
    host = importlib.import_module("trtllm_kimi_plugin.host").TENSORRT_LLM
    assert host.checks_kernels(torch.device("cuda")) == checks


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("host", "fp8"),
    [(NEWER, "1"), (SNAPSHOTS, "0"), (CONV_HOOK, "0")],
    ids=["FP8 experts", "snapshots", "conv hook"],
    indirect=["host"],
)
def test_our_kernels_pass_the_check_and_nothing_compiles_afterwards(checkpoint, caplog, fp8):
    os.environ["TRTLLM_KIMI_EXPERTS_FP8"] = fp8
    decoder = Decoder(checkpoint, **ON_GPU, max_blocks=100, max_tokens=5120)
    with record_tiers() as taken:
        host_warm_up(decoder)
    kernels = {op: k for op, k in reported_kernels(caplog.text).items() if op not in STAGE_OPS}
    assert len(kernels) == len(OPS) and all(Tier.REFERENCE in taken[op] for op in kernels)
    fastest = "hopper" if capability(torch.device("cuda")) == (9, 0) else "triton"
    assert kernels == {op: {fastest} for op in kernels} | {"attention_residual": {"triton"}}

    loaded = loaded_kernels()
    decoder.tokens = dict.fromkeys(range(7), list(range(256)) * 25)
    decoder.step({2: 4999}, (0, 1))
    decoder.step({3: 16, 4: 64, 5: 1}, (0, 1, 2))
    decoder.step({}, (0, 1, 2, 3, 4, 5, PADDING))
    for mixer in decoder.text_model.mixers:
        mixer.snapshots = torch.tensor([[-1, 6], [-1, 2]], dtype=torch.int32, device="cuda")
    decoder.step({3: 777, 4: 300}, (2,))
    assert loaded_kernels() == loaded
