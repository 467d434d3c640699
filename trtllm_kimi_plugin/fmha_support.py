"""What our MLA decode declines. The host has no fallback once a library's `forward` starts.

The host caches each answer by batch size, so nothing here may depend on live lengths.
"""

import dataclasses
from typing import Any

import torch

from trtllm_kimi.ops.mla.latent import LATENT_DIM, ROPE_DIM, ROW_DIM
from trtllm_kimi_plugin.host import find

_MAX_HEADS = 128
_BIASED_POSITION_TYPES = (4, 5, 6, 7, 10)  # ALiBi, relative and the like: they alter the scores.
_UNCHAINED_DRAFTS = ("is_spec_dec_tree", "is_spec_dec_dynamic_tree", "is_ragged_verify")
_SPECULATION_FLAGS = ("is_spec_decoding_enabled", "use_spec_decoding")

# The forward arguments that we read, and those that only serve preprocessing or other libraries.
# Any other that is set asks for something: sinks, a bias, mask data, Sage, quantized output,
# softmax statistics, or a feature newer than this list.
USED_ARGUMENTS = (
    "output", "attention_input_type", "attention_mask", "attention_window_size",
    "quant_q_buffer", "mla_bmm1_scale", "mla_bmm2_scale",
)  # fmt: skip
_IDLE_ARGUMENTS = (
    "kv_scale_orig_quant", "kv_scale_quant_orig", "latent_cache", "q_pe", "cu_q_seqlens",
    "cu_kv_seqlens", "fmha_scheduler_counter", "chunked_prefill_buffer_batch_size", "is_fused_qkv",
    "update_kv_cache",
)  # fmt: skip


def refusal(attn: Any, q: torch.Tensor, metadata: Any, forward_args: Any) -> str | None:
    """Say why a generation-only call is not ours, from its settings and shapes alone."""
    return (
        _layer_refusal(attn)
        or _step_refusal(metadata)
        or _chain_refusal(metadata, len(q), forward_args)
        or _argument_refusal(forward_args, metadata.max_seq_len)
        or _tensor_refusal(attn.num_heads, q, forward_args.output)
        or _cache_refusal(attn, metadata)
    )


def manager_classes() -> tuple[type, type]:
    """Return the host's V1 and V2 cache managers, whose page ids we understand."""
    return (
        find("_torch.pyexecutor.resource_manager", "KVCacheManager"),
        find("_torch.pyexecutor.kv_cache.kv_cache_manager_v2", "KVCacheManagerV2"),
    )


def _layer_refusal(attn: Any) -> str | None:
    sizes = (attn.num_kv_heads, attn.kv_lora_rank, attn.qk_rope_head_dim, attn.head_dim)
    if sizes != (1, LATENT_DIM, ROPE_DIM, ROW_DIM) or not attn.qk_nope_head_dim:
        return f"KV heads, latent rank, rope size and head size are {sizes}, not K3's"
    if not 1 <= attn.num_heads <= _MAX_HEADS:
        return f"{attn.num_heads} heads, outside 1 to {_MAX_HEADS}"
    if attn.sparse_params is not None:
        return "sparse attention"
    if getattr(attn, "attention_chunk_size", None):
        return "chunked attention"
    if getattr(attn, "use_fp8_ds_mla", False):  # Its query and new row are prepared elsewhere.
        return "the packed fp8_ds_mla cache"
    if getattr(attn, "skip_correction_threshold", 0.0) > 0:
        return "skip-correction"
    if int(attn.position_embedding_type) in _BIASED_POSITION_TYPES:
        return f"position embedding type {int(attn.position_embedding_type)}"
    mode = find("quantization.mode", "QuantMode")(attn.quant_mode)
    if mode.has_int8_kv_cache() or mode.has_fp4_kv_cache():
        return "an INT8 or FP4 cache"
    return None


