"""K3 on Hopper: what the host is given, what is refused, and the experts under each split."""

import importlib
import itertools
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.host_double import BLACKWELL
from tests.host_double.cache import MambaHybridCacheManagerV2
from tests.host_double.engine import Config, Engine, Mapping, QuantConfig, construct
from tests.host_double.modeling import modeling
from tests.host_double.moe import QuantAlgo, dequantize, situ
from tests.host_double.worker import host_warm_up
from tests.numerics import relative_error
from trtllm_kimi.ops.runtime.tiers import Tier, record_tiers

# Neither size is a multiple of the host's 128, whole or in shards.
CONFIG = Config(
    kda_layers=1, moe_layers=1, experts=4, latent_size=160, expert_size=192, situ_betas=(3.0, 2.0),
    max_tokens=16,
)  # fmt: skip
HYBRID = Config(kda_layers=1, mla_layers=1, manager=MambaHybridCacheManagerV2)
MATRICES = ("w1", "w3", "w2")


@pytest.fixture
def plugin():
    importlib.import_module("trtllm_kimi_plugin")


def expert_tensors():
    random, tensors = torch.Generator().manual_seed(0), {}
    for expert, matrix in itertools.product(range(CONFIG.experts), MATRICES):
        rows, inputs = (160, 192) if matrix == "w2" else (192, 160)
        for kind, values, columns in (("packed", (0, 256), 2), ("scale", (121, 125), 32)):
            drawn = torch.randint(*values, (rows, inputs // columns), generator=random)
            tensors[f"experts.{expert}.{matrix}.weight_{kind}"] = drawn.byte()
    return tensors


def loaded_layer(tensors, device="cpu", **split):
    [layer] = construct(CONFIG, mapping=Mapping(**split)).to_empty(device=device).llm.moes
    layer.load(tensors, "experts")
    return layer


def test_the_host_alone_cannot_build_k3_on_hopper():
    with pytest.raises(ValueError, match="TRTLLM cannot serve W4A8_MXFP4_MXFP8 on SM90"):
        construct(CONFIG)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("switch", ["on", "off"])
@pytest.mark.parametrize(("tp", "ep"), [(1, 1), (1, 4), (6, 1), (2, 2)])
def test_the_ranks_sums_add_up_to_the_checkpoints_experts(plugin, device, switch, tp, ep):
    os.environ["TRTLLM_KIMI_EXPERTS"] = switch
    tensors, random = expert_tensors(), torch.Generator().manual_seed(1)
    x, weights = (
        torch.randn(5, 160, generator=random).bfloat16(),
        torch.rand(5, 2, generator=random),
    )
    ids = torch.tensor([[0, 3], [2, 1], [3, -1], [4, 4], [1, 0]])  # -1 and 4 are padding.
    expected = torch.zeros(5, 160)
    for expert in range(CONFIG.experts):
        names = [f"experts.{expert}.{matrix}.weight" for matrix in MATRICES]
        w1, w3, w2 = (dequantize(tensors[f"{n}_packed"], tensors[f"{n}_scale"]) for n in names)
        y = situ(x.float() @ w1.t(), x.float() @ w3.t(), *CONFIG.situ_betas) @ w2.t()
        expected += (weights * (ids == expert)).sum(1, keepdim=True) * y

    call, total = [each.to(device) for each in (x, ids, weights)], 0
    with record_tiers() as taken:
        for tp_rank, ep_rank in itertools.product(range(tp), range(ep)):
            split = {"moe_tp_size": tp, "moe_tp_rank": tp_rank}
            layer = loaded_layer(tensors, device, **split, moe_ep_size=ep, moe_ep_rank=ep_rank)
            workspace = torch.full_like(call[0], torch.nan) if ep > 1 else None
            total += layer(*call, workspace).float().cpu()
    assert relative_error(total, expected) < 0.01
    assert ("routed_experts" in taken) == (switch == "on")
    assert device == "cpu" or Tier.REFERENCE not in taken.get("routed_experts", ())
    # The weights are held once.
    assert all(bool(each.numel()) == (switch == "off") for each in layer.parameters())


@pytest.mark.parametrize("setting", ["", "1"])
def test_fp8_activations_are_used_only_when_asked_for(plugin, monkeypatch, setting):
    os.environ["TRTLLM_KIMI_EXPERTS_FP8"] = setting
    monkeypatch.setattr("trtllm_kimi_plugin.experts.routed_experts", op := mock.Mock())
    loaded_layer(expert_tensors())(torch.ones(1, 160), torch.zeros(1, 2), torch.ones(1, 2))
    assert op.call_args.kwargs["fp8_activations"] is bool(setting)


@pytest.mark.parametrize(("tp", "rows"), [(4, 160), (1, 128)], ids=["half groups", "wrong shape"])
def test_a_tensor_that_does_not_fit_is_named(plugin, tp, rows):
    tensors = expert_tensors()
    tensors["experts.2.w2.weight_packed"] = tensors["experts.2.w2.weight_packed"][:rows]
    with pytest.raises(ValueError, match=rf"experts\.\d\.w2\.weight_\w+ does not split into {tp}"):
        loaded_layer(tensors, moe_tp_size=tp)


def test_experts_that_were_never_packed_or_are_reloaded_name_the_way_out(plugin):
    [layer] = construct(CONFIG).llm.moes
    with pytest.raises(RuntimeError, match="TRTLLM_KIMI_EXPERTS=off"):
        layer(torch.ones(1, 160), torch.zeros(1, 2), torch.ones(1, 2))
    with pytest.raises(NotImplementedError, match="TRTLLM_KIMI_EXPERTS=off"):
        layer.routed_experts.backend.pre_reload_weights()


def test_a_backend_with_another_signature_keeps_the_hosts_kernel(plugin, monkeypatch, caplog):
    backend = "tests.host_double.moe.TrtllmCutlassW4a16Mxfp4Impl"
    monkeypatch.setattr(f"{backend}.run_moe", lambda self, x, token_selected_experts: None)
    layer = loaded_layer(expert_tensors())
    assert "leaving experts to TensorRT-LLM" in caplog.text and "parameters ctx" in caplog.text
    assert all(each.numel() for each in layer.parameters())


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"quant_config_dict": {"layers.1.mlp.experts": QuantConfig(QuantAlgo.NVFP4)}}, "NVFP4 w"),
        ({"quant_config": QuantConfig(QuantAlgo.FP8_BLOCK_SCALES)}, "FP8 attention projections"),
        ({"quant_config": QuantConfig(None, QuantAlgo.NVFP4)}, "kv_cache_config.dtype nvfp4"),
        ({"moe_backend": "MEGAMOE_CUTEDSL"}, "moe_config.backend MEGAMOE_CUTEDSL"),
        ({"mapping": Mapping(helix=True)}, "Helix"),
    ],
)
def test_what_needs_blackwell_is_refused_before_anything_is_built(
    plugin, monkeypatch, settings, name
):
    monkeypatch.setattr(modeling().KimiLinearForCausalLM, "__init__", None)
    with pytest.raises(ValueError, match=f"on Hopper cannot use {name}"):
        construct(CONFIG, **settings)


