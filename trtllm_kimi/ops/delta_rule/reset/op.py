"""The contract of `reset_recurrent_state_rows`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.delta_rule.inputs import ACTIVATION_DTYPES
from trtllm_kimi.ops.delta_rule.pool_rows import check_indices
from trtllm_kimi.ops.delta_rule.reset import reference
from trtllm_kimi.ops.runtime.checks import check_rows, check_tensor
from trtllm_kimi.ops.runtime.library import mutating_op
from trtllm_kimi.ops.runtime.tiers import Tier, accepts, select_tier


def reset_recurrent_state_rows(
    recurrent_states: torch.Tensor,
    state_indices: torch.Tensor,
    has_initial_states: torch.Tensor,
    conv_states: torch.Tensor | None = None,
) -> None:
    """Zero the slots of fresh requests in one launch, for paths that read a row before writing it.

    Decode and verify are such paths; the prefill ops are not.

    Args:
        recurrent_states: `[slots, ...]`, dense rows at any `stride(0)`.
        state_indices: `[N]`, int32 or int64. A slot out of range is skipped.
        has_initial_states: Bool `[N]`. The rows that are False are zeroed.
        conv_states: A second pool with as many slots, treated alike.

    Raises:
        ValueError: A pool's rows overlap or are not dense, or the arguments disagree.
    """
    _check_pool("recurrent_states", recurrent_states, "slots", None)
    device = recurrent_states.device
    if conv_states is not None:
        _check_pool("conv_states", conv_states, recurrent_states.shape[0], device)
    check_indices("state_indices", state_indices, "rows", device)
    rows = state_indices.shape
    check_tensor(
        "has_initial_states", has_initial_states, rows, (torch.bool,), device, dense_from=0
    )
    _run(recurrent_states, state_indices, has_initial_states, conv_states)


def _check_pool(name: str, pool: torch.Tensor, slots: int | str, on: torch.device | None) -> None:
    row_shape = pool.shape[1:] if isinstance(pool, torch.Tensor) else ()
    check_rows(name, pool, (slots, *row_shape), ACTIVATION_DTYPES, on)


@mutating_op("reset_recurrent_state_rows", "recurrent_states", "conv_states")
def _run(
    recurrent_states: torch.Tensor,
    state_indices: torch.Tensor,
    has_initial_states: torch.Tensor,
    conv_states: torch.Tensor | None,
) -> None:
    run = reference.reset
    tier = select_tier("reset_recurrent_state_rows", state_indices.device, {Tier.TRITON: accepts})
    if tier is Tier.TRITON:
        from trtllm_kimi.ops.delta_rule.reset.triton import kernel as portable

        run = portable.reset
    run(recurrent_states, state_indices, has_initial_states, conv_states)
