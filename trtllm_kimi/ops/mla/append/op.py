"""The contract of `mla_append`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.mla.append.call import MlaAppendCall
from trtllm_kimi.ops.mla.append.reference import mla_append_reference
from trtllm_kimi.ops.mla.latent import FP8, check_cache, triton_refusal
from trtllm_kimi.ops.runtime import Reference, Triton, op
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_float, check_positive, check_tensor


def _triton_refusal(call: MlaAppendCall) -> str | None:
    rows = call.kv_cache if call.quant_q is None else call.quant_q
    return triton_refusal(rows, len(call.norm_weight))


@op(
    Triton("trtllm_kimi.ops.mla.append.triton.kernel:run", _triton_refusal),
    Reference(mla_append_reference),
    writes=("kv_cache", "q", "quant_q"),
)
def mla_append(
    latent: torch.Tensor,
    norm_weight: torch.Tensor,
    kv_cache: torch.Tensor,
    cache_rows: torch.Tensor,
    *,
    eps: float,
    scale: float = 1.0,
    q: torch.Tensor | None = None,
    q_rope: torch.Tensor | None = None,
    quant_q: torch.Tensor | None = None,
) -> MlaAppendCall:
    """Write a step's rows to the cache and prepare its decode queries, in one launch.

    Quantizing divides by `scale` and saturates at +-448, so only a NaN becomes a NaN.

    Args:
        latent: `[T, W]`, raw, with any token stride. The first L columns are RMS-normed.
        norm_weight: `[L]`.
        kv_cache: `[pages, tokens_per_block, W]`, in E4M3 or the dtype of `latent`.
        cache_rows: int32 `[T]`: `page * tokens_per_block + row`. A token whose entry is negative
            or past the pool is padding, and is not written.
        eps: The norm's epsilon.
        scale: The dequantization scale of an E4M3 cache and of `quant_q`. Otherwise unused.
        q: Contiguous `[G, H, W]` absorbed queries, whose last W - L columns are filled in here.
        q_rope: `[G, H, W - L]`, with any token and head strides: those columns.
        quant_q: Contiguous E4M3 `[G, H, W]`, which receives the finished `q`, quantized.
    """
    check_tensor("latent", latent, ("T", "W"), FLOAT_DTYPES, dense_from=1)
    device, dtype = latent.device, (latent.dtype,)
    check_tensor("norm_weight", norm_weight, ("L",), FLOAT_DTYPES, device, dense_from=0)
    check_cache(kv_cache, device, latent.dtype)
    width, latent_dim = kv_cache.shape[2], norm_weight.shape[0]
    check_tensor("latent", latent, ("T", width), dtype)
    if not 0 < latent_dim <= width:
        raise ValueError(f"norm_weight must have 1 to {width} entries, got {latent_dim}")
    check_tensor("cache_rows", cache_rows, latent.shape[:1], (torch.int32,), device, dense_from=0)
    eps, scale = check_float("eps", eps), check_positive("scale", scale)
    if eps < 0:
        raise ValueError(f"eps must not be negative, got {eps}")
    if q is not None and q_rope is not None:
        check_tensor("q", q, ("G", "H", width), dtype, device, dense_from=0)
        rope_shape = (*q.shape[:2], width - latent_dim)
        check_tensor("q_rope", q_rope, rope_shape, dtype, device, dense_from=2)
        if quant_q is not None:
            check_tensor("quant_q", quant_q, q.shape, (FP8,), device, dense_from=0)
    elif not (q is None and q_rope is None and quant_q is None):
        raise ValueError("q and q_rope must be given together, and quant_q needs both")
    return MlaAppendCall(latent, norm_weight, kv_cache, cache_rows, q, q_rope, quant_q, eps, scale)
