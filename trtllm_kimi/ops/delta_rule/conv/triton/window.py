"""Device code for a width-4 convolution, shared by every kernel that holds a window.

A window is a tuple of three vectors over channels, oldest first; taps are a tuple of four. A pool
is its pointer and its three strides.
"""

from typing import Any

import torch
import triton
import triton.language as tl

HISTORY = tl.constexpr(3)


def strided(pool: torch.Tensor | None) -> Any:
    """Return a pool as a kernel argument."""
    return None if pool is None else (pool, *pool.stride())


@triton.jit
def load_taps(weight_ptr: tl.tensor, channels: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Read rows of the [C, 4] weight, each in one access."""
    offsets = channels[:, None] * 4 + tl.arange(0, 4)[None, :]
    weight = tl.load(weight_ptr + offsets, mask[:, None], other=0.0).to(tl.float32)
    even, odd = tl.split(tl.reshape(weight, (channels.shape[0], 2, 2)))
    tap0, tap2 = tl.split(even)
    tap1, tap3 = tl.split(odd)
    return tap0, tap1, tap2, tap3


@triton.jit
def _oldest_ptrs(pool: tl.tuple, slot: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return pool[0] + tl.cast(slot, tl.int64) * pool[1] + channels * pool[2]


@triton.jit
def load_window(pool: tl.tuple, slot: tl.tensor, channels: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Read channels of one slot's window; masked channels read as zeros."""
    ptrs = _oldest_ptrs(pool, slot, channels)
    return (
        tl.load(ptrs, mask, other=0.0),
        tl.load(ptrs + pool[3], mask, other=0.0),
        tl.load(ptrs + 2 * pool[3], mask, other=0.0),
    )


@triton.jit
def store_window(
    pool: tl.tuple, slot: tl.tensor, channels: tl.tensor, window: tl.tuple, mask: tl.tensor
) -> None:
    """Write channels of one slot's window.

    Several warps may each have loaded a channel that only one stores, so a barrier must lie
    between `load_window` and this call.
    """
    ptrs = _oldest_ptrs(pool, slot, channels)
    for age in tl.static_range(HISTORY):
        tl.store(ptrs + age * pool[3], window[age], mask)


@triton.jit
def convolve(window: tl.tuple, x: tl.tensor, taps: tl.tuple) -> tl.tuple:
    """Return the activated output for input `x`, in fp32, and the window that follows it."""
    total = x.to(tl.float32) * taps[HISTORY]
    for age in tl.static_range(HISTORY):
        total += window[age].to(tl.float32) * taps[age]
    # SiLU in 6 instructions, not the 14 of `tl.sigmoid`, which would keep prefill from its floor.
    root = tl.rsqrt(1.0 + tl.exp2(total * -1.4426950408889634))
    return total * root * root, (window[1], window[2], x)


@triton.jit
def load_tokens(
    x: tl.tuple, first: tl.tensor, limit: tl.tensor, mask: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    """Read COUNT consecutive tokens; those outside 0..limit-1 read as zeros."""
    ptrs, stride = x
    ptrs += first.to(tl.int64) * stride
    rows: tl.tuple = ()
    for i in tl.static_range(COUNT):
        inside = mask & ((first + i >= 0) & (first + i < limit))
        rows = rows + (tl.load(ptrs, inside, other=0.0),)  # noqa: RUF005
        ptrs += stride
    return rows


@triton.jit
def window_after(x: tl.tuple, initial: tl.tuple, position: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the window after `position` tokens of a sequence that starts at `x`."""
    w0, w1, w2 = load_tokens(x, position - HISTORY, position, mask, HISTORY)
    w0 = tl.where(position == 2, initial[2], w0)
    w0 = tl.where(position == 1, initial[1], tl.where(position == 0, initial[0], w0))
    w1 = tl.where(position == 1, initial[2], tl.where(position == 0, initial[1], w1))
    return w0, w1, tl.where(position == 0, initial[2], w2)
