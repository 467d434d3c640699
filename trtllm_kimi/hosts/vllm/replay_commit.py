"""The commit that follows sampling under `--use-replayssm`. Nothing here imports vLLM.

With prefix caching, a request's state lies in the block of its last scheduled token, rejected or
not. The commit moves it to the block of the last kept token, and if the kept tokens fill a block,
leaves there the state at that block's end. As in `kda_step`, our slots are vLLM's less one.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.step.layer_stack import Layer, LayerStack

_REQUESTS = 128  # a program


@triton.jit(
    do_not_specialize=[
        "sampled_ptr", "blocks_ptr", "blocks_stride", "bounds_ptr", "requests_ptr",
        "table_ptr", "table_stride", "table_width", "computed_ptr", "count",
    ]
)  # fmt: skip
def _plan_commit_kernel(
    sampled_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    blocks_stride: tl.tensor,
    bounds_ptr: tl.tensor,
    requests_ptr: tl.tensor,
    table_ptr: tl.tensor,
    table_stride: tl.tensor,
    table_width: tl.tensor,
    computed_ptr: tl.tensor,
    count: tl.tensor,
    slots_ptr: tl.tensor,
    kept_ptr: tl.tensor,
    routes_ptr: tl.tensor,
    BLOCK_SIZE: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * REQUESTS + tl.arange(0, REQUESTS)
    exists = rows < count
    request = tl.load(requests_ptr + rows, exists, other=0).to(tl.int64)
    block = tl.load(blocks_ptr + rows.to(tl.int64) * blocks_stride, exists, other=0)
    length = tl.load(bounds_ptr + rows + 1, exists) - tl.load(bounds_ptr + rows, exists)
    kept = tl.minimum(tl.load(sampled_ptr + request, exists), length)
    target, snapshot, position = block, 0 * block, 0 * block
    if BLOCK_SIZE is not None:
        computed = tl.load(computed_ptr + request, exists, other=0)
        row_ptr, keeps = table_ptr + request * table_stride, exists & (kept > 0)
        last = tl.minimum((computed + kept - 1) // BLOCK_SIZE, table_width - 1)
        target = tl.load(row_ptr + last, keeps, other=0)
        position = BLOCK_SIZE - computed % BLOCK_SIZE
        snapshot = tl.load(row_ptr + computed // BLOCK_SIZE, keeps & (position <= kept), other=0)
    tl.store(slots_ptr + rows, block - 1, exists)
    tl.store(kept_ptr + rows, kept, exists)
    tl.store(routes_ptr + 3 * rows, target - 1, exists)
    tl.store(routes_ptr + 3 * rows + 1, snapshot - 1, exists)
    tl.store(routes_ptr + 3 * rows + 2, position, exists)


class ReplayCommit:
    """Stands in for vLLM's `KDARecoverSSMCommitContext`, for the layers of one cache group.

    Attributes:
        rows: 0, 1, 2 and on: a step's speculative requests take the rows of the records in turn.
    """

    def __init__(self, layers: Sequence[Layer], block_size: int | None) -> None:
        self._stack, self._block_size = LayerStack(layers), block_size
        steps = layers[0][2].steps
        self.rows = torch.arange(len(steps), dtype=torch.int32, device=steps.device)
        self._slots, self._kept = self.rows.clone(), self.rows.clone()
        self._routes = self.rows.new_empty(len(steps), 3)
        # Compile both kernels now, on a request in the null block that keeps nothing.
        zeros = self.rows.new_zeros(2)
        table = (None, None) if block_size is None else (zeros[None], zeros)
        self.commit(zeros, zeros[:1], zeros, None, *table)

    def commit(
        self,
        num_accepted_tokens: torch.Tensor,
        state_indices: torch.Tensor,
        query_start_loc: torch.Tensor,
        request_indices: torch.Tensor | None = None,
        block_table: torch.Tensor | None = None,
        num_computed_tokens: torch.Tensor | None = None,
        mamba_block_size: int | None = None,
    ) -> None:
        """Commit every layer in two launches.

        Args:
            num_accepted_tokens: The tokens sampled for each request of the batch.
            state_indices: The block of each speculative request.
            query_start_loc: Their token offsets.
            request_indices: Their places in the batch, unless they lead it.
            block_table: With prefix caching, the blocks of each request of the batch.
            num_computed_tokens: Likewise, its tokens before this step.
            mamba_block_size: Known already.
        """
        count = state_indices.shape[0]
        table = (0, 0) if block_table is None else (block_table.stride(0), block_table.shape[1])
        _plan_commit_kernel[(-(-count // _REQUESTS),)](
            num_accepted_tokens, state_indices, state_indices.stride(0), query_start_loc,
            self.rows if request_indices is None else request_indices,
            block_table, *table, num_computed_tokens, count,
            self._slots, self._kept, self._routes, self._block_size, _REQUESTS,
        )  # fmt: skip
        self._stack.commit(self._slots[:count], self.rows, self._kept, self._routes)
