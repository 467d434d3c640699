"""MLA calls that are declined before `forward`, after which the host has no fallback."""

import dataclasses
import importlib
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.host_double import NEWER, OLDER
from tests.host_double.attention import (
    AttentionForwardArgs,
    AttentionInputType,
    AttentionMask,
    FallbackFmha,
    SparseRuntimeParams,
)
from tests.host_double.cache import DataType, KVCacheManager, KVCacheManagerV2, QuantMode
from tests.host_double.engine import Config, Engine

TENSOR = torch.ones(1)


def prepared_call(manager=KVCacheManager, drafts=0):
    importlib.import_module("trtllm_kimi_plugin")
    engine = Engine(Config(kda_layers=1, mla_layers=1, manager=manager, drafts=drafts))
    [attn] = engine.text_model.attentions
    q, args = attn.preprocess(engine.prepare(generations=(0, 1))[1], engine.metadata)
    call = SimpleNamespace(attn=attn, q=q, meta=engine.metadata, args=args, cache=engine.manager)
    assert is_ours(call)
    return call


def is_ours(call):
    return not isinstance(call.attn.select(call.q, call.meta, call.args), FallbackFmha)


@pytest.mark.parametrize(
    ("owner", "name", "value", "why"),
    [
        ("meta", "is_spec_dec_tree", True, "speculative"),
        ("meta", "is_spec_dec_dynamic_tree", True, "speculative"),
        ("meta", "is_ragged_verify", True, "ragged"),
        ("meta", "num_generations", 3, "unequal numbers of tokens"),
        ("meta", "beam_width", 2, "beam"),
        ("meta", "is_cross", True, "cross"),
        ("meta", "helix_position_offsets", TENSOR, "Helix"),
        ("meta", "num_sparse_topk", 8, "sparse"),
        ("meta", "kv_layout", "NHD", "NHD"),
        ("meta", "tokens_per_block", 24, "pages of 24"),
        ("meta", "kv_cache_block_offsets", None, "kv_cache_block_offsets"),
        ("meta", "kv_cache_manager", object(), "cache manager object"),
        ("cache", "num_pools", 2, "several pools"),
        ("cache", "enable_swa_scratch_reuse", True, "scratch reuse"),
        ("cache", "dtype", DataType.BF16, "holds DataType.BF16, but the layer is set up for FP8"),
        ("attn", "has_fp8_kv_cache", False, "holds DataType.FP8, but the layer is set up for BF16"),
        ("attn", "attention_chunk_size", 128, "chunked attention"),
        ("attn", "use_fp8_ds_mla", True, "fp8_ds_mla"),
        ("attn", "sparse_params", object(), "sparse"),
        ("attn", "skip_correction_threshold", 0.5, "skip-correction"),
        ("attn", "num_heads", 129, "129 heads"),
        ("attn", "kv_lora_rank", 448, "not K3's"),
        ("attn", "quant_mode", QuantMode.INT8_KV_CACHE, "INT8"),
        ("attn", "quant_mode", QuantMode.NVFP4_KV_CACHE, "FP4"),
        *[("attn", "position_embedding_type", kind, f"type {kind}") for kind in (4, 5, 6, 7, 10)],
        ("args", "attention_window_size", 100, "sliding window"),
        ("args", "attention_mask", AttentionMask.CUSTOM, "custom mask"),
        ("args", "output", torch.empty(2, 6 * 512, dtype=torch.float16), "output is not"),
        ("args", "enable_dsv4_epilogue_fusion", True, "dsv4"),
        ("args", "sage_attn_num_elts_per_blk_q", 16, "sage"),
        ("args", "sparse_runtime_params", SparseRuntimeParams(TENSOR), "sparse"),
        *[
            ("args", name, TENSOR, name)
            for name in (
                "attention_sinks", "relative_attention_bias", "attention_mask_data",
                "out_scale", "output_sf", "softmax_stats_tensor",
            )
        ],
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)  # fmt: skip
def test_a_feature_that_we_lack_is_declined_with_one_warning(caplog, owner, name, value, why):
    os.environ["TRTLLM_KIMI_STRICT"] = "1"  # A refusal is not a mismatch.
    call = prepared_call(KVCacheManagerV2 if "swa" in name else KVCacheManager)
    setattr(getattr(call, owner), name, value)
    caplog.clear()
    assert not is_ours(call) and not is_ours(call)
    [message] = caplog.messages
    assert why in message


@pytest.mark.parametrize(
    ("owner", "name", "value", "why"),
    [
        ("meta", "enable_flash_mla", False, "speculative decoding off Hopper"),
        ("args", "attention_mask", AttentionMask.FULL, "drafts that see one another"),
    ],
)
def test_chains_are_ours_only_where_they_are_known_to_be_causal(caplog, owner, name, value, why):
    plain, chained = prepared_call(), prepared_call(drafts=2)
    for call in (plain, chained):
        setattr(getattr(call, owner), name, value)
    assert is_ours(plain) and not is_ours(chained) and why in caplog.text


def test_an_error_from_the_hosts_native_code_leaves_the_call_to_the_host(caplog):
    call = prepared_call()
    call.attn.fmha_libs[0]._build_pages = mock.Mock(side_effect=RuntimeError("TORCH_CHECK failed"))
    assert not is_ours(call) and "TORCH_CHECK failed" in caplog.text


@pytest.mark.parametrize("host", [NEWER, OLDER], ids=["newer", "older"], indirect=True)
def test_contexts_are_the_hosts_without_a_warning(caplog):
    call = prepared_call()
    call.args.attention_input_type = AttentionInputType.context_only
    caplog.clear()
    assert not is_ours(call) and not caplog.messages


@pytest.mark.parametrize("is_set", [False, True])
def test_an_argument_newer_than_the_plugin_is_declined_only_when_set(is_set):
    call = prepared_call()
    newer = dataclasses.make_dataclass(
        "Newer", [("deferred_prologue", bool, False)], bases=(AttentionForwardArgs,), kw_only=True
    )
    values = {field.name: getattr(call.args, field.name) for field in dataclasses.fields(call.args)}
    call.args = newer(**values, deferred_prologue=is_set)
    assert is_ours(call) != is_set


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        ("args", "quant_q_buffer", None),
        ("args", "quant_q_buffer", torch.empty(100, dtype=torch.uint8)),
        ("args", "mla_bmm1_scale", torch.ones(2, dtype=torch.float16)),
        ("args", "mla_bmm2_scale", None),
        ("meta", "kv_lens_cuda_runtime", torch.ones(2, dtype=torch.int64)),
    ],
)
def test_a_buffer_of_another_layout_is_never_guessed_at(caplog, owner, name, value):
    call = prepared_call()
    setattr(getattr(call, owner), name, value)
    assert not is_ours(call) and name in caplog.text
    os.environ["TRTLLM_KIMI_STRICT"] = "1"
    with pytest.raises(RuntimeError, match=name):
        is_ours(call)
