"""The specification of the row reset."""

import torch

from trtllm_kimi.ops.delta_rule.pool_rows import scatter_rows


def reset(
    recurrent_states: torch.Tensor,
    state_indices: torch.Tensor,
    has_initial_states: torch.Tensor,
    conv_states: torch.Tensor | None,
) -> None:
    """Scatter zeros to the fresh rows' slots."""
    fresh = torch.where(has_initial_states, -1, state_indices)
    for pool in (recurrent_states, conv_states):
        if pool is not None:
            scatter_rows(pool, fresh, pool.new_zeros(len(fresh), *pool.shape[1:]))
