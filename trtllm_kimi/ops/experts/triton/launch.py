"""The portable tier: PyTorch sorts the pairs, and Triton does the rest."""

import torch

from trtllm_kimi.ops.experts import tuning
from trtllm_kimi.ops.experts.call import ExpertsCall
from trtllm_kimi.ops.experts.triton.kernels import product_kernel, sum_kernel

_SUM_COLUMNS = 1024


def run(call: ExpertsCall) -> None:
    x, experts, out = call.x, call.experts, call.out
    count, hidden, width = experts.num_experts, experts.hidden_size, experts.intermediate_size
    tokens, top_k = call.expert_ids.shape
    pairs = tokens * top_k
    rows = tuning.TRITON_TILE_ROWS.choose(rows_per_expert=call.expected_pairs() / count)
    most_tiles = min(count + pairs // rows, pairs)

    ids = call.local_ids().flatten().contiguous()
    ordered, order = ids.sort()
    row_starts = torch.searchsorted(ordered, torch.arange(count + 1, device=x.device))
    tile_ends = ((row_starts.diff() + rows - 1) // rows).cumsum(0)
    tiles = torch.arange(most_tiles, device=x.device)
    tile_experts = torch.searchsorted(tile_ends, tiles, right=True)

    # An expert's own results need not fit fp16 for their weighted sum to.
    dtype = torch.bfloat16 if x.dtype == torch.bfloat16 else torch.float32
    inner, outer = (x.new_empty(pairs, size, dtype=dtype) for size in (width, hidden))
    for source, weights, exponents, target, pairs_per_input, epilogue in (
        (x, experts.gate_up, experts.gate_up_exponents, inner, top_k, call.activation),
        (inner, experts.down, experts.down_exponents, outer, 1, "down"),
    ):
        panels = weights.shape[1]
        product_kernel[(most_tiles * panels,)](
            source, weights, exponents, target, order, tile_experts, tile_ends, row_starts,
            source.stride(0), count, call.situ_beta, call.situ_linear_beta,
            pairs_per_input, source.shape[1], target.shape[1], panels, epilogue, rows, num_stages=2,
        )  # fmt: skip
    sum_kernel[(tokens, -(-hidden // _SUM_COLUMNS))](
        outer, ids, call.expert_weights, out, *call.expert_weights.stride(), out.stride(0), count,
        top_k, hidden, _SUM_COLUMNS,
    )  # fmt: skip