def _step_refusal(metadata: Any) -> str | None:
    if metadata.beam_width != 1:
        return "beam search"
    if metadata.is_cross:
        return "cross attention"
    if getattr(metadata, "helix_position_offsets", None) is not None:
        return "Helix parallelism"
    if getattr(metadata, "num_sparse_topk", 0):
        return "sparse attention"
    return None


def _chain_refusal(metadata: Any, tokens: int, forward_args: Any) -> str | None:
    """The host's FlashMLA call shows what a chain means: causal, with lengths that count it all."""
    if any(getattr(metadata, flag, False) for flag in _UNCHAINED_DRAFTS):
        return "speculative trees or ragged drafts"
    speculates = any(getattr(metadata, flag, False) for flag in _SPECULATION_FLAGS)
    if tokens == metadata.num_generations and not speculates:
        return None
    # Without FlashMLA a later step may be ragged, and get the answer that is cached for this one.
    if not getattr(metadata, "enable_flash_mla", False):
        return "speculative decoding off Hopper"
    if tokens % metadata.num_generations:
        return "requests with unequal numbers of tokens"
    if tokens > metadata.num_generations and forward_args.attention_mask != "causal":
        return "drafts that see one another"
    return None


def _argument_refusal(forward_args: Any, max_seq_len: int) -> str | None:
    if forward_args.attention_mask not in ("causal", "full"):  # The host's masks are str enums.
        return "a custom mask"
    window = forward_args.attention_window_size
    if window is not None and window < max_seq_len:
        return "a sliding window"
    for field in dataclasses.fields(forward_args):
        harmless = field.name in USED_ARGUMENTS or field.name in _IDLE_ARGUMENTS
        if not harmless and _is_set(getattr(forward_args, field.name), field):
            return f"the forward argument {field.name}"
    return None


def _is_set(value: Any, field: dataclasses.Field) -> bool:
    if field.default_factory is not dataclasses.MISSING and dataclasses.is_dataclass(value):
        # A group such as `sparse_runtime_params`, always present; its tensors switch it on.
        members = (getattr(value, member.name) for member in dataclasses.fields(value))
        return any(not isinstance(member, type(None) | int | float | str) for member in members)
    default = (
        field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    )
    return value is not None and (isinstance(value, torch.Tensor) or value != default)


def _tensor_refusal(heads: int, q: torch.Tensor, output: torch.Tensor | None) -> str | None:
    for name, tensor, width in (("query", q, ROW_DIM), ("output", output, LATENT_DIM)):
        if tensor is None or tensor.dtype != torch.bfloat16 or not tensor.is_contiguous():
            return f"the {name} is not a contiguous bfloat16 tensor"
        if tensor.numel() != len(q) * heads * width:
            return f"the {name} does not have {heads} x {width} values a token"
    return None


def _cache_refusal(attn: Any, metadata: Any) -> str | None:
    manager, (v1, v2) = metadata.kv_cache_manager, manager_classes()
    if isinstance(manager, v2):
        if getattr(manager, "enable_swa_scratch_reuse", False):
            return "sliding-window scratch reuse"
    elif not isinstance(manager, v1):
        return f"the cache manager {type(manager).__name__}"
    elif metadata.kv_cache_manager.num_pools != 1:
        return "a V1 cache with several pools"
    # The host types its view of the pool by the layer's mode, whatever the manager allocated.
    held, expected = metadata.kv_cache_manager.dtype, "FP8" if attn.has_fp8_kv_cache else "BF16"
    if held != find("bindings", f"DataType.{expected}"):
        return f"the cache holds {held}, but the layer is set up for {expected}"
    for name in (
        "kv_cache_block_offsets",
        "host_kv_cache_pool_pointers",
        "host_kv_cache_pool_mapping",
        "kv_lens_cuda_runtime",
    ):
        if getattr(metadata, name) is None:
            return f"{name} is missing"
    if attn.local_layer_idx is None:
        return "the layer has no index in the cache"
    if metadata.kv_layout != "HND":
        return f"the {metadata.kv_layout} cache layout"
    if metadata.tokens_per_block % 16:
        return f"pages of {metadata.tokens_per_block} tokens"
    return None