def test_k3s_own_checkpoint_with_an_fp8_cache_is_not_refused(plugin):
    """Its `quantization_config` becomes this [21156a7a]."""
    model = construct(CONFIG, quant_config=QuantConfig(QuantAlgo.W4A16_MXFP4, QuantAlgo.FP8))
    assert len(model.llm.moes) == 1


@pytest.mark.parametrize("host", [BLACKWELL], indirect=True, ids=[""])
def test_blackwell_keeps_its_formats_backends_and_fused_residuals(plugin, caplog):
    os.environ["TRTLLM_KIMI_ATTENTION_RESIDUAL"] = "off"
    construct(CONFIG, moe_backend="MEGAMOE_CUTEDSL", mapping=Mapping(helix=True))
    assert modeling()._K3_DEFAULT_ROUTED_QUANT_ALGO is QuantAlgo.W4A8_MXFP4_MXFP8
    assert modeling()._FUSED_ATTN_RES_ENABLED
    assert "leaving experts to TensorRT-LLM: they are not W4A16" in caplog.text


def test_our_mla_decode_serves_the_hybrid_cache(plugin):
    with record_tiers() as taken:
        host_warm_up(Engine(HYBRID))
    assert "mla_decode" in taken


@pytest.mark.parametrize(
    "variables", [{"TRTLLM_KIMI_MLA_DECODE": "off"}, {"TLLM_FMHA_LIBS": "-trtllm_kimi"}]
)
def test_without_our_mla_decode_the_warm_up_stops(plugin, variables):
    os.environ |= variables
    with pytest.raises(ValueError, match=r"FlashMLA reads the wrong pages.*TRTLLM_KIMI_MLA_DECODE"):
        host_warm_up(Engine(HYBRID))


