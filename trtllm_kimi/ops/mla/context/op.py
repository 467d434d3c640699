"""The contract of `mla_context`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.mla.context.call import MlaContextCall
from trtllm_kimi.ops.mla.context.reference import mla_context_reference
from trtllm_kimi.ops.mla.latent import FP8, check_cache, triton_refusal
from trtllm_kimi.ops.runtime import Reference, Triton, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_int, check_positive, check_tensor

_PORTABLE_HEAD_DIMS = (16, 32, 64, 128)


def _portable_refusal(call: MlaContextCall) -> str | None:
    dims = (call.key_dim, call.out.shape[2])
    if not set(dims).issubset(_PORTABLE_HEAD_DIMS):
        return f"key and value sizes must be in {_PORTABLE_HEAD_DIMS}, got {dims}"
    return triton_refusal(call.kv_cache, call.latent_dim)


@op(
    Triton("trtllm_kimi.ops.mla.context.triton.launch:run", _portable_refusal),
    Reference(lambda call: call.out.copy_(mla_context_reference(call))),
    writes=("out",),
    empty=lambda call: not call.out.numel(),
)
def mla_context(
    q: torch.Tensor,
    kv_b_weight: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    cu_seqlens: torch.Tensor,
    cu_kv_lens: torch.Tensor,
    *,
    total_kv_len: int,
    softmax_scale: float,
    kv_scale: float = 1.0,
    out: torch.Tensor,
) -> MlaContextCall:
    """Attend causally from each context's new tokens to its cached rows, which include them.

    Rows are expanded to each head's key and value, which costs a third of the absorbed form's
    arithmetic. New rows are read from the cache like old ones, so the result does not depend on
    how a prompt was cut into steps.

    Args:
        q: Contiguous `[T, H, K + R]`: the packed new tokens of N contexts.
        kv_b_weight: Contiguous `[H, K + V, L]`, which expands a row's first L columns to
            keys and values.
        kv_cache: `[pages, tokens_per_block, L + R]`, in E4M3 or the dtype of `q`.
        block_table: int32 `[N, max_blocks]`, with any row stride.
        cu_seqlens: int32 `[N + 1]`: the running sum of new tokens, from 0 to T.
        cu_kv_lens: int32 `[N + 1]`: the running sum of cached plus new tokens.
        total_kv_len: The last entry of `cu_kv_lens`, on the host.
        softmax_scale: Multiplies the scores. Positive.
        kv_scale: The dequantization scale of an E4M3 cache. Otherwise unused.
        out: Contiguous `[T, H, V]`.
    """
    check_tensor("q", q, ("T", "H", "K + R"), FLOAT_DTYPES, dense_from=0)
    device, dtype, int32 = q.device, (q.dtype,), (torch.int32,)
    check_cache(kv_cache, device, q.dtype)
    check_tensor("kv_b_weight", kv_b_weight, ("H", "K + V", "L"), dtype, device, dense_from=0)
    width, latent_dim = kv_cache.shape[2], kv_b_weight.shape[2]
    if not 0 < latent_dim <= width:
        raise ValueError(f"kv_b_weight must have 1 to {width} columns, got {latent_dim}")
    if q.shape[2] < (rope_dim := width - latent_dim):
        raise ValueError(f"q must have at least {rope_dim} columns, got {q.shape[2]}")
    check_tensor("out", out, (*q.shape[:2], "V"), dtype, device, dense_from=0)
    weight_shape = (q.shape[1], q.shape[2] - rope_dim + out.shape[2], latent_dim)
    check_tensor("kv_b_weight", kv_b_weight, weight_shape, dtype)
    check_tensor("block_table", block_table, ("N", "max_blocks"), int32, device, dense_from=1)
    for name, sums in (("cu_seqlens", cu_seqlens), ("cu_kv_lens", cu_kv_lens)):
        check_tensor(name, sums, (len(block_table) + 1,), int32, device, dense_from=0)
    check_apart(out, ("q", "kv_cache"), (q, kv_cache))
    softmax_scale = check_positive("softmax_scale", softmax_scale)
    kv_scale = check_positive("kv_scale", kv_scale) if kv_cache.dtype == FP8 else 1.0
    total_kv_len = check_int("total_kv_len", total_kv_len)
    capacity = block_table.numel() * kv_cache.shape[1]
    if not len(q) <= total_kv_len <= capacity:
        raise ValueError(f"total_kv_len must be in [{len(q)}, {capacity}], got {total_kv_len}")
    return MlaContextCall(
        q, kv_b_weight, kv_cache, block_table, cu_seqlens, cu_kv_lens, out,
        total_kv_len, softmax_scale, kv_scale,
    )  # fmt: skip
