"""Replaying accepted records in Triton: the device code, and the kernel that does only that."""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.conv.triton.window import load_window, store_window, window_after
from trtllm_kimi.ops.delta_rule.step.call import CommitCall
from trtllm_kimi.ops.delta_rule.step.triton.token import fold, row_ptr, rows_of, tile_offsets


@triton.jit
def _load_record(
    record_ptr: tl.tensor, rows: tl.tensor, exists: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    keys = tl.arange(0, K)
    return (
        tl.load(record_ptr + keys, exists),
        tl.load(record_ptr + K + keys, exists),
        tl.load(record_ptr + 2 * K + rows, exists),
    )


@triton.jit
def commit_state(
    tile_ptrs: tl.tensor,
    record_ptr: tl.tensor,
    rows: tl.tensor,
    accepted: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:
    """Replay a head's first `accepted` records on these rows of its state, and return the tile."""
    upcoming = _load_record(record_ptr, rows, accepted > 0, K)
    state = tl.load(tile_ptrs).to(tl.float32)
    for token in range(1, accepted + 1):
        decay, key, update = upcoming
        upcoming = _load_record(record_ptr + token * (2 * K + V), rows, token < accepted, K)
        state = state * fold(decay, state) + update[:, None, None] * fold(key, state)
    if accepted > 0:
        tl.store(tile_ptrs, state)
    return state


@triton.jit
def accepted_window(
    conv: tl.tuple,
    conv_inputs: tl.tuple,
    slot: tl.tensor,
    channels: tl.tensor,
    accepted: tl.tensor,
    C: tl.constexpr,
) -> tl.tuple:
    """Return the window that follows the accepted tokens."""
    window = load_window(row_ptr(conv, slot), channels, channels < C)
    return window_after((row_ptr(conv_inputs, slot) + channels, C), window, accepted, channels < C)


@triton.jit(do_not_specialize=["slots_ptr", "accepted_ptr", "num_slots"])
def _kda_commit_kernel(
    state: tl.tuple,
    steps: tl.tuple,
    conv: tl.tuple,
    conv_inputs: tl.tuple,
    slots_ptr: tl.tensor,
    accepted_ptr: tl.tensor,
    num_slots: tl.tensor,
    CAPACITY: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Axis 0 is the request. Axis 1 deals out its state rows, and with them its conv channels."""
    slot = tl.load(slots_ptr + tl.program_id(0))
    accepted = tl.minimum(tl.load(accepted_ptr + tl.program_id(0)), CAPACITY).to(tl.int32)
    if (slot < 0) | (slot >= num_slots) | (accepted <= 0):
        return
    first = tl.program_id(1) * ROWS
    tile_ptrs = row_ptr(state, slot) + first * K + tile_offsets(ROWS, K, 1)
    record_ptr = row_ptr(steps, slot) + first // V * (CAPACITY * (2 * K + V))
    commit_state(tile_ptrs, record_ptr, first % V + tl.arange(0, ROWS), accepted, K, V)
    if conv is not None:
        for start in range(tl.program_id(1) * 128, C, tl.num_programs(1) * 128):
            channels = start + tl.arange(0, 128)
            window = accepted_window(conv, conv_inputs, slot, channels, accepted, C)
            tl.debug_barrier()
            store_window(row_ptr(conv, slot), channels, window, channels < C)


def commit(call: CommitCall) -> None:
    """Launch the commit kernel on checked arguments."""
    state_pool, conv_pool, records, slots, num_accepted = call
    num_slots, heads, value_size, key_size = state_pool.shape
    channels = 0 if conv_pool is None else conv_pool.shape[1]
    rows = 32
    _kda_commit_kernel[(slots.shape[0], heads * value_size // rows)](
        *map(rows_of, (state_pool, records.steps, conv_pool, records.conv_inputs)),
        slots, num_accepted, num_slots, records.capacity, key_size, value_size, channels, rows,
    )  # fmt: skip
