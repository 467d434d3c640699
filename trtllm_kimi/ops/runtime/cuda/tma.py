"""Tensor maps, which describe a strided tensor and a box of it to the bulk copy engine."""

import functools

import torch

from trtllm_kimi.ops.runtime.cuda import driver


def tensor_map(
    tensor: torch.Tensor,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    *,
    swizzle: int = 0,
    l2_promotion: int = 128,
) -> bytes:
    """Return the 128 bytes of a kernel's `TensorMap` field, for a view of `tensor`'s memory.

    Axes are innermost first, as are the coordinates of `tma_load` and `tma_store`. Elements out
    of bounds load as zero and are not stored.

    Args:
        tensor: Gives the device, the element size and the address, a multiple of 16.
        sizes: The elements along each of up to five axes, none of them 0.
        strides: In elements, for all axes but the first, which is dense; multiples of 16 bytes.
        box: The elements that one copy moves along each axis, at most 256.
        swizzle: 0, 32, 64 or 128 bytes; if not 0, also the width of the box's first axis.
        l2_promotion: The bytes that a miss brings into L2: 0, 64, 128 or 256.
    """
    address, element_bytes = tensor.data_ptr(), tensor.element_size()
    return _encode(
        tensor.device, address, element_bytes, sizes, strides, box, swizzle, l2_promotion
    )


# A map holds nothing but these values, so it stays right when the memory is freed and reused.
@functools.lru_cache(maxsize=4096)
def _encode(
    device: torch.device,
    address: int,
    element_bytes: int,
    sizes: tuple[int, ...],
    strides: tuple[int, ...],
    box: tuple[int, ...],
    swizzle: int,
    l2_promotion: int,
) -> bytes:
    byte_strides = [stride * element_bytes for stride in strides]
    return driver.encode_tensor_map(
        device, address, element_bytes, sizes, byte_strides, box, swizzle, l2_promotion
    )
