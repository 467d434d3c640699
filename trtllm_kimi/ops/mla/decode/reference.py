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
    *,
    cu_seqlens: torch.Tensor | None = None,
    max_query_len: int | None = None,
    value_width: int = LATENT_DIM,
    lse: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attend one request at a time, computing and returning `dtype`, and fill in `lse`.

    On a GPU the lengths stay on the device, so that a graph can hold the call. Each request then
    costs `max_query_len` queries and the table's whole capacity.
    """
    device, (pages, tokens_per_block, _) = q.device, kv_cache.shape
    capacity = block_table.shape[1] * tokens_per_block
    bmm1_scale, bmm2_scale = (
        s.reshape(-1)[0] if isinstance(s, torch.Tensor) else s for s in (bmm1_scale, bmm2_scale)
    )
    packed = q.flatten(0, -3).to(dtype)
    tokens, heads, _ = packed.shape
    if cu_seqlens is None or max_query_len is None:
        max_query_len = q.shape[1] if q.dim() == 4 else 1
        cu_seqlens = max_query_len * torch.arange(len(q) + 1, device=device)
    bounds = cu_seqlens.long().clamp(0, tokens)
    # The last token of these takes the results of queries that do not exist.
    out = packed.new_zeros(tokens + 1, heads, value_width)
    log_sums = packed.new_full((tokens + 1, heads), -torch.inf)
    for table, length, first, stop in zip(
        block_table, seq_lens.clamp(0, capacity), bounds[:-1], bounds[1:], strict=True
    ):
        position = torch.arange(int(length) if q.is_cpu else capacity, device=device)
        page = table[position // tokens_per_block].clamp(0, pages - 1)
        rows = kv_cache[page.long(), position % tokens_per_block].to(dtype)
        # Selected away, not multiplied by zero: rows past the end may hold NaN.
        rows = torch.where((position < length)[:, None], rows, 0)
        queries = max(int(stop - first), 0) if q.is_cpu else max_query_len
        token = first + torch.arange(queries, device=device)
        visible = (position <= (length - stop + token)[:, None])[:, None]  # [queries, 1, rows]
        scores = packed[token.clamp(max=tokens - 1)] @ rows.T * bmm1_scale
        scores = torch.where(visible, scores, -torch.inf)
        weights = torch.where(visible, scores.softmax(-1), 0)
        token = torch.where(token < stop, token, tokens)
        out[token] = weights @ rows[:, :value_width] * bmm2_scale
        log_sums[token] = scores.logsumexp(-1)
    if lse is not None:
        lse.copy_(log_sums[:-1].view(lse.shape))
    return out[:-1].view(*q.shape[:-1], value_width)
