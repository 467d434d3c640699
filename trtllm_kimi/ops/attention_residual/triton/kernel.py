"""The Triton kernel for the attention residual. A program reads each of a token's rows once."""

import triton
import triton.language as tl

from trtllm_kimi.ops.attention_residual.call import ResidualCall

COLUMNS_A_WARP, MOST_WARPS = 1024, 16


@triton.jit
def _score(row: tl.tensor, query: tl.tensor, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    product, squares = tl.split(tl.sum(tl.join(row * query, row * row), 0))  # One reduction.
    return product * tl.rsqrt(squares / D + eps)


@triton.jit(do_not_specialize=["num_blocks", "block_stride"])
def _attention_residual_kernel(
    hidden_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    proj_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    output_norm_ptr: tl.tensor,
    out_ptr: tl.tensor,
    hidden_stride: tl.tensor,
    token_stride: tl.tensor,
    out_stride: tl.tensor,
    block_stride: tl.int64,
    num_blocks: tl.tensor,
    eps: tl.tensor,
    output_eps: tl.tensor,
    D: tl.constexpr,
    COLUMNS: tl.constexpr,
    STRIDE_UNIT: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, COLUMNS)
    mask = columns < D
    rows_ptr = blocks_ptr + token * token_stride + columns
    # Each row is asked for one step early, so that its latency hides behind a reduction.
    ahead = tl.load(rows_ptr, mask & (num_blocks > 0), other=0.0)
    query = tl.load(proj_ptr + columns, mask, other=0.0).to(tl.float32)
    query *= tl.load(norm_ptr + columns, mask, other=0.0).to(tl.float32)

    # An online softmax: `mixed` and `total` are scaled by exp(-largest).
    mixed = tl.load(hidden_ptr + token * hidden_stride + columns, mask, other=0.0).to(tl.float32)
    largest, total = _score(mixed, query, eps, D), 1.0
    for block in range(1, num_blocks + 1):
        row = ahead.to(tl.float32)
        offset = block * block_stride * STRIDE_UNIT
        ahead = tl.load(rows_ptr + offset, mask & (block < num_blocks), other=0.0)
        score = _score(row, query, eps, D)
        new_largest = tl.maximum(largest, score)
        kept, weight = tl.exp(largest - new_largest), tl.exp(score - new_largest)
        mixed = mixed * kept + row * weight
        largest, total = new_largest, total * kept + weight
    mixed *= 1 / total

    if output_norm_ptr is not None:
        mixed *= tl.rsqrt(tl.sum(mixed * mixed) / D + output_eps)
        mixed *= tl.load(output_norm_ptr + columns, mask, other=0.0).to(tl.float32)
    tl.store(out_ptr + token * out_stride + columns, mixed, mask)


def launch(call: ResidualCall) -> None:
    """Launch the kernel on checked arguments."""
    hidden, blocks, out = call.hidden, call.blocks, call.out
    tokens, width = hidden.shape
    columns = triton.next_power_of_2(width)
    # The block stride is often tokens * width. Left to Triton, its alignment and its 32 or 64 bits
    # would be builds that depend on the token count.
    unit = 16 if width % 16 == blocks.stride(0) % 16 == 0 else 1
    _attention_residual_kernel[(tokens,)](
        hidden, blocks, call.proj_weight, call.norm_weight, call.output_norm_weight, out,
        hidden.stride(0), blocks.stride(1), out.stride(0), blocks.stride(0) // unit,
        blocks.shape[0], call.eps, call.output_norm_eps, width, columns, unit,
        num_warps=min(MOST_WARPS, max(1, columns // COLUMNS_A_WARP)),
    )  # fmt: skip
