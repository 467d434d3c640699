"""Which deployments each part of the plugin takes. Nothing here imports vLLM."""

import os
from collections.abc import Collection
from typing import Any

import torch

from trtllm_kimi.hosts.activation import Host
from trtllm_kimi.hosts.vllm import MLA_BACKEND
from trtllm_kimi.ops.delta_rule.step import MAX_VERIFY_TOKENS

VLLM = Host("vLLM", checks_proven_gpus=True)

MLA_KIND = "mla_attention"  # The key of dense MLA in `attention_config.backend_per_kind`.
FP8_CACHES = ("fp8", "fp8_e4m3")
MLA_CACHES = ("auto", "bfloat16", *FP8_CACHES)
MXFP4_GROUP = 32

# The `additional_config` keys by which a user names vLLM's own KDA kernels.
_KDA_CHOICES = {
    "kda_prefill": "kda_prefill_backend",
    "kda_decode": "kda_decode_backend",
    "kda_verify": "kda_spec_decode_backend",
}
# These hand the experts plain [tokens, hidden] rows with global ids.
_PLAIN_ALL_TO_ALL = ("allgather_reducescatter", "deepep_high_throughput")


def model_refusal(config: Any) -> str | None:
    """Say why the whole model stays vLLM's, given its `VllmConfig`, or return None."""
    if getattr(config.model_config.hf_text_config, "dsa_config", None) is not None:
        return "the model has sparse attention"
    if config.model_config.dtype != torch.bfloat16:
        return f"the model's dtype is {config.model_config.dtype}"
    return _named(config, "decode_backend")


def kda_refusal(config: Any, op: str) -> str | None:
    """Say why one of the KDA ops stays vLLM's, or return None."""
    kda, cache = config.model_config.hf_text_config.linear_attn_config, config.cache_config
    if kda is None or (kda["head_dim"], kda["short_conv_kernel_size"]) != (128, 4):
        return "ours needs KDA heads of 128 and a convolution of width 4"
    if cache.mamba_cache_dtype not in ("auto", "bfloat16"):
        return f"mamba_cache_dtype is {cache.mamba_cache_dtype}"
    if cache.mamba_ssm_cache_dtype not in ("auto", "bfloat16", "float32"):
        return f"mamba_ssm_cache_dtype is {cache.mamba_ssm_cache_dtype}"
    return _named(config, _KDA_CHOICES[op])


def verify_refusal(config: Any, kda_ops: Collection[str]) -> str | None:
    """Say why drafts stay with vLLM's KDA kernels, given the KDA ops that are ours."""
    kda = config.model_config.hf_text_config.linear_attn_config or {}
    if not (config.cache_config.use_kda_recoverssm and kda.get("use_full_rank_gate")):
        return "ours needs Kimi K3 with --use-replayssm"
    if config.num_speculative_tokens >= MAX_VERIFY_TOKENS:
        return f"ours takes at most {MAX_VERIFY_TOKENS - 1} drafts"
    if not {"kda_prefill", "kda_decode"} <= set(kda_ops):
        # Otherwise a mixed step would go to vLLM whole, and leave records that are not ours.
        return "ours needs our prefill and decode too"
    return kda_refusal(config, "kda_verify")


def named_mla_backend(config: Any) -> str | None:
    """Return the name of the MLA backend that the user chose, if any."""
    attention = config.attention_config
    backend = attention.backend_per_kind.get(MLA_KIND, attention.backend)
    return None if backend is None else backend.name


def mla_refusal(config: Any) -> str | None:
    """Say why our backend cannot serve this deployment's MLA decode, or return None."""
    text, drafts = config.model_config.hf_text_config, config.speculative_config
    if (named := named_mla_backend(config)) not in (None, MLA_BACKEND):
        return f"the attention backend is {named}"
    if (text.kv_lora_rank, text.qk_rope_head_dim) != (512, 64):
        return "ours needs cache rows of 512 + 64 values"
    if config.cache_config.cache_dtype not in MLA_CACHES:
        return f"kv_cache_dtype is {config.cache_config.cache_dtype}"
    if config.cache_config.block_size % 16:
        return "the block size is no multiple of 16"
    if drafts is not None and drafts.enable_adaptive_verification:
        return "verification is adaptive"
    if drafts is not None and config.parallel_config.decode_context_parallel_size > 1:
        return "drafts run under context parallelism"
    return None


def experts_refusal(config: Any) -> str | None:
    """Say why the routed experts stay vLLM's, or return None."""
    text, parallel = config.model_config.hf_text_config, config.parallel_config
    if config.quant_config is None or config.quant_config.get_name() != "mxfp4":
        return "the experts are not MXFP4"
    if getattr(config.quant_config, "online_quantization_config", None) is not None:
        return "online quantization is on"
    if config.kernel_config.moe_backend != "auto":
        return f"moe_backend is {config.kernel_config.moe_backend}"
    if os.environ.get("VLLM_HUMMING_INPUT_QUANT_CONFIG"):
        return "VLLM_HUMMING_INPUT_QUANT_CONFIG asks for Humming"
    betas = text.activation_situ_beta, text.activation_situ_linear_beta
    if text.hidden_act != "silu" and not (text.hidden_act == "situ" and all(betas)):
        return "ours needs SiLU, or SiTU with both betas"
    if config.lora_config is not None:
        return "LoRA is on"
    if config.weight_transfer_config is not None or os.environ.get("VLLM_RELOAD_MODE") == "direct":
        return "weights are to be updated in place"
    if config.offload_config.uva.cpu_offload_gb:
        # vLLM would take a packed parameter for one that is still in host memory, and leave it.
        return "weights are offloaded to the CPU"
    if config.model_config.enable_cumem_allocator:
        # Its pool keeps freed blocks until the load ends, and no packed tensor fits one of them.
        return "sleep mode or its allocator is on"
    if parallel.enable_eplb:
        return "expert load balancing is on"
    exchanges = parallel.enable_expert_parallel and parallel.data_parallel_size > 1
    if exchanges and parallel.all2all_backend not in _PLAIN_ALL_TO_ALL:
        return f"all2all_backend is {parallel.all2all_backend}"
    ranks = parallel.tensor_parallel_size * parallel.data_parallel_size
    if text.moe_intermediate_size % (
        MXFP4_GROUP * (1 if parallel.enable_expert_parallel else ranks)
    ):
        return f"a rank's width of an expert is no multiple of {MXFP4_GROUP}"
    return None


def _named(config: Any, key: str) -> str | None:
    extra = config.additional_config
    choice = extra.get(key, "auto") if isinstance(extra, dict) else "auto"
    return None if choice == "auto" else f"{key} is {choice}"
