"""The contract of `reset_recurrent_state_rows`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.delta_rule.inputs import ACTIVATION_DTYPES
from trtllm_kimi.ops.delta_rule.pool_rows import check_indices
from trtllm_kimi.ops.delta_rule.reset import reference
from trtllm_kimi.ops.delta_rule.reset.call import ResetCall
from trtllm_kimi.ops.runtime import Reference, Triton, op
from trtllm_kimi.ops.runtime.checks import check_rows, check_strided, check_tensor


@op(
    Triton("trtllm_kimi.ops.delta_rule.reset.triton.kernel:reset"),
    Reference(reference.reset),
    writes=("recurrent_states", "conv_states"),
)
def reset_recurrent_state_rows(
    recurrent_states: torch.Tensor,
    state_indices: torch.Tensor,
    has_initial_states: torch.Tensor,
    conv_states: torch.Tensor | None = None,
) -> ResetCall:
    """Zero the slots of fresh requests in one launch, for paths that read a row before writing it.

    Decode and verify are such paths; the prefill ops are not.

    Args:
        recurrent_states: `[slots, ...]`, dense rows at any `stride(0)`.
        state_indices: `[N]`, int32 or int64. A slot out of range is skipped.
        has_initial_states: Bool `[N]`. The rows that are False are zeroed.
        conv_states: A second pool with as many slots, treated alike. With three axes, as a
            `conv_pool` has, it may have any strides.

    Raises:
        ValueError: A pool's rows overlap or are not dense, or the arguments disagree.
    """
    _check_pool("recurrent_states", recurrent_states, "slots", None)
    device = recurrent_states.device
    if isinstance(conv_states, torch.Tensor) and conv_states.dim() == 3:
        shape = (recurrent_states.shape[0], "channels", "history")
        check_strided("conv_states", conv_states, shape, ACTIVATION_DTYPES, device)
    elif conv_states is not None:
        _check_pool("conv_states", conv_states, recurrent_states.shape[0], device)
    check_indices("state_indices", state_indices, "rows", device)
    rows = state_indices.shape
    check_tensor(
        "has_initial_states", has_initial_states, rows, (torch.bool,), device, dense_from=0
    )
    return ResetCall(recurrent_states, state_indices, has_initial_states, conv_states)


def _check_pool(name: str, pool: torch.Tensor, slots: int | str, on: torch.device | None) -> None:
    row_shape = pool.shape[1:] if isinstance(pool, torch.Tensor) else ()
    check_rows(name, pool, (slots, *row_shape), ACTIVATION_DTYPES, on)
