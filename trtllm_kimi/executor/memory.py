"""Sizing the caches, and refusing what does not fit before anything is allocated."""

import contextlib
import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trtllm_kimi.attention_backend.cache import PagedLatentCache
from trtllm_kimi.executor.sampler import BYTES_PER_DRAWN_LOGIT, MAX_DRAWN_LOGITS
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.mamba import RecurrentStateCache, StateShape
from trtllm_kimi.model.config import ModelConfig
from trtllm_kimi.model.decoder import KimiForCausalLM

# A step's temporaries, for each token and each element of the widest row: a few fp32 copies.
_ACTIVATION_BYTES = 24
_MEMINFO, _CGROUP_LIMIT = Path("/proc/meminfo"), Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class CacheSizes:
    """State slots, those for snapshots included, and latent pages."""

    slots: int
    pages: int


def size_caches(args: LlmArgs, meta_model: KimiForCausalLM) -> CacheSizes:
    """Choose the caches' sizes for a model built on the meta device.

    Raises:
        ValueError: The weights and the caches do not fit on the device.
    """
    config, cache = meta_model.config, args.kv_cache_config
    page_size = cache.tokens_per_block
    page_bytes = len(config.mla_layers) * PagedLatentCache.bytes_per_page(
        page_size, _page_dtype(args), config.latent_row_width
    )
    slot_bytes = len(config.kda_layers) * _state_shape(config).bytes_per_slot(**_state_format(args))
    slots = args.max_running + _count_snapshots(args, slot_bytes)
    full_batch = args.max_running * -(-args.max_cached_len // page_size)

    tensors = itertools.chain(meta_model.parameters(), meta_model.buffers())
    needs = {
        "weights": sum(tensor.nbytes for tensor in tensors),
        "recurrent states": (slots + 1) * slot_bytes,  # One more for padding rows.
        "a step's activations": args.max_num_tokens * _token_bytes(config, args.torch_dtype),
        "logits and sampling": _logit_bytes(args, config.vocab_size),
        "page table": full_batch * torch.int32.itemsize,
    }
    available = _available_bytes(args.device)
    if cache.max_tokens is None:
        spare = (available - sum(needs.values())) * cache.free_gpu_memory_fraction
        pages = max(1, min(full_batch, int(spare // max(page_bytes, 1))))
    else:
        pages = -(-cache.max_tokens // page_size)
    needs["latent pages"] = pages * page_bytes

    if sum(needs.values()) > available:
        parts = ", ".join(f"{name} {_gigabytes(size)}" for name, size in needs.items())
        raise ValueError(
            f"the model and its settings need {_gigabytes(sum(needs.values()))} ({parts}), "
            f"but {args.device} has {_gigabytes(available)} available"
        )
    return CacheSizes(slots, pages)


def allocate_caches(
    args: LlmArgs, config: ModelConfig, sizes: CacheSizes
) -> tuple[PagedLatentCache, RecurrentStateCache]:
    latent_cache = PagedLatentCache(
        config.mla_layers,
        sizes.pages,
        tokens_per_block=args.kv_cache_config.tokens_per_block,
        dtype=_page_dtype(args),
        row_width=config.latent_row_width,
        device=args.device,
    )
    recurrent_cache = RecurrentStateCache(
        _state_shape(config),
        config.kda_layers,
        sizes.slots,
        device=args.device,
        **_state_format(args),
    )
    return latent_cache, recurrent_cache


def _page_dtype(args: LlmArgs) -> torch.dtype:
    return torch.float8_e4m3fn if args.kv_cache_config.dtype == "fp8" else args.torch_dtype


def _state_shape(config: ModelConfig) -> StateShape:
    kda = config.linear_attn_config
    heads, size = kda.num_heads, kda.head_dim
    return StateShape(heads, heads, size, size, kda.short_conv_kernel_size)


def _state_format(args: LlmArgs) -> dict[str, Any]:
    return {
        "dtype": args.torch_dtype,
        "state_dtype": getattr(torch, args.kv_cache_config.mamba_ssm_cache_dtype),
        "max_verify_tokens": 1 + args.max_draft_len if args.speculative_config else 0,
    }


def _count_snapshots(args: LlmArgs, slot_bytes: int) -> int:
    budget = args.kv_cache_config.max_snapshot_bytes
    if not args.kv_cache_config.enable_block_reuse:
        return 0
    if budget is None or slot_bytes == 0:
        return 2 * args.max_running
    if budget < slot_bytes:
        raise ValueError(f"max_snapshot_bytes is {budget}, but one snapshot takes {slot_bytes}")
    return budget // slot_bytes


def _token_bytes(config: ModelConfig, dtype: torch.dtype) -> int:
    """Estimate a step's temporaries for each of its tokens."""
    top_k, hidden = config.num_experts_per_token, config.expert_hidden_size
    if not config.has_mxfp4_experts:
        return max(_widest_row(config), top_k * hidden) * _ACTIVATION_BYTES
    # `routed_experts` keeps one copy of each pair's activation and output.
    pairs = top_k * (config.moe_intermediate_size + hidden) * dtype.itemsize
    return _widest_row(config) * _ACTIVATION_BYTES + pairs


def _widest_row(config: ModelConfig) -> int:
    kda = config.linear_attn_config
    block_size = config.attn_res_block_size
    residuals = 2 + config.num_hidden_layers // block_size if block_size else 1
    return max(
        residuals * config.hidden_size,
        kda.num_heads * kda.head_dim * 3,
        config.num_attention_heads * (config.qk_nope_head_dim + config.v_head_dim),
        config.latent_row_width,
        config.intermediate_size,
        config.num_shared_experts * config.moe_intermediate_size,
    )


def _logit_bytes(args: LlmArgs, vocab_size: int) -> int:
    rows = 2 * (args.max_logit_rows + args.max_sampled_rows)  # Eager steps' and graphs', twice.
    drawn = min(args.max_sampled_rows * vocab_size, MAX_DRAWN_LOGITS)
    return rows * vocab_size * args.torch_dtype.itemsize + drawn * BYTES_PER_DRAWN_LOGIT


def _available_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return _available_host_bytes()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _available_host_bytes() -> int:
    """Linux kills a process that takes too much, so heed other programs and a container's limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path, pattern, unit in (
        (_MEMINFO, r"MemAvailable: +(\d+)", 1024),
        (_CGROUP_LIMIT, r"\d+", 1),
    ):
        with contextlib.suppress(OSError):
            limits += [unit * int(size) for size in re.findall(pattern, path.read_text())]
    return min(limits)


def _gigabytes(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
