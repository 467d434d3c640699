"""The launcher of the portable `mla_decode`. schedule.py defines the terms used here."""

import torch

from trtllm_kimi.ops.mla.decode.call import MlaDecodeCall, workspace_size
from trtllm_kimi.ops.mla.decode.triton.kernels import mla_decode_kernel, mla_merge_kernel
from trtllm_kimi.ops.mla.decode.tuning import MERGE_TILING, choose_tiling
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count


def run(call: MlaDecodeCall) -> None:
    """Launch the attention kernel, and the merge if items can be split."""
    q, kv_cache, out, heads = call.q, call.kv_cache, call.out, call.heads
    (pages, tokens_per_block, width), value_width = kv_cache.shape, out.shape[-1]
    tiling = choose_tiling(call.max_query_len * heads, kv_cache.dtype, q.device)
    # A ragged batch's items are no wider than its shortest chain needs, so that no program idles.
    item_rows = call.max_query_len * heads
    if call.cu_seqlens is not None:
        item_rows = min(item_rows, -(-heads // tiling.block_m) * tiling.block_m)
    row_tiles = -(-item_rows // tiling.block_m)
    splits = max(multiprocessor_count(q.device) * tiling.programs_per_sm // row_tiles, 1)

    if (workspace := call.checked_workspace()) is None:
        workspace = q.new_empty(workspace_size(q.device), dtype=torch.uint8)
    # fp32 [splits, 2, item_rows, value_width], then the same without that. One split uses neither.
    partials = workspace[: workspace.numel() // 4 * 4].view(torch.float32)
    log_sums = partials[2 * splits * item_rows * value_width if splits > 1 else 0 :]
    # A flag and not None, so that asking for `lse` compiles nothing.
    lse, has_lse = (partials, 0) if call.lse is None else (call.lse, 1)
    common = (
        call.seq_lens, call.cu_seqlens, len(call.seq_lens), call.tokens, heads, call.capacity,
        item_rows, splits, out, lse, has_lse, partials, log_sums,
    )  # fmt: skip
    mla_decode_kernel[row_tiles, splits](
        *common, q, kv_cache, call.block_table, call.bmm1_scale, call.bmm2_scale,
        kv_cache.stride(0), call.block_table.stride(0), pages - 1,
        LATENT=value_width, ROPE=width - value_width, PAGE=tokens_per_block,
        BLOCK_M=tiling.block_m, BLOCK_N=tiling.block_n,
        BMM1_IS_POINTER=isinstance(call.bmm1_scale, torch.Tensor),
        BMM2_IS_POINTER=isinstance(call.bmm2_scale, torch.Tensor),
        TRANSPOSED=tiling.transposed,
        num_warps=tiling.num_warps, num_stages=tiling.num_stages,
    )  # fmt: skip
    if splits > 1 and len(call.seq_lens):
        items = call.most_items(item_rows)
        merge = MERGE_TILING.choose(items=items, splits=splits)
        columns = min(merge.columns, value_width)
        mla_merge_kernel[items, -(-item_rows // merge.rows), value_width // columns](
            *common, LATENT=value_width, BLOCK_N=tiling.block_n,
            PARTS=merge.parts, ROWS=merge.rows, COLUMNS=columns,
        )  # fmt: skip
