"""How the plugin gets into the host, what it selects, and what it does on a mismatch."""

import dataclasses
import importlib
import inspect
import multiprocessing
import os
import pickle
import pkgutil
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

from tests.host_double import NEWER, OLDER, Revision, worker
from tests.host_double.engine import Config, Mapping, ModelConfig, construct
from tests.host_double.modeling import modeling
from trtllm_kimi.plugin_info import plugin_dir, plugin_report

ARCHITECTURES = ("KimiK3ForConditionalGeneration", "KimiLinearForCausalLM")
DENSE_ARCHITECTURES = ("DeepseekV3ForCausalLM", "KimiK25ForConditionalGeneration")
CONFIG = Config(kda_layers=2, mla_layers=1)
EVERYTHING = {"kda_prefill", "kda_decode", "mla_decode", "step plan"}
KDA = "tensorrt_llm._torch.modules.kimi_kda"
FMHA = "tensorrt_llm._torch.attention.backends.fmha"


def activate(config=CONFIG):
    importlib.import_module("trtllm_kimi_plugin")
    return worker.active_parts(construct(config))


@pytest.mark.parametrize("host", [NEWER, OLDER], ids=["newer", "older"], indirect=True)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_custom_module_dirs_activates_both_architectures(architecture, monkeypatch, caplog):
    from tensorrt_llm._torch.modules.kimi_kda._kda_kernels import KDAKernelDispatch
    from tensorrt_llm._torch.modules.kimi_kda.kimi_k3_mamba_metadata import KimiK3MambaMetadata
    from tensorrt_llm.tools.importlib_utils import import_custom_module_from_dir

    monkeypatch.setattr(sys, "path", list(sys.path))
    import_custom_module_from_dir(plugin_dir())
    model = construct(Config(architecture, kda_layers=2, mla_layers=1), mapping=Mapping(rank=5))
    assert worker.active_parts(model) == EVERYTHING
    assert issubclass(model.mamba_metadata_cls, KimiK3MambaMetadata)
    assert pickle.loads(pickle.dumps(type(model))) is type(model)
    dispatch = getattr(model, "llm", model).mixers[0]._dispatch
    assert isinstance(dispatch, KDAKernelDispatch) and dispatch.verify_kernel_path == "fla"
    assert caplog.messages == [
        "trtllm_kimi plugin, rank 5: K3 on Hopper: trtllm_kimi, attention_residual: trtllm_kimi, "
        "experts: trtllm_kimi, kda_decode: trtllm_kimi, kda_prefill: trtllm_kimi, "
        "mla_decode: trtllm_kimi, step plan: trtllm_kimi"
    ]


@pytest.mark.parametrize("architecture", DENSE_ARCHITECTURES)
def test_a_dense_mla_model_gets_our_decode_and_nothing_else(architecture, caplog):
    os.environ["TRTLLM_KIMI_STRICT"] = "1"
    importlib.import_module("trtllm_kimi_plugin")
    # K3 could not use this backend here.
    model = construct(Config(architecture, mla_layers=1), moe_backend="DEEPGEMM")
    assert type(model).__name__ == architecture and not hasattr(model, "mamba_metadata_cls")
    assert modeling()._FUSED_ATTN_RES_ENABLED
    assert caplog.messages == ["trtllm_kimi plugin, rank 0: mla_decode: trtllm_kimi"]


@pytest.mark.parametrize("family", ["KimiK3", "KimiK25"])
def test_our_vision_model_keeps_the_hosts_encoder_and_input_processor(family):
    from tensorrt_llm._torch.models.modeling_utils import MODEL_CLASS_VISION_ENCODER_MAPPING
    from tensorrt_llm.inputs.registry import INPUT_PROCESSOR_REGISTRY as processors

    config = dataclasses.replace(CONFIG, architecture=f"{family}ForConditionalGeneration")
    built_in = type(construct(config))
    activate()
    ours = type(construct(config))
    assert ours is not built_in
    assert MODEL_CLASS_VISION_ENCODER_MAPPING[ours].__name__ == f"{family}VisionModel"
    processor = processors._input_processors_cls_by_model_type[ours]
    assert processor.__name__ == f"{family}InputProcessor"


def test_constructing_twice_changes_nothing():
    activate()
    model = construct(CONFIG)
    dispatch_class = type(model.llm.mixers[0]._dispatch)
    model.__init__(ModelConfig(CONFIG))
    assert type(model.llm.mixers[0]._dispatch) is dispatch_class
    assert os.environ["TLLM_FMHA_LIBS"] == "+trtllm_kimi"


