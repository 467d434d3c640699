"""The fields of a launch that name memory. They get their addresses only when it is made."""

from dataclasses import dataclass
from typing import NamedTuple

import torch


@dataclass(frozen=True, eq=False)
class Scratch:
    """Uninitialised bytes, allocated for one call's launches. Adding an offset gives a pointer."""

    nbytes: int

    def __add__(self, offset: int) -> "Address":
        return Address(self, offset)


class Address(NamedTuple):
    """The first multiple of `alignment` that lies `offset` bytes or more into `base`."""

    base: torch.Tensor | Scratch
    offset: int = 0
    alignment: int = 1


Pointer = torch.Tensor | Scratch | Address


class TensorMap(NamedTuple):
    """A strided tensor and a box of it, for the bulk copy engine."""

    pointer: Pointer
    view: tuple[object, ...]  # what `driver.encode_tensor_map` takes after the address


def tensor_map(
    pointer: Pointer,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    *,
    swizzle: int = 0,
    l2_promotion: int = 128,
    element_bytes: int | None = None,
) -> TensorMap:
    """Return the value of a kernel's `TensorMap` field.

    Axes are innermost first, as are the coordinates of `tma_load` and `tma_store`. Elements out
    of bounds load as zero and are not stored.

    Args:
        pointer: The first element, whose address is a multiple of 16.
        sizes: The elements along each of up to five axes, none of them 0.
        strides: In elements, for all axes but the first, which is dense; multiples of 16 bytes.
        box: The elements that one copy moves along each axis, at most 256.
        swizzle: 0, 32, 64 or 128 bytes; if not 0, also the width of the box's first axis.
        l2_promotion: The bytes that a miss brings into L2: 0, 64, 128 or 256.
        element_bytes: Needed unless `pointer` is a tensor of the elements.
    """
    if element_bytes is None:
        if not isinstance(pointer, torch.Tensor):
            raise TypeError("a tensor map of scratch needs element_bytes")
        element_bytes = pointer.element_size()
    byte_strides = tuple(stride * element_bytes for stride in strides)
    view = (element_bytes, tuple(sizes), byte_strides, tuple(box), swizzle, l2_promotion)
    return TensorMap(pointer, view)
