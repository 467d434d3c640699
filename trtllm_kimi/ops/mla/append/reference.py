"""The specification of `mla_append`, in plain PyTorch."""

import torch

from trtllm_kimi.ops.mla.append.call import MlaAppendCall
from trtllm_kimi.ops.mla.latent import FP8, FP8_MAX


def quantize(x: torch.Tensor, scale: float) -> torch.Tensor:
    """Round `x / scale` to E4M3. A plain cast would turn what is out of range into NaN."""
    return (x.float() * (1 / scale)).clamp(-FP8_MAX, FP8_MAX).to(FP8)


def mla_append_reference(call: MlaAppendCall) -> None:
    """Do what `mla_append` documents, in float32."""
    latent, norm_weight, kv_cache, cache_rows, q, q_rope, quant_q, eps, scale = call
    latent_dim = len(norm_weight)
    compressed, rope = latent[:, :latent_dim].float(), latent[:, latent_dim:].float()
    normed = compressed * torch.rsqrt(compressed.square().mean(-1, keepdim=True) + eps)
    rows = torch.cat([normed * norm_weight.float(), rope], -1)
    rows = quantize(rows, scale) if kv_cache.dtype == FP8 else rows.to(kv_cache.dtype)
    if len(rows):
        _scatter(kv_cache.view(torch.uint8), cache_rows.long(), rows.view(torch.uint8))
    if q is not None and q_rope is not None:
        q[..., latent_dim:] = q_rope
        if quant_q is not None:
            quant_q.copy_(quantize(q, scale))


def _scatter(pool: torch.Tensor, targets: torch.Tensor, rows: torch.Tensor) -> None:
    """Write the rows whose targets are in the pool, with static shapes so that graphs can."""
    pages, tokens_per_block, _ = pool.shape
    real = (targets >= 0) & (targets < pages * tokens_per_block)
    # Padding repeats one real write or, if there is none, writes row 0 back to itself.
    source = torch.where(real, torch.arange(len(real), device=real.device), real.int().argmax())
    targets = torch.where(real[source], targets[source], 0)
    rows = torch.where(real[source, None], rows[source], pool[0, 0])
    pool[targets // tokens_per_block, targets % tokens_per_block] = rows
