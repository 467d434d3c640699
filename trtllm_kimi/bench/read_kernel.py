"""A kernel that only reads, to find the GPU's read bandwidth."""

import torch
import triton
import triton.language as tl

_BLOCK = 8192


@triton.jit
def _block_sums_kernel(data: tl.tensor, sums: tl.tensor, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0).to(tl.int64)
    tl.store(sums + block, tl.sum(tl.load(data + block * BLOCK + tl.arange(0, BLOCK))))


def read_all(data: torch.Tensor) -> torch.Tensor:
    """Return the sum of each whole block of a contiguous vector."""
    sums = data.new_empty(data.numel() // _BLOCK)
    _block_sums_kernel[(len(sums),)](data, sums, BLOCK=_BLOCK, num_warps=8)
    return sums
