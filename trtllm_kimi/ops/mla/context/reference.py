"""The specification of `mla_context`, in plain PyTorch."""

from itertools import pairwise

import torch

from trtllm_kimi.ops.mla.context.call import MlaContextCall

_QUERY_BLOCK = 256  # Scores are formed for this many queries at a time, to keep memory linear.


def mla_context_reference(call: MlaContextCall, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """Attend one context at a time, computing and returning `dtype`. Reads lengths on the host."""
    out = torch.empty_like(call.out, dtype=dtype)
    tokens_per_block, key_dim = call.kv_cache.shape[1], call.key_dim
    spans = zip(pairwise(call.cu_seqlens.tolist()), call.cu_kv_lens.diff().tolist(), strict=True)
    for pages, ((first, stop), length) in zip(call.block_table, spans, strict=True):
        position = torch.arange(length, device=out.device)
        rows = call.kv_cache[
            pages[position // tokens_per_block].long(), position % tokens_per_block
        ]
        latent, rope = (rows.to(dtype) * call.kv_scale).split([call.latent_dim, call.rope_dim], -1)
        expanded = latent @ call.kv_b_weight.to(dtype).mT  # [H, length, K + V]
        keys = torch.cat([expanded[..., :key_dim], rope.expand(len(expanded), -1, -1)], -1)
        for start in range(first, stop, _QUERY_BLOCK):
            block = slice(start, min(start + _QUERY_BLOCK, stop))
            own_position = position[length - stop + block.start : length - stop + block.stop]
            scores = call.q[block].to(dtype).transpose(0, 1) @ keys.mT * call.softmax_scale
            scores.masked_fill_(position > own_position[:, None], -torch.inf)
            out[block] = (scores.softmax(-1) @ expanded[..., key_dim:]).transpose(0, 1)
    return out
