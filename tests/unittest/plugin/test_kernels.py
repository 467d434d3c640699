"""Our kernels on the host's layouts, against the double's own PyTorch paths."""

import importlib
import os
from unittest import mock

import pytest
import torch

from tests.host_double import CONV_HOOK, NEWER, OLDER, SNAPSHOTS
from tests.host_double.cache import KVCacheManager, KVCacheManagerV2
from tests.host_double.engine import PADDING, Config, Engine
from tests.host_double.worker import STAGE_OPS
from tests.numerics import relative_error
from trtllm_kimi.ops.runtime.tiers import Tier, capability, force_tier, record_tiers

# Request 0's prompt is cut across steps; one context ahead of the generations leaves their slots
# and lengths off 16-byte alignment; two padding rows share the dummy slot.
STEPS = (
    ({0: 66, 3: 1}, ()),
    ({0: 5}, (3,)),
    ({}, (3, 0, PADDING, PADDING)),
)
ON_EACH_DEVICE = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


def engines(device, **options):
    """Return the double as it comes, and the double with the plugin."""
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    config = Config(device=device, dtype=dtype, **options)
    plain = Engine(config)
    importlib.import_module("trtllm_kimi_plugin")
    return plain, Engine(config)


def assert_same_step(plain, ours, got, expected, padding=0):
    """Compare outputs, and every request's conv window and state; unowned slots stay NaN."""
    config = ours.config
    exact = config.dtype == config.state_dtype == torch.float32
    kda_limit, mla_limit = 1e-4 if exact else 0.02, 0.03 if config.fp8 else 0.01
    for layer, pair in enumerate(zip(got, expected, strict=True)):
        limit = kda_limit if layer < config.kda_layers else mla_limit
        assert relative_error(*(out[: len(out) - padding] for out in pair)) < limit
    used = torch.tensor(ours.cached[:-1]) > 0
    for layer in range(config.kda_layers):
        cache, plain_cache = (engine.manager.mamba_layer_cache(layer) for engine in (ours, plain))
        assert torch.equal(cache.conv[:-1][used], plain_cache.conv[:-1][used])
        states, plain_states = cache.temporal[:-1], plain_cache.temporal[:-1]
        assert relative_error(states[used], plain_states[used]) < kda_limit
        assert states[~used].isnan().all() and cache.conv[:-1][~used].isnan().all()


def run_steps(plain, ours, steps=STEPS):
    """Return the names of the ops that ran."""
    with record_tiers() as taken:
        for contexts, generations in steps:
            got, expected = ours.step(contexts, generations), plain.step(contexts, generations)
            assert_same_step(plain, ours, got, expected, generations.count(PADDING))
    if ours.config.device == "cuda":
        assert all(Tier.REFERENCE not in tiers for tiers in taken.values())
        # The host's usual layouts must not cost us the tuned kernels.
        if capability(torch.device("cuda")) == (9, 0) and ours.config.indexed_decode:
            assert all(tiers == {Tier.HOPPER} for tiers in taken.values()), taken
    return set(taken) - STAGE_OPS


@pytest.fixture(autouse=True)
def no_self_check():
    os.environ["TRTLLM_KIMI_SELF_CHECK"] = "off"


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    "host",
    [NEWER, OLDER, SNAPSHOTS, CONV_HOOK],
    ids=["normalised", "raw", "padded", "conv hook"],
    indirect=True,
)
@pytest.mark.parametrize("bound", [-5.0, None])
def test_kda_on_interleaved_pools(device, bound):
    heads = 12 if device == "cuda" else 2
    pair = engines(device, kda_layers=2, kda_heads=heads, gate_lower_bound=bound)
    assert run_steps(*pair) == {"kda_prefill", "kda_decode"}


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    "options", [{"state_dtype": torch.bfloat16}, {"indexed_decode": False}], ids=str
)
def test_kda_on_staged_states_and_read_only_windows(device, options):
    heads = 12 if device == "cuda" else 1
    pair = engines(device, kda_layers=1, kda_heads=heads, **options)
    assert run_steps(*pair) >= {"kda_prefill", "kda_decode"}