def test_a_spawned_worker_activates_from_the_exported_module_names():
    from tensorrt_llm._torch.models.modeling_utils import export_external_model_modules

    importlib.import_module("trtllm_kimi_plugin")
    assert "TLLM_FMHA_LIBS" not in os.environ  # A worker could not parse our name yet.
    os.environ["TRTLLM_KIMI_KDA_DECODE"] = "off"
    exported = export_external_model_modules()
    assert set(exported) == {*ARCHITECTURES, *DENSE_ARCHITECTURES}
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        parts, ops = pool.submit(worker.serve, exported).result()
    assert parts == EVERYTHING - {"kda_decode"}
    assert ops == {"kda_prefill", "mla_decode"}


def test_the_ray_extension_class_is_empty_and_its_import_activates():
    extension = importlib.import_module("trtllm_kimi_plugin").RayWorkerExtension
    assert [name for name in dir(extension) if not name.startswith("__")] == []
    assert worker.active_parts(construct(CONFIG)) == EVERYTHING


@pytest.mark.parametrize(
    ("capability", "selected", "expected"),
    [
        ((9, 0), {}, EVERYTHING),
        ((9, 0), {"MLA_DECODE": "off"}, EVERYTHING - {"mla_decode"}),
        ((10, 0), {}, set()),
        ((10, 3), {"KDA_DECODE": "ON"}, {"kda_decode"}),
    ],
)
def test_ours_is_the_default_on_hopper_alone(monkeypatch, capability, selected, expected):
    for op in ("KDA_PREFILL", "KDA_DECODE", "MLA_DECODE"):
        os.environ[f"TRTLLM_KIMI_{op}"] = selected.get(op, "")
    settings = importlib.import_module("trtllm_kimi.hosts.settings")
    monkeypatch.setattr(settings, "capability", lambda device: capability)
    assert activate() == expected


def test_a_misspelt_setting_is_named():
    os.environ["TRTLLM_KIMI_MLA_DECODE"] = "yes"
    with pytest.raises(ValueError, match=r"TRTLLM_KIMI_MLA_DECODE=yes: .*'auto', 'on' or 'off'"):
        activate()
    assert "TRTLLM_KIMI_MLA_DECODE=yes" in plugin_report()[0][1]


@pytest.mark.parametrize("host", [Revision(), NEWER], ids=["ordered", "prepending"], indirect=True)
@pytest.mark.parametrize(
    ("before", "after", "is_first"),
    [
        ("", "+trtllm_kimi", True),
        ("+fallback", "+trtllm_kimi,+fallback", True),
        ("fallback", "trtllm_kimi,fallback", True),
        ("fallback,trtllm_kimi", "fallback,trtllm_kimi", False),
        ("-trtllm_kimi", "-trtllm_kimi", False),
    ],
)
def test_the_users_library_list_is_extended_in_its_own_form(before, after, is_first):
    os.environ["TLLM_FMHA_LIBS"] = before
    assert ("mla_decode" in activate()) == is_first
    assert os.environ["TLLM_FMHA_LIBS"] == after


def test_a_later_model_with_mla_off_does_not_keep_our_library():
    assert activate() == EVERYTHING
    os.environ["TRTLLM_KIMI_MLA_DECODE"] = "off"
    assert activate() == EVERYTHING - {"mla_decode"}


@pytest.mark.parametrize("cause", ["setting", "mismatch"])
@pytest.mark.parametrize(
    ("inherited", "after"),
    [("+trtllm_kimi", ""), ("trtllm_kimi,fallback", "fallback"), ("-trtllm_kimi", "")],
)
def test_our_name_in_the_library_list_does_not_stop_a_host_that_keeps_mla(
    monkeypatch, cause, inherited, after
):
    """The host raises for a name that is not registered, even after a minus sign."""
    os.environ["TLLM_FMHA_LIBS"] = inherited
    if cause == "setting":
        os.environ["TRTLLM_KIMI_MLA_DECODE"] = "off"
    else:
        monkeypatch.delattr("tensorrt_llm.bindings.DataType")
    assert activate() == EVERYTHING - {"mla_decode"}
    assert os.environ["TLLM_FMHA_LIBS"] == after


def _prefill_with_more_work(
    self, *, q, k, v, g, beta, A_log, dt_bias, scale, initial_state, lower_bound, cu_seqlens,
    state_pool, state_indices, snapshot_pool,
): ...  # fmt: skip


