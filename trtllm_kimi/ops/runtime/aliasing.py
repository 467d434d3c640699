"""The check that an op's output does not share memory with what the op reads."""

import functools
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np
import torch


class _Rows(NamedTuple):
    """The bytes of a tensor, counted from its address."""

    height: int
    pitch: int
    width: int


def check_apart(
    out: torch.Tensor,
    names: Iterable[str],
    tensors: Iterable[torch.Tensor | None],
    in_place: Collection[str] = (),
    out_name: str = "out",
) -> None:
    """Raise if `out` shares a byte with another view of its storage. Their rows may interleave.

    Args:
        out: Checked to have dense rows along axis 0. Gaps within another's row count as its own.
        names: The tensors' names.
        tensors: The op's other arguments.
        in_place: The names of those that `out` may coincide with exactly.
        out_name: What the caller calls `out`.
    """
    if torch.compiler.is_compiling():
        # Traced tensors have no addresses, so only the very same tensor can be told.
        for name, tensor in zip(names, tensors, strict=True):
            if tensor is out and name not in in_place:
                raise _overlap(out_name, name, in_place)
        return
    storage = out.untyped_storage()
    for name, tensor in zip(names, tensors, strict=True):
        if tensor is None or tensor.untyped_storage() is not storage:
            continue
        if tensor is out and name in in_place:
            continue
        if out.numel() == 0 or tensor.numel() == 0:
            continue
        ours, theirs, distance = _rows(out), _rows(tensor), tensor.data_ptr() - out.data_ptr()
        if name in in_place and distance == 0 and ours == theirs and tensor.shape == out.shape:
            continue
        if _meet(ours, theirs, distance):
            raise _overlap(out_name, name, in_place)


def _overlap(out: str, name: str, in_place: Collection[str]) -> ValueError:
    if name in in_place:
        return ValueError(f"{out} shares memory with {name}, but is not exactly {name}")
    return ValueError(f"{out} shares memory with {name}, on which the op cannot run in place")


def _rows(tensor: torch.Tensor) -> _Rows:
    count = tensor.shape[0]
    axes = zip(tensor.shape[1:], tensor.stride()[1:], strict=True)
    width = (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize
    pitch = tensor.stride(0) * tensor.itemsize
    if count == 1 or pitch <= width:
        extent = (count - 1) * pitch + width
        return _Rows(1, extent, extent)
    return _Rows(count, pitch, width)


@functools.lru_cache(maxsize=256)
def _meet(a: _Rows, b: _Rows, distance: int) -> bool:
    """Tell whether `a` shares a byte with `b`, which starts `distance` bytes after it."""
    starts = a.pitch * np.arange(a.height, dtype=np.int64) - distance
    # For each row of `a`, the last row of `b` that starts before its end.
    nearest = np.minimum((starts + a.width - 1) // b.pitch, b.height - 1)
    return bool(((nearest >= 0) & (nearest * b.pitch + b.width > starts)).any())
