"""The specification of `mla_decode`, in plain PyTorch."""

import torch

from trtllm_kimi.ops.mla.latent import LATENT_DIM


def mla_decode_reference(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    bmm1_scale: float | torch.Tensor,
    bmm2_scale: float | torch.Tensor = 1.0,
    dtype: torch.dtype = torch.float32,
) -> torch.Tensor:
    """Attend one request at a time, computing and returning `dtype`.

    `q` is `[B, Q, H, 576]` and the result `[B, Q, H, 512]`. On a GPU the lengths stay on the
    device, so that a graph can hold the call, and each request costs the table's whole capacity.
    """
    pages, tokens_per_block, _ = kv_cache.shape
    capacity = block_table.shape[1] * tokens_per_block
    drafts_after = torch.arange(q.shape[1] - 1, -1, -1, device=q.device)
    bmm1_scale, bmm2_scale = (
        s.reshape(-1)[0] if isinstance(s, torch.Tensor) else s for s in (bmm1_scale, bmm2_scale)
    )
    out = q.new_empty((*q.shape[:-1], LATENT_DIM), dtype=dtype)
    for request, length in enumerate(seq_lens.clamp(0, capacity)):
        position = torch.arange(int(length) if q.is_cpu else capacity, device=q.device)
        page = block_table[request, position // tokens_per_block].clamp(0, pages - 1)
        rows = kv_cache[page.long(), position % tokens_per_block].to(dtype)
        # Selected away, not multiplied by zero: rows past the end may hold NaN.
        rows = torch.where((position < length)[:, None], rows, 0)
        visible = (position < (length - drafts_after)[:, None])[:, None]  # [Q, 1, rows]
        scores = torch.where(visible, q[request].to(dtype) @ rows.T * bmm1_scale, -torch.inf)
        weights = torch.where(visible, scores.softmax(-1), 0)
        out[request] = weights @ rows[:, :LATENT_DIM] * bmm2_scale
    return out
