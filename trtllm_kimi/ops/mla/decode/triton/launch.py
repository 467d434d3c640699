"""The launcher of the portable `mla_decode`."""

import torch

from trtllm_kimi.ops.mla.decode.call import MlaDecodeCall, workspace_size
from trtllm_kimi.ops.mla.decode.triton.kernels import mla_decode_kernel, mla_merge_kernel
from trtllm_kimi.ops.mla.decode.tuning import MERGE_TILING, choose_tiling
from trtllm_kimi.ops.mla.latent import LATENT_DIM
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count


def run(call: MlaDecodeCall) -> None:
    """Launch the attention kernel, and the merge if requests can be split."""
    q, kv_cache, block_table, seq_lens, bmm1_scale, bmm2_scale, out, workspace = call.as_chains()
    if workspace is None:
        workspace = q.new_empty(workspace_size(q.device), dtype=torch.uint8)
    batch, queries, heads, _ = q.shape
    pages, tokens_per_block, _ = kv_cache.shape
    rows, capacity = queries * heads, block_table.shape[1] * tokens_per_block
    tiling = choose_tiling(rows, kv_cache.dtype, q.device)
    row_tiles = -(-rows // tiling.block_m)
    splits = max(multiprocessor_count(q.device) * tiling.programs_per_sm // row_tiles, 1)

    # fp32 [splits, 2, rows, 512], then [splits, 2, rows]. A single split uses neither.
    slots = 2 * splits * rows if splits > 1 else 0
    partials = workspace[: workspace.numel() // 4 * 4].view(torch.float32)
    log_weights = partials[slots * LATENT_DIM :]
    mla_decode_kernel[row_tiles, splits](
        q, kv_cache, block_table, seq_lens, bmm1_scale, bmm2_scale, out, partials, log_weights,
        batch, rows, heads, splits, capacity, kv_cache.stride(0), block_table.stride(0), pages - 1,
        PAGE=tokens_per_block, BLOCK_M=tiling.block_m, BLOCK_N=tiling.block_n,
        BMM1_IS_POINTER=isinstance(bmm1_scale, torch.Tensor),
        BMM2_IS_POINTER=isinstance(bmm2_scale, torch.Tensor),
        TRANSPOSED=tiling.transposed,
        num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip
    if splits > 1:
        merge = MERGE_TILING.choose(batch=batch, splits=splits)
        mla_merge_kernel[batch, -(-rows // merge.rows), LATENT_DIM // merge.columns](
            partials, log_weights, seq_lens, out, batch, rows, splits, capacity,
            BLOCK_N=tiling.block_n, PARTS=merge.parts, ROWS=merge.rows, COLUMNS=merge.columns,
        )  # fmt: skip
