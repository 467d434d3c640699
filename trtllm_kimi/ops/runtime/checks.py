"""Argument checks shared by the ops. They read shapes and strides, never device memory."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)
# Kernels take their scalars as float32.
_LARGEST, _SMALLEST = torch.finfo(torch.float32).max, torch.finfo(torch.float32).tiny


def check_tensor(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
    *,
    dense_from: int | None = None,
) -> None:
    """Raise an error that names `name` unless the tensor is as described.

    Args:
        name: The argument's name.
        tensor: The argument.
        shape: A size for each axis; a string names an axis of any size.
        dtypes: The dtypes allowed.
        device: The device required, if any.
        dense_from: The first of the trailing axes that must be contiguous together.
    """
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    sizes = tensor.shape
    if sizes != shape and not _fits(sizes, shape):
        wanted = ", ".join(map(str, shape))
        raise ValueError(f"{name} must have shape [{wanted}], got {list(sizes)}")
    if tensor.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise ValueError(f"{name} must have dtype {wanted}, got {tensor.dtype}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")
    if dense_from is not None and not is_dense_from(tensor, dense_from):
        raise ValueError(
            f"{name} must be contiguous from axis {dense_from} on, "
            f"got shape {list(sizes)} with strides {list(tensor.stride())}"
        )


def check_rows(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Check a pool or an output: dense rows along axis 0, at any pitch that keeps them apart."""
    check_tensor(name, tensor, shape, dtypes, device, dense_from=1)
    rows = tensor.shape[0]
    if rows > 1 and tensor.stride(0) * rows < tensor.numel():
        raise ValueError(
            f"{name} has overlapping rows: stride(0) is {tensor.stride(0)} "
            f"for rows of {tensor.numel() // rows} elements"
        )


def check_strided(
    name: str,
    tensor: torch.Tensor,
    shape: Sequence[int | str],
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Check a pool whose axes may be sliced and permuted, but keep its elements apart."""
    check_tensor(name, tensor, shape, dtypes, device)
    axes = [axis for axis in zip(tensor.stride(), tensor.shape, strict=True) if axis[1] > 1]
    for index, (stride, _) in enumerate(axes if tensor.numel() else ()):
        others = axes[:index] + axes[index + 1 :]
        if stride <= sum(step * (size - 1) for step, size in others if step <= stride):
            raise ValueError(
                f"{name} has overlapping rows or elements: "
                f"shape {list(tensor.shape)} with strides {list(tensor.stride())}"
            )


def check_float(name: str, value: Any) -> float:
    """Return a scalar argument as a float, which must be finite in float32."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        raise TypeError(f"{name} must be a float, got {type(value).__name__}") from None
    if not -_LARGEST <= number <= _LARGEST:
        raise ValueError(f"{name} must be finite in float32, got {number}")
    return number


def check_positive(name: str, value: Any) -> float:
    """Return a scalar argument as a float, which must be positive and finite in float32."""
    number = check_float(name, value)
    if number < _SMALLEST:
        raise ValueError(f"{name} must be positive in float32, got {number}")
    return number


def check_int(name: str, value: Any) -> int:
    """Return a scalar argument as an int."""
    if isinstance(value, int):
        return value  # as it is: under `torch.compile` it may be symbolic
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, got {type(value).__name__}") from None


def check_flag(name: str, value: Any) -> bool:
    """Return a flag as a bool. A string such as "false" must not count as True."""
    if value is True or value is False:
        return value
    if not isinstance(value, int | np.integer | np.bool_):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)


def is_dense_from(tensor: torch.Tensor, axis: int) -> bool:
    """Tell whether the axes from `axis` on form one contiguous block."""
    if tensor.is_contiguous():
        return True
    sizes, strides, expected = tensor.shape, tensor.stride(), 1
    for i in range(len(sizes) - 1, axis - 1, -1):
        if sizes[i] != 1 and strides[i] != expected:
            return False
        expected *= sizes[i]
    return True


def _fits(sizes: Sequence[int], shape: Sequence[int | str]) -> bool:
    if len(sizes) != len(shape):
        return False
    for size, wanted in zip(sizes, shape, strict=True):
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True
