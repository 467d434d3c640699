"""The double is held to the record of upstream's symbols, signatures and fields."""

import inspect
import json
import pkgutil

import pytest
import torch

from tests.host_double.engine import Config, Engine

# Symbols of the record that the plugin never touches.
NOT_DOUBLED = {
    "register_input_processor", "RayWorkerWrapper._inject_worker_extension",
    "KDAKernelDispatch.mtp_verify", "Mamba2Metadata.prepare_steady_gen_step", "KDAReplayLayerCache",
    "AttentionMetadata", "PhasedFmha.prepare_workspace", "PhasedFmha.run_mla_generation",
    "FmhaParams", "DEFAULT_FMHA_LIBS", "fmha_lib", "FmhaManager", "FmhaManager.select",
    "_FmhaCacheKey", "PrimsTSFmha",
    *(f"KimiKDALinearAttention.forward_{path}" for path in (
        "prefill", "decode", "verify", "verify_fused", "verify_sequential"
    )),
}  # fmt: skip
# The double's own helpers, and settings that the record lacks, whose revisions the double gives.
OWN_FIELDS = {
    "AttentionForwardArgs": {"sage_attn_num_elts_per_blk_q"},
    "TrtllmAttention": {"fmha_libs"},
    "TrtllmAttentionMetadata": {"enable_flash_mla", "is_ragged_verify"},
}


@pytest.fixture
def records(shared_dir):
    symbols = json.loads((shared_dir / "trtllm-contract.json").read_text())["symbols"]
    return {symbol["qualified_name"]: symbol for symbol in symbols}


def resolve(record):
    module, name = record["module"], record["qualified_name"]
    if module.endswith(".thop"):  # An attribute of its package, not a module.
        module, name = module.removesuffix(".thop"), f"thop.{name}"
    if name == "KDAKernelDispatch.decode_kda":  # Its keywords are those of the launcher behind it.
        module, name = module.replace("_kda_kernels", "_kda_decode"), "run_kda_decode_fusion_cuda"
    return pkgutil.resolve_name(f"{module}:{name}")


def test_the_double_has_each_recorded_symbol_with_its_signature(records):
    assert records.keys() > NOT_DOUBLED
    for name in records.keys() - NOT_DOUBLED:
        record, symbol = records[name], resolve(records[name])
        if "parameters" not in record:
            continue
        positional, keywords = [], []
        for parameter in inspect.signature(symbol).parameters.values():
            stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
            group = keywords if parameter.kind is parameter.KEYWORD_ONLY else positional
            group += (
                [] if parameter.name == "self" else [stars.get(parameter.kind, "") + parameter.name]
            )
        assert (positional, keywords) == (record["parameters"], record.get("keyword_only", [])), (
            name
        )


def test_the_double_invents_no_field_for_the_plugin_to_read(records):
    engine = Engine(Config(mla_layers=1))
    [attention] = engine.text_model.attentions
    _, arguments = attention.preprocess(torch.zeros(1, 576), engine.metadata)
    for names, fields in (
        (["AttentionForwardArgs"], arguments.__slots__),
        (["TrtllmAttention"], vars(attention)),
        (["TrtllmAttentionMetadata", "AttentionMetadata"], vars(engine.metadata)),
    ):
        recorded = {field for name in names for field in records[name]["fields"]}
        assert set(fields) - recorded == OWN_FIELDS.get(names[0], set())
