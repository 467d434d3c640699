"""The specification of the row reset."""

import torch

from trtllm_kimi.ops.delta_rule.pool_rows import scatter_rows
from trtllm_kimi.ops.delta_rule.reset.call import ResetCall


def reset(call: ResetCall) -> None:
    """Scatter zeros to the fresh rows' slots."""
    recurrent_states, state_indices, has_initial_states, conv_states = call
    fresh = torch.where(has_initial_states, -1, state_indices)
    for pool in (recurrent_states, conv_states):
        if pool is not None:
            scatter_rows(pool, fresh, pool.new_zeros(len(fresh), *pool.shape[1:]))