DELETED = object()
MISMATCHES = [
    (f"{KDA}._kda_kernels.KDAKernelDispatch.prefill_chunk_kda", _prefill_with_more_work,
     {"kda_prefill", "step plan"}, "unknown parameters snapshot_pool"),
    (f"{KDA}._kda_kernels.KDAKernelDispatch.can_use_indexed_prefill", DELETED,
     {"kda_prefill", "step plan"}, "can_use_indexed_prefill"),
    (f"{KDA}._kda_decode.run_kda_decode_fusion_cuda", lambda *, x: None,
     {"kda_decode"}, "lacks the parameters A_log"),
    (f"{KDA}.kimi_k3_mamba_metadata.KimiK3MambaMetadata.prepare", lambda self, step, mode: None,
     {"step plan"}, "lacks the parameters attn_metadata"),
    (f"{FMHA}.phased.PhasedFmha.forward", lambda self, params: None,
     {"mla_decode"}, "lacks the parameters forward_args"),
    (f"{FMHA}.registry.FMHA_LIBS", ["fallback"], {"mla_decode"}, "not a dict"),
    ("tensorrt_llm.bindings.internal.thop", DELETED, {"mla_decode"}, "build_trtllm_gen_kv_cache"),
    ("tensorrt_llm._torch.models.modeling_kimi_k3_vl.KimiK3VisionModel", DELETED,
     EVERYTHING, "KimiK3VisionModel"),
]  # fmt: skip


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    ("symbol", "value", "left", "why"), MISMATCHES, ids=[m[3] for m in MISMATCHES]
)
def test_a_mismatch_leaves_that_part_to_the_host(
    monkeypatch, caplog, symbol, value, left, why, strict
):
    if value is DELETED:
        monkeypatch.delattr(symbol)
    else:
        monkeypatch.setattr(symbol, value)
    if strict:
        os.environ["TRTLLM_KIMI_STRICT"] = "1"
        with pytest.raises(RuntimeError, match=why):
            activate()
    else:
        assert activate() == EVERYTHING - left
        assert sum(why in message for message in caplog.messages) == 1
    assert any(why in verdict for _, verdict in plugin_report())


@pytest.mark.parametrize(
    ("symbol", "name", "default"),
    [
        ("_kda_decode.run_kda_decode_fusion_cuda", "enable_pdl", True),  # [530b167f]
        ("_kda_kernels.KDAKernelDispatch.can_use_indexed_prefill", "chunk_size", 64),  # [dcbb70f5]
    ],
)
def test_a_parameter_that_only_schedules_the_hosts_kernel_keeps_ours(
    monkeypatch, symbol, name, default
):
    function = pkgutil.resolve_name(f"{KDA}.{symbol}")
    added = inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
    signature = inspect.Signature([*inspect.signature(function).parameters.values(), added])
    monkeypatch.setattr(function, "__signature__", signature, raising=False)
    assert activate() == EVERYTHING


def test_other_head_sizes_are_left_to_the_host(caplog):
    assert activate(Config(kda_layers=1, mla_layers=1, head_dim=64)) == {"mla_decode"}
    assert "(64, 64, 4), not K3's" in caplog.text


def test_doctor_reports_what_a_model_would_activate_and_changes_no_setting():
    os.environ["TRTLLM_KIMI_KDA_DECODE"] = "off"
    report = dict(plugin_report())
    assert report["TensorRT-LLM KimiK3ForConditionalGeneration"] == "registered"
    assert report["TensorRT-LLM mla_decode"] == "trtllm_kimi"
    assert "TRTLLM_KIMI_KDA_DECODE=off" in report["TensorRT-LLM kda_decode"]
    assert "TLLM_FMHA_LIBS" not in os.environ


def test_without_the_host_doctor_says_so_and_the_import_warns(monkeypatch, caplog):
    for name in [name for name in sys.modules if name.startswith("tensorrt_llm")]:
        monkeypatch.setitem(sys.modules, name, None)
    assert plugin_report() == [("TensorRT-LLM plugin", "inactive: tensorrt_llm is not installed")]
    importlib.import_module("trtllm_kimi_plugin")
    assert "leaving KimiLinearForCausalLM to TensorRT-LLM: cannot import" in caplog.text


def test_importing_the_plugin_touches_no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: pytest.fail("asked for a GPU"))
    environment = dict(os.environ)
    importlib.import_module("trtllm_kimi_plugin")
    assert os.environ == environment
