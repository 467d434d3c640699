"""Argument checks shared by the ops. They read shapes and strides, never device memory."""

from collections.abc import Collection, Sequence

import torch

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)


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
