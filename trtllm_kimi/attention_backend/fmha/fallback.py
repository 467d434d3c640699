"""The library of last resort, which takes everything that the MLA module can ask."""

import torch

from trtllm_kimi.attention_backend.fmha.interface import (
    AttentionForwardArgs,
    AttentionInputType,
    Fmha,
)
from trtllm_kimi.attention_backend.fmha.mla_inputs import dense_mla_refusal, generation_inputs
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.ops.mla.context import mla_context
from trtllm_kimi.ops.mla.decode import mla_decode


class FallbackFmha(Fmha):
    """Contexts, and generations of any shape.

    It keeps no plan: scales are read on the device in each call, and scratch is allocated for it.
    """

    def refusal(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> str | None:
        return dense_mla_refusal(self.attn, k is not None or v is not None, metadata, forward_args)

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> None:
        if forward_args.attention_input_type is AttentionInputType.context_only:
            self._run_contexts(q, metadata, forward_args)
        else:
            mla_decode(**generation_inputs(self.attn, q, metadata, forward_args)._asdict())

    def _run_contexts(
        self, q: torch.Tensor, metadata: AttentionMetadata, args: AttentionForwardArgs
    ) -> None:
        attn, contexts, tokens = self.attn, metadata.num_contexts, metadata.num_ctx_tokens
        if args.kv_b_proj is None:
            raise ValueError("a context call needs kv_b_proj")
        if len(q) != tokens:
            raise ValueError(f"q must hold the step's {tokens} context tokens, got {len(q)}")
        mla_context(
            q.unflatten(1, (attn.num_heads, -1)),
            args.kv_b_proj,
            metadata.kv_cache_manager.get_buffers(attn.layer_idx),
            metadata.kv_cache_block_offsets[0, :contexts, 0],
            metadata.ctx_cu_seqlens,
            metadata.ctx_cu_kv_lens,
            total_kv_len=tokens + sum(metadata.num_cached_tokens[:contexts]),
            softmax_scale=attn.softmax_scale,
            kv_scale=attn.kv_cache_scale,
            out=args.output.unflatten(1, (attn.num_heads, -1)),
        )