def test_without_our_mla_decode_and_a_warm_up_to_wrap_no_model_is_built(plugin, monkeypatch):
    monkeypatch.setattr("trtllm_kimi_plugin.engine._MODULE", "_utils")
    construct(HYBRID)
    os.environ["TRTLLM_KIMI_MLA_DECODE"] = "off"
    with pytest.raises(ValueError, match=r"TRTLLM_KIMI_MLA_DECODE is off.*cannot be checked"):
        construct(HYBRID)


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [("beam_width", 2, "beam search"), ("kv_lens_cuda_runtime", torch.zeros(8), "int32")],
    ids=["declined", "mismatch"],
)
def test_a_call_that_we_cannot_serve_is_not_left_to_flash_mla(plugin, name, value, why):
    engine = Engine(HYBRID)
    setattr(engine.metadata, name, value)
    with pytest.raises(ValueError, match=f"FlashMLA reads the wrong pages.*{why}"):
        engine.step(generations=(0,))


@pytest.mark.parametrize("host", [BLACKWELL], indirect=True, ids=[""])
@pytest.mark.parametrize("switch", ["on", "off"])
def test_blackwell_may_leave_mla_on_the_hybrid_cache_to_the_host(plugin, switch):
    os.environ["TRTLLM_KIMI_MLA_DECODE"] = switch
    engine = Engine(HYBRID)
    engine.metadata.enable_flash_mla, engine.metadata.beam_width = False, 2
    assert all(output.isfinite().all() for output in host_warm_up(engine))


def test_a_later_model_with_residuals_off_gets_the_hosts_functions_back(plugin):
    hosts = modeling()._apply_attn_res
    for switch in ("on", "on", "off"):
        os.environ["TRTLLM_KIMI_ATTENTION_RESIDUAL"] = switch
        construct(CONFIG)
        assert (modeling()._apply_attn_res is hosts) == (switch == "off")
    assert not modeling()._FUSED_ATTN_RES_ENABLED


@pytest.mark.gpu
def test_residuals_and_experts_go_into_the_hosts_compiled_and_captured_graphs(plugin):
    layer = loaded_layer(expert_tensors(), "cuda", moe_ep_size=2, moe_ep_rank=1)
    mix, random = modeling()._apply_attn_res, torch.Generator("cuda").manual_seed(0)
    x, blocks, weight = torch.randn(3, 5, 160, generator=random, device="cuda").bfloat16()
    norm = SimpleNamespace(weight=weight[0] / 4, eps=1e-5)
    ids, weights = torch.tensor([[2, 3]] * 5, device="cuda"), torch.ones(5, 2, device="cuda")

    def step():
        return layer(mix(x, blocks[None], norm, norm), ids, weights)

    compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(), step())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    x.neg_(), ids.sub_(1)
    graph.replay()
    assert torch.equal(out, step()) and out.any()
