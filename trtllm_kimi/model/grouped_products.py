"""Unquantized experts: each token through the matrices that it chose, with static shapes."""

from collections.abc import Sequence

import torch
from torch.nn.functional import grouped_mm

from trtllm_kimi.model.activation import Activation
from trtllm_kimi.ops.runtime.tiers import capability

_MOST_GROUPS = 1023  # PyTorch's kernel gives each a thread of one block.
_MAX_BLOCK_ROWS = 512
_MAX_GATHERED_WEIGHTS = 1 << 26  # elements of one matrix that are copied at a time


def apply_by_expert(
    x: torch.Tensor, chosen: torch.Tensor, matrices: Sequence[torch.Tensor], activation: Activation
) -> torch.Tensor:
    """Return the outputs `[T, k, L]` of the experts `chosen [T, k]` on `x [T, L]`.

    `matrices` are the stacked gate, up and down projections. Only the chosen ones are read.
    """
    ordered, order = chosen.flatten().sort(stable=True)
    pairs = x[order // chosen.shape[1]]
    bounds = torch.searchsorted(ordered, torch.arange(len(matrices[0]) + 1, device=x.device))
    if has_grouped_product(matrices[0]):
        w1, w3, w2 = (matrix.mT for matrix in matrices)
        ends = bounds[1:].int()
        inner = activation(grouped_mm(pairs, w1, offs=ends), grouped_mm(pairs, w3, offs=ends))
        outputs = grouped_mm(inner, w2, offs=ends)
    else:
        outputs = _by_blocks(pairs, ordered, bounds, matrices, activation)
    return torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, chosen.shape)


def has_grouped_product(matrices: torch.Tensor) -> bool:
    """Tell whether `grouped_mm` takes these. On other GPUs it would read the groups back."""
    if any(size * matrices.itemsize % 16 for size in matrices.shape[1:]):
        return False
    if not matrices.is_cuda:
        return True
    has_kernel = capability(matrices.device)[0] in (9, 10)
    return has_kernel and matrices.dtype == torch.bfloat16 and len(matrices) <= _MOST_GROUPS


def _by_blocks(
    pairs: torch.Tensor,
    experts: torch.Tensor,
    bounds: torch.Tensor,
    matrices: Sequence[torch.Tensor],
    activation: Activation,
) -> torch.Tensor:
    """Pad each expert's sorted `pairs` to blocks of equal size, for a batched product."""
    w1, w3, w2 = matrices
    count, device = len(pairs), pairs.device
    block_rows = max(1, min(count // len(w1), _MAX_BLOCK_ROWS))
    block_counts = (bounds.diff() + block_rows - 1) // block_rows
    block_ends = block_counts.cumsum(0)
    shifts = (block_ends - block_counts) * block_rows - bounds[:-1]
    rows = torch.arange(count, device=device) + shifts[experts]

    most_blocks = (count + len(w1) * (block_rows - 1)) // block_rows
    owners = torch.searchsorted(block_ends, torch.arange(most_blocks, device=device), right=True)
    owners = torch.minimum(owners, experts[-1])  # Spare blocks borrow one that is read anyway.
    blocks = pairs.new_zeros(most_blocks, block_rows, pairs.shape[1])
    blocks.flatten(0, 1)[rows] = pairs

    at_once = max(1, _MAX_GATHERED_WEIGHTS // w1[0].numel())
    for x, ids in zip(blocks.split(at_once), owners.split(at_once), strict=True):
        torch.bmm(activation(x @ w1[ids].mT, x @ w3[ids].mT), w2[ids].mT, out=x)
    return blocks.flatten(0, 1)[rows]