@ON_EACH_DEVICE
@pytest.mark.parametrize("host", [SNAPSHOTS], indirect=True, ids=[""])
def test_prefill_takes_the_hosts_snapshots(device):
    plain, ours = engines(device, kda_layers=1, kda_heads=12 if device == "cuda" else 1)
    states = []
    for engine in (plain, ours):
        rows_and_chunks = torch.tensor([[5, -1, 4], [1, -1, 2]], dtype=torch.int32, device=device)
        engine.text_model.mixers[0].snapshots = rows_and_chunks
        with record_tiers() as taken:
            engine.step({0: 70, 1: 65, 2: 129})
        states.append(engine.manager.mamba_layer_cache(0).temporal)
    assert set(taken) == {"kda_prefill"} and states[1][[3, 6]].isnan().all()
    for slot in (0, 1, 2, 4, 5):
        assert relative_error(states[1][slot], states[0][slot]) < (1e-4, 0.02)[device == "cuda"]


@ON_EACH_DEVICE
@pytest.mark.parametrize("host", [CONV_HOOK], indirect=True, ids=[""])
@pytest.mark.parametrize("full_rank_gate", [True, False])
def test_prefill_is_one_call_where_the_mixer_has_the_hooks(device, full_rank_gate):
    heads = 12 if device == "cuda" else 1
    plain, ours = engines(device, kda_layers=1, kda_heads=heads, full_rank_gate=full_rank_gate)
    [mixer] = ours.text_model.mixers
    mixer._convolve, mixer._gated_norm = None, mock.Mock(wraps=mixer._gated_norm)
    assert run_steps(plain, ours, STEPS[:2]) == {"kda_prefill", "kda_decode"}
    assert mixer._gated_norm.called != full_rank_gate  # Only a full-rank gate reaches the hook.
    assert torch.equal(mixer.windows_for_verify, plain.manager.mamba_layer_cache(0).conv[:1])


@pytest.mark.parametrize("host", [CONV_HOOK], indirect=True, ids=[""])
@pytest.mark.parametrize("hook", ["_convolve_prefill", "_output_gate"])
def test_a_mixer_that_works_between_the_stages_is_stopped(hook):
    _, ours = engines("cpu", kda_layers=1)
    [mixer] = ours.text_model.mixers
    convolve, gate = mixer._convolve_prefill, mixer._output_gate
    meddlers = {
        "_convolve_prefill": lambda *call: [2 * each for each in convolve(*call)],
        "_output_gate": lambda x, o, onorm_g: gate(x, 2 * o, onorm_g),
    }
    setattr(mixer, hook, meddlers[hook])
    with pytest.raises(RuntimeError, match=r"mixer changes .*TRTLLM_KIMI_KDA_PREFILL=off"):
        ours.step({0: 2})


@pytest.mark.parametrize("op", ["kda_prefill", "kda_decode"])
def test_either_kda_op_works_beside_the_hosts_other(op):
    os.environ[f"TRTLLM_KIMI_{op.upper()}"] = "off"
    assert run_steps(*engines("cpu", kda_layers=1)) == {"kda_prefill", "kda_decode"} - {op}


def test_prefill_exchanges_dense_states_when_the_host_keeps_its_pool():
    plain, ours = engines("cpu", kda_layers=1)
    ours.text_model.mixers[0]._dispatch.can_use_indexed_prefill = lambda **arguments: False
    assert "kda_prefill" in run_steps(plain, ours)


def test_decode_shifts_windows_stored_tap_first():
    plain, ours = engines("cpu", kda_layers=1)
    ours.manager._conv = ours.manager._conv.mT.contiguous().mT
    assert "kda_decode" in run_steps(plain, ours)


def test_decode_follows_reloaded_weights():
    pair = engines("cpu", kda_layers=1)
    run_steps(*pair, [({0: 2}, ()), ({}, (0,))])
    for engine in pair:
        engine.text_model.load_weights(engine.random)
    assert run_steps(*pair, [({}, (0,))]) == {"kda_decode"}


