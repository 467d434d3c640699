"""Paged MLA decode behind the contract of TensorRT-LLM's PrimTS adapter."""

import math
from typing import NamedTuple

import torch

from trtllm_kimi.attention_backend.fmha.interface import (
    AttentionForwardArgs,
    AttentionInputType,
    AttentionLayer,
    Fmha,
    require_eager,
)
from trtllm_kimi.attention_backend.fmha.mla_inputs import (
    GenerationInputs,
    dense_mla_refusal,
    generation_inputs,
)
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.ops.mla.decode import mla_decode, workspace_size
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROPE_DIM

MAX_HEADS = 128
MAX_QUERY_TOKENS = 8
_NARROW_HEADS, _NARROW_MIN_CAPACITY = 64, 128


def page_capacity_refusal(num_heads: int, is_fp8: bool, capacity: int) -> str | None:
    """Apply PrimTS's limit on small page tables. `capacity` is the table's, in tokens."""
    if is_fp8 and num_heads <= _NARROW_HEADS and capacity < _NARROW_MIN_CAPACITY:
        return (
            f"FP8 with at most {_NARROW_HEADS} heads needs a page table that holds "
            f"{_NARROW_MIN_CAPACITY} tokens, got {capacity}"
        )
    return None


class _Plan(NamedTuple):
    """What eager warm-up settles for one cache dtype. It serves every batch size and length."""

    bmm1_scale: float
    bmm2_scale: float
    workspace_bytes: int


class PrimsTSFmha(Fmha):
    """Dense MLA decode of 1 to 8 causal tokens a request, on an E4M3 or unquantized cache.

    `q` and the output keep the model's dtype. With an E4M3 cache the kernel reads the query from
    `quant_q_buffer` instead, and the BMM scales are read from the device once, by the first call.
    That call must therefore be eager, and the scales must not change afterwards.
    """

    input_types = frozenset({AttentionInputType.generation_only})

    def __init__(self, attn: AttentionLayer) -> None:
        super().__init__(attn)
        self._plans: dict[torch.dtype, _Plan] = {}

    def refusal(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> str | None:
        attn, queries = self.attn, metadata.generation_seq_len_q
        if forward_args.attention_input_type not in self.input_types:
            return "only generation-only calls are supported"
        if reason := dense_mla_refusal(
            attn, k is not None or v is not None, metadata, forward_args
        ):
            return reason
        if (attn.kv_lora_rank, attn.qk_rope_head_dim) != (LATENT_DIM, ROPE_DIM):
            return (
                f"cache rows must be {LATENT_DIM} + {ROPE_DIM} wide, "
                f"got {attn.kv_lora_rank} + {attn.qk_rope_head_dim}"
            )
        if not 1 <= attn.num_heads <= MAX_HEADS:
            return f"1 to {MAX_HEADS} heads are supported, got {attn.num_heads}"
        if queries > MAX_QUERY_TOKENS:
            return f"a request may have at most {MAX_QUERY_TOKENS} query tokens"
        kv_cache = metadata.kv_cache_manager.get_buffers(attn.layer_idx)
        capacity = metadata.kv_cache_block_offsets.shape[-1] * kv_cache.shape[1]
        return page_capacity_refusal(attn.num_heads, kv_cache.dtype == FP8, capacity)

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> None:
        inputs = generation_inputs(self.attn, q, metadata, forward_args)
        plan = self._plans.get(inputs.kv_cache.dtype)
        if plan is None or metadata.effective_workspace.numel() < plan.workspace_bytes:
            plan = self._warm_up(inputs, metadata)
        mla_decode(
            inputs.q,
            inputs.kv_cache,
            inputs.block_table,
            inputs.seq_lens,
            bmm1_scale=plan.bmm1_scale,
            bmm2_scale=plan.bmm2_scale,
            out=inputs.out,
            workspace=metadata.effective_workspace,
        )

    def _warm_up(self, inputs: GenerationInputs, metadata: AttentionMetadata) -> _Plan:
        device, dtype = inputs.q.device, inputs.kv_cache.dtype
        require_eager(device, f"PrimsTSFmha of layer {self.attn.layer_idx}")
        if dtype not in self._plans:
            self._plans[dtype] = _Plan(
                _read_scale("mla_bmm1_scale", inputs.bmm1_scale),
                _read_scale("mla_bmm2_scale", inputs.bmm2_scale),
                workspace_size(device),
            )
        plan = self._plans[dtype]
        if metadata.effective_workspace.numel() < plan.workspace_bytes:
            metadata.effective_workspace = torch.empty(
                plan.workspace_bytes, dtype=torch.uint8, device=device
            )
        return plan


def _read_scale(name: str, scale: float | torch.Tensor) -> float:
    # Index 0 is the plain scale. BMM1's index 1 has log2(e) folded in, which the kernel does too.
    value = float(scale[0]) if isinstance(scale, torch.Tensor) else scale
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return value
