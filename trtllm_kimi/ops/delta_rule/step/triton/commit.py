"""Replaying accepted records in Triton: the device code, and the kernel that does only that."""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.conv.triton.window import (
    load_window,
    store_window,
    strided,
    window_after,
)
from trtllm_kimi.ops.delta_rule.step import tuning
from trtllm_kimi.ops.delta_rule.step.call import CommitCall
from trtllm_kimi.ops.delta_rule.step.triton.token import fold, row_ptr, rows_of, tile_offsets


@triton.jit
def clamp(x: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tensor:
    """Bring a caller's count or offset into range, as an int32."""
    return tl.minimum(tl.maximum(x, least), most).to(tl.int32)


@triton.jit
def load_record(
    record_ptr: tl.tensor, rows: tl.tensor, exists: tl.tensor, K: tl.constexpr
) -> tl.tuple:
    """Return a token's decay and key, and these rows of its update."""
    keys = tl.arange(0, K)
    return (
        tl.load(record_ptr + keys, exists),
        tl.load(record_ptr + K + keys, exists),
        tl.load(record_ptr + 2 * K + rows, exists),
    )


@triton.jit
def replay(
    state: tl.tensor,
    upcoming: tl.tuple,
    record_ptr: tl.tensor,
    rows: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    accepted: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tuple:
    """Take a tile from record `begin`, which is `upcoming`, to `end`, and return both anew."""
    for token in range(begin + 1, end + 1):
        decay, key, update = upcoming
        upcoming = load_record(record_ptr + token * (2 * K + V), rows, token < accepted, K)
        state = state * fold(decay, state) + update[:, None, None] * fold(key, state)
    return state, upcoming


@triton.jit
def _in_layer(ptr: tl.tensor, layers_ptr: tl.tensor, column: tl.constexpr) -> tl.tensor:
    """Move from a pool of the first layer to this program's, in units of 16 bytes."""
    if layers_ptr is not None:
        distance = tl.load(layers_ptr + tl.program_id(1) * 4 + column)
        ptr += distance * (128 // ptr.dtype.element_ty.primitive_bitwidth)
    return ptr


@triton.jit(
    do_not_specialize=[
        "slots_ptr", "slots_stride", "record_rows_ptr", "record_rows_stride",
        "accepted_ptr", "num_slots", "num_records",
    ]
)  # fmt: skip
def _kda_commit_kernel(
    state: tl.tuple,
    steps: tl.tuple,
    conv_inputs: tl.tuple,
    conv: tl.tuple,
    slots_ptr: tl.tensor,
    slots_stride: tl.tensor,
    record_rows_ptr: tl.tensor,
    record_rows_stride: tl.tensor,
    accepted_ptr: tl.tensor,
    routes_ptr: tl.tensor,
    layers_ptr: tl.tensor,
    num_slots: tl.tensor,
    num_records: tl.tensor,
    CAPACITY: tl.constexpr,
    H: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    C: tl.constexpr,
    ROWS: tl.constexpr,
    FOLD: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes ROWS state rows and CHANNELS conv channels of a request. Axis 1 is the layer.

    It reads them before it writes any, so the slots of one request may coincide.
    """
    request, tile = tl.program_id(0) // (H * V // ROWS), tl.program_id(0) % (H * V // ROWS)
    slot = tl.load(row_ptr((slots_ptr, slots_stride), request))
    record_row = tl.load(row_ptr((record_rows_ptr, record_rows_stride), request))
    accepted = clamp(tl.load(accepted_ptr + request), 0, CAPACITY)
    target, position = slot, 0
    if routes_ptr is not None:
        target = tl.load(routes_ptr + 3 * request)
        snapshot = tl.load(routes_ptr + 3 * request + 1)
        position = tl.load(routes_ptr + 3 * request + 2)
        saves = (snapshot >= 0) & (snapshot < num_slots) & (position >= 0) & (position <= accepted)
        position = tl.where(saves, position, 0)
    states = (_in_layer(state[0], layers_ptr, 0), state[1])
    records = (_in_layer(steps[0], layers_ptr, 1), steps[1])
    real = (slot >= 0) & (slot < num_slots) & (target >= 0) & (target < num_slots)
    if (not real) | (record_row < 0) | (record_row >= num_records) | (accepted == 0):
        return

    first = tile * ROWS
    offsets, rows = first * K + tile_offsets(ROWS, K, FOLD), first % V + tl.arange(0, ROWS)
    record_ptr = row_ptr(records, record_row) + first // V * (CAPACITY * (2 * K + V))
    record = load_record(record_ptr, rows, accepted > 0, K)
    x = tl.load(row_ptr(states, slot) + offsets).to(tl.float32)
    if conv is not None:
        channels = tile * CHANNELS + tl.arange(0, CHANNELS)
        raw = (_in_layer(conv_inputs[0], layers_ptr, 2), conv_inputs[1])
        inputs = (row_ptr(raw, record_row) + channels, C)
        pool = (_in_layer(conv[0], layers_ptr, 3), conv[1], conv[2], conv[3])
        initial = load_window(pool, slot, channels, channels < C)
        final = window_after(inputs, initial, accepted, channels < C)
    tl.debug_barrier()
    if routes_ptr is not None:  # noqa: SIM102 (the first test is made when compiling)
        if saves:
            x, record = replay(x, record, record_ptr, rows, 0, position, accepted, K, V)
            tl.store(row_ptr(states, snapshot) + offsets, x)
            if conv is not None:
                saved = window_after(inputs, initial, position, channels < C)
                store_window(pool, snapshot, channels, saved, channels < C)
    x, record = replay(x, record, record_ptr, rows, position, accepted, accepted, K, V)
    tl.store(row_ptr(states, target) + offsets, x)
    if conv is not None:
        store_window(pool, target, channels, final, channels < C)


def commit(call: CommitCall) -> None:
    """Launch the commit kernel on checked arguments."""
    state_pool, conv_pool, records, slots, record_rows, num_accepted, routes, layers = call
    num_slots, heads, value_size, key_size = state_pool.shape
    channels = 0 if conv_pool is None else conv_pool.shape[1]
    tile = tuning.COMMIT_TILE.choose()
    tiles = heads * value_size // tile.rows
    _kda_commit_kernel[(slots.shape[0] * tiles, 1 if layers is None else layers.shape[0])](
        *map(rows_of, (state_pool, *records)), strided(conv_pool),
        *rows_of(slots), *rows_of(record_rows), num_accepted, routes, layers,
        num_slots, records.steps.shape[0], records.capacity, heads, key_size, value_size, channels,
        tile.rows, tile.fold, triton.next_power_of_2(-(-channels // tiles)), num_warps=tile.warps,
    )  # fmt: skip
