"""The portable `mla_append`: a program for each cache row, and one for each query."""

import triton
import triton.language as tl

from trtllm_kimi.ops.mla.append.call import MlaAppendCall
from trtllm_kimi.ops.mla.latent_triton import FP8_MAX


@triton.jit
def _round_to_e4m3(x: tl.tensor) -> tl.tensor:
    """Saturate and round in fp32, which leaves the cast exact: the interpreter's own misrounds."""
    x = tl.clamp(x, -FP8_MAX, FP8_MAX, tl.PropagateNan.ALL)
    binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    # The last place of this number is E4M3's spacing around x, so adding it rounds to even there.
    shifter = tl.maximum(binade, 2.0**-6) * (1.5 * 2.0**20)
    return (x + shifter) - shifter


@triton.jit
def _store_row(
    p_row: tl.tensor, latent: tl.tensor, rope: tl.tensor, inverse_scale: tl.tensor
) -> None:
    if p_row.dtype.element_ty.is_fp8():
        latent, rope = _round_to_e4m3(latent * inverse_scale), _round_to_e4m3(rope * inverse_scale)
    tl.store(p_row + tl.arange(0, latent.shape[0]), latent)
    tl.store(p_row + latent.shape[0] + tl.arange(0, rope.shape[0]), rope)


@triton.jit(
    do_not_specialize=["tokens", "heads", "pages"], do_not_specialize_on_alignment=["cache_rows"]
)
def mla_append_kernel(
    latent: tl.tensor, norm_weight: tl.tensor, kv_cache: tl.tensor, cache_rows: tl.tensor,
    q: tl.tensor, q_rope: tl.tensor, quant_q: tl.tensor, eps: tl.tensor, inverse_scale: tl.tensor,
    tokens: tl.tensor, heads: tl.tensor, pages: tl.tensor, latent_stride: tl.tensor,
    page_stride: tl.tensor, rope_token_stride: tl.tensor, rope_head_stride: tl.tensor,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """The first `tokens` programs each append a row. The others each finish one head's query."""
    ROW: tl.constexpr = LATENT + ROPE
    item = tl.program_id(0).to(tl.int64)
    i_latent, i_rope = tl.arange(0, LATENT), tl.arange(0, ROPE)
    if item < tokens:
        target = tl.load(cache_rows + item)
        compressed = tl.load(latent + item * latent_stride + i_latent).to(tl.float32)
        rope = tl.load(latent + item * latent_stride + LATENT + i_rope).to(tl.float32)
        normed = compressed * tl.rsqrt(tl.sum(compressed * compressed) / LATENT + eps)
        normed *= tl.load(norm_weight + i_latent).to(tl.float32)
        if (target >= 0) & (target // PAGE < pages):
            p_row = kv_cache + (target // PAGE).to(tl.int64) * page_stride + target % PAGE * ROW
            _store_row(p_row, normed, rope, inverse_scale)
    elif q is not None:
        query = item - tokens
        p_rope = q_rope + query // heads * rope_token_stride + query % heads * rope_head_stride
        tail = tl.load(p_rope + i_rope)
        if quant_q is not None:
            absorbed = tl.load(q + query * ROW + i_latent).to(tl.float32)
            _store_row(quant_q + query * ROW, absorbed, tail.to(tl.float32), inverse_scale)
        tl.store(q + query * ROW + LATENT + i_rope, tail)


def run(call: MlaAppendCall) -> None:
    """Launch the kernel."""
    latent, norm_weight, kv_cache, cache_rows, q, q_rope, quant_q, eps, scale = call
    tokens, (pages, tokens_per_block, width) = len(latent), kv_cache.shape
    query_tokens, heads = (0, 0) if q is None else q.shape[:2]
    rope_strides = (0, 0) if q_rope is None else q_rope.stride()[:2]
    mla_append_kernel[(tokens + query_tokens * heads,)](
        latent, norm_weight, kv_cache, cache_rows, q, q_rope, quant_q, eps, 1 / scale,
        tokens, heads, pages, latent.stride(0), kv_cache.stride(0), *rope_strides,
        LATENT=len(norm_weight), ROPE=width - len(norm_weight), PAGE=tokens_per_block, num_warps=2,
    )  # fmt: skip
