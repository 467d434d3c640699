"""The launcher of the portable `mla_context`.

The rows of all contexts, laid end to end, are taken a window at a time: gathered, expanded by one
GEMM, and attended to. A query whose rows span windows carries its result in fp32. Memory thus
depends on the step's tokens, and not on how much is cached.
"""

from typing import NamedTuple

import torch

from trtllm_kimi.ops.mla.context.call import MlaContextCall
from trtllm_kimi.ops.mla.context.triton.kernels import mla_context_kernel, mla_gather_kernel
from trtllm_kimi.ops.runtime.tiers import capability

MIN_WINDOW = 8192
# Heads that run side by side: enough to fill the GPU with the longest tiles first, and few enough
# that the tiles of one head meet in the L2 cache.
_MAX_HEAD_GROUP = 12


class Tiling(NamedTuple):
    block_m: int  # Queries a program.
    block_n: int  # Rows a step.
    num_warps: int
    num_stages: int


def choose_tiling(dtype: torch.dtype, device: torch.device) -> Tiling:
    """Return a tiling that fits shared memory. Hopper's tile was the fastest of four timed."""
    if dtype == torch.float32:
        return Tiling(32, 16, 4, 1)
    if capability(device)[0] in (9, 10):
        return Tiling(128, 64, 8, 3)
    return Tiling(64, 32, 4, 2)


def run(call: MlaContextCall) -> None:
    """Launch a gather, a GEMM and an attention kernel for each window."""
    q, kv_cache, table, out = call.q, call.kv_cache, call.block_table, call.out
    (tokens, heads, value_dim), contexts = out.shape, len(table)
    weight = call.kv_b_weight.flatten(0, 1)
    tiling = choose_tiling(q.dtype, q.device)
    group = max(size for size in range(1, _MAX_HEAD_GROUP + 1) if heads % size == 0)
    grid = (group * (tokens // tiling.block_m + contexts), heads // group)

    window = max(tokens, MIN_WINDOW)
    rows, expanded = q.new_empty(window, kv_cache.shape[2]), q.new_empty(window, len(weight))
    carry = torch.empty_like(out, dtype=torch.float32)
    carry_log_weight = carry.new_empty(tokens, heads)
    for start in range(0, call.total_kv_len, window):
        count = min(window, call.total_kv_len - start)
        mla_gather_kernel[(count,)](
            kv_cache, table, call.cu_kv_lens, rows, call.kv_scale, start, contexts,
            len(kv_cache) - 1, kv_cache.stride(0), table.stride(0),
            LATENT=call.latent_dim, ROPE=call.rope_dim, PAGE=kv_cache.shape[1], num_warps=1,
        )  # fmt: skip
        torch.mm(rows[:count, : call.latent_dim], weight.T, out=expanded[:count])
        mla_context_kernel[grid](
            q, rows, expanded, call.cu_seqlens, call.cu_kv_lens, carry, carry_log_weight, out,
            call.softmax_scale, start, count, contexts, group,
            H=heads, K=call.key_dim, V=value_dim, LATENT=call.latent_dim, ROPE=call.rope_dim,
            BLOCK_M=tiling.block_m, BLOCK_N=tiling.block_n,
            num_warps=tiling.num_warps, num_stages=tiling.num_stages,
        )  # fmt: skip
