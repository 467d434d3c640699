"""What a verify step leaves behind, in place of a state for each draft."""

from typing import NamedTuple

import torch

from trtllm_kimi.ops.delta_rule.inputs import ACTIVATION_DTYPES, STATE_DTYPES
from trtllm_kimi.ops.runtime.checks import check_int, check_rows, check_strided

MAX_VERIFY_TOKENS = 16


class DraftRecords(NamedTuple):
    """The tokens of each request's latest verify step, in a form that replays without dot products.

    Attributes:
        steps: `[rows, H, capacity, 2 K + V]`, float32: each token's decay d, key k and update u.
            Replaying one is `S <- S diag(d) + u k^T`; k's norm may have been moved into u.
        conv_inputs: `[rows, capacity, C]`, the tokens' raw q, k and v. None without a conv pool.
    """

    steps: torch.Tensor
    conv_inputs: torch.Tensor | None

    @classmethod
    def allocate(
        cls,
        capacity: int,
        state_pool: torch.Tensor,
        conv_pool: torch.Tensor | None = None,
        *,
        rows: int | None = None,
    ) -> "DraftRecords":
        """Make room for `capacity` tokens in each slot of the pools, or in `rows` requests."""
        _check_capacity("capacity", check_int("capacity", capacity))
        check_pools(state_pool, conv_pool)
        slots, heads, value_size, key_size = state_pool.shape
        rows = slots if rows is None else check_int("rows", rows)
        if rows < 0:
            raise ValueError(f"rows must not be negative, got {rows}")
        shape = (rows, heads, capacity, 2 * key_size + value_size)
        steps = state_pool.new_zeros(shape, dtype=_step_dtype(state_pool))
        if conv_pool is None:
            return cls(steps, None)
        return cls(steps, conv_pool.new_zeros(rows, capacity, conv_pool.shape[1]))

    @property
    def capacity(self) -> int:
        """The most tokens that one step may verify."""
        return self.steps.shape[2]


def check_pools(state_pool: torch.Tensor, conv_pool: torch.Tensor | None) -> None:
    """Check the pools against each other, where there are no tokens to check them against."""
    check_rows("state_pool", state_pool, ("slots", "heads", "V", "K"), STATE_DTYPES)
    if conv_pool is not None:
        shape = (state_pool.shape[0], "channels", "history")
        check_strided("conv_pool", conv_pool, shape, ACTIVATION_DTYPES, state_pool.device)


def check_records(
    records: DraftRecords, state_pool: torch.Tensor, conv_pool: torch.Tensor | None, by_slot: bool
) -> None:
    """Check that the records belong with these pools, and `by_slot` have a row for each slot."""
    if not isinstance(records, DraftRecords):
        raise TypeError(f"records must be DraftRecords, got {type(records).__name__}")
    slots, heads, value_size, key_size = state_pool.shape
    shape = (slots if by_slot else "rows", heads, "capacity", 2 * key_size + value_size)
    device = state_pool.device
    check_rows("records.steps", records.steps, shape, (_step_dtype(state_pool),), device)
    _check_capacity("records.steps", records.capacity)
    if conv_pool is not None and records.conv_inputs is not None:
        inputs = (records.steps.shape[0], records.capacity, conv_pool.shape[1])
        check_rows("records.conv_inputs", records.conv_inputs, inputs, (conv_pool.dtype,), device)
    elif conv_pool is not None or records.conv_inputs is not None:
        raise ValueError("conv_pool and records.conv_inputs must be given together")


def _check_capacity(name: str, capacity: int) -> None:
    if not 1 <= capacity <= MAX_VERIFY_TOKENS:
        raise ValueError(f"{name} must allow for 1 to {MAX_VERIFY_TOKENS} tokens, got {capacity}")


def _step_dtype(state_pool: torch.Tensor) -> torch.dtype:
    return torch.promote_types(state_pool.dtype, torch.float32)