@ON_EACH_DEVICE
@pytest.mark.parametrize("manager", [KVCacheManager, KVCacheManagerV2])
@pytest.mark.parametrize(("fp8", "heads"), [(True, 12), (True, 96), (False, 12)])
def test_mla_on_the_hosts_page_ids_query_and_scales(device, manager, fp8, heads):
    pair = engines(device, mla_layers=2, mla_heads=heads, fp8=fp8, manager=manager)
    assert run_steps(*pair) == {"mla_decode"}


@ON_EACH_DEVICE
@pytest.mark.parametrize(
    "architecture", ["DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration"]
)
@pytest.mark.parametrize(("fp8", "heads", "drafts"), [(True, 16, 3), (False, 128, 1), (True, 8, 0)])
def test_dense_mla_models_with_chains_of_drafts(device, architecture, fp8, heads, drafts):
    sizes = {"mla_layers": 1, "mla_heads": heads, "fp8": fp8, "drafts": drafts}
    pair = engines(device, architecture=architecture, **sizes)
    assert run_steps(*pair, [({0: 62, 3: 1}, ()), ({1: 5}, (3, 0))]) == {"mla_decode"}


@pytest.mark.parametrize(
    ("heads", "fp8", "max_blocks", "is_ours"),
    [(64, True, 1, False), (64, True, 2, True), (96, True, 1, True), (64, False, 1, True)],
)
def test_page_capacity_rule(heads, fp8, max_blocks, is_ours):
    pair = engines("cpu", mla_layers=1, mla_heads=heads, fp8=fp8, max_blocks=max_blocks)
    assert bool(run_steps(*pair, [({0: 9}, ()), ({}, (0,))])) == is_ours


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU cases run the compiled kernels")
def test_the_interpreted_kernels_take_the_hosts_layouts():
    pytest.importorskip("triton")
    config = Config(dtype=torch.float16, kda_layers=2, mla_layers=1, manager=KVCacheManagerV2)
    plain = Engine(config)
    importlib.import_module("trtllm_kimi_plugin")
    steps = [({0: 3}, ()), ({1: 1}, (0,))]
    with force_tier(Tier.TRITON):
        assert len(run_steps(plain, Engine(config), steps)) == 3


@pytest.mark.gpu
def test_a_captured_decode_replays_with_other_slots_pages_and_lengths():
    plain, ours = engines("cuda", kda_layers=2, kda_heads=12, mla_layers=2, mla_heads=12)
    run_steps(plain, ours, [({0: 63, 1: 5, 2: 130}, ()), ({}, (0, 1, PADDING))])
    inputs = ours.prepare(generations=(PADDING,) * 3)
    plain.prepare(generations=(PADDING,) * 3)  # Keeps the two random streams in step.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs = ours.run(inputs)
    for generations in ((2, 0, 1), (0, 2, PADDING)):
        for static, new in zip(inputs, ours.prepare(generations=generations), strict=True):
            static.copy_(new)
        graph.replay()
        expected = plain.step(generations=generations)
        assert_same_step(plain, ours, outputs, expected, generations.count(PADDING))


def test_every_layer_gets_the_steps_one_plan(monkeypatch):
    _, ours = engines("cpu", kda_layers=2)
    from trtllm_kimi_plugin import kda_prefill as kda
    from trtllm_kimi_plugin import metadata

    plans, prefill = [], kda.kda_prefill

    def spy(*args, plan, **kwargs):
        plans.append(plan)
        return prefill(*args, plan=plan, **kwargs)

    monkeypatch.setattr(kda, "kda_prefill", spy)
    ours.step({0: 65, 1: 2})
    step = ours.metadata.mamba_metadata
    assert plans[0] is plans[1] and plans[0].lengths == (65, 2)
    assert plans[0].chunk_indices.tolist() == step.kda_chunk_indices.tolist()
    # Offsets of the same count and total from anywhere else must not get this plan.
    assert metadata.plan_for(torch.tensor([0, 2, 67]), 67) is None
    ours.step({}, (0,))
    assert step.trtllm_kimi_plan is None
