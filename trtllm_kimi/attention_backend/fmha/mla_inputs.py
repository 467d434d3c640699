"""What both libraries need of an MLA call: which features it asks for, and its checked buffers."""

from typing import NamedTuple

import torch

from trtllm_kimi.attention_backend.fmha.interface import AttentionForwardArgs, AttentionLayer
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.ops.mla.latent import FP8
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_tensor


class GenerationInputs(NamedTuple):
    """Views of a generation call's buffers, as `mla_decode` takes them."""

    q: torch.Tensor  # [B, Q, H, L + R], of the cache's dtype
    kv_cache: torch.Tensor
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    bmm1_scale: float | torch.Tensor  # Device tensors for an E4M3 cache.
    bmm2_scale: float | torch.Tensor
    value_width: int  # L
    out: torch.Tensor  # [B, Q, H, L]


def dense_mla_refusal(
    attn: AttentionLayer, has_kv: bool, metadata: AttentionMetadata, args: AttentionForwardArgs
) -> str | None:
    """Say how a call differs from dense, causal MLA with unquantized output, if it does."""
    if not attn.is_mla_enable:
        return "the layer is not MLA"
    if attn.sparse_params is not None:
        return "sparse attention is not supported"
    if has_kv:
        return "k and v must be None: keys and values come from the latent cache"
    scaled = args.out_scale is not None or args.output_sf is not None
    if scaled or args.output.dtype not in FLOAT_DTYPES:
        return "quantized output is not supported"
    if metadata.is_spec_dec_tree or args.attention_mask_data is not None:
        return "tree and custom masks are not supported, only causal chains"
    return None


def view_quantized_query(buffer: torch.Tensor | None, q: torch.Tensor) -> torch.Tensor:
    """View the start of `quant_q_buffer` as an E4M3 tensor shaped like `q`, without a copy."""
    if buffer is None:
        raise ValueError("an FP8 cache needs the quant_q_buffer that preprocessing made")
    check_tensor("quant_q_buffer", buffer, buffer.shape, (torch.uint8, FP8), q.device, dense_from=0)
    if buffer.numel() < q.numel():
        raise ValueError(f"quant_q_buffer must hold {q.numel()} bytes, got {buffer.numel()}")
    return buffer.view(-1)[: q.numel()].view(FP8).view(q.shape)


def generation_inputs(
    attn: AttentionLayer, q: torch.Tensor, metadata: AttentionMetadata, args: AttentionForwardArgs
) -> GenerationInputs:
    """Check a generation call's buffers, without reading them."""
    batch, queries, heads = metadata.num_generations, metadata.generation_seq_len_q, attn.num_heads
    latent_dim, width = attn.kv_lora_rank, attn.kv_lora_rank + attn.qk_rope_head_dim
    check_tensor("q", q, (batch * queries, heads * width), FLOAT_DTYPES, dense_from=0)
    out_shape = (batch * queries, heads * latent_dim)
    check_tensor("output", args.output, out_shape, (q.dtype,), q.device, dense_from=0)
    kv_cache = metadata.kv_cache_manager.get_buffers(attn.layer_idx)
    bmm1_scale: float | torch.Tensor = attn.softmax_scale
    bmm2_scale: float | torch.Tensor = 1.0
    if kv_cache.dtype == FP8:
        q = view_quantized_query(args.quant_q_buffer, q)
        bmm1_scale = _checked_scale("mla_bmm1_scale", args.mla_bmm1_scale, q.device)
        bmm2_scale = _checked_scale("mla_bmm2_scale", args.mla_bmm2_scale, q.device)
    requests = slice(metadata.num_contexts, metadata.num_contexts + batch)
    return GenerationInputs(
        q.view(batch, queries, heads, width),
        kv_cache,
        metadata.kv_cache_block_offsets[0, requests, 0],
        metadata.kv_lens_cuda_runtime[requests],
        bmm1_scale,
        bmm2_scale,
        latent_dim,
        args.output.view(batch, queries, heads, latent_dim),
    )


def _checked_scale(name: str, scale: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    if scale is None or scale.numel() == 0:
        raise ValueError(f"an FP8 cache needs the {name} that preprocessing made")
    check_tensor(name, scale, ("n",), (torch.float32,), device)
    return scale
