"""Loading a tensor-parallel rank's share of a checkpoint, tensor by tensor."""

from collections.abc import Sequence

import torch


def local_count(what: str, total: int, tp_size: int, tp_rank: int) -> int:
    """Return how many of `total` heads one rank holds, after checking the rank and the split."""
    if tp_size < 1 or not 0 <= tp_rank < tp_size:
        raise ValueError(f"tp_rank must be in [0, tp_size), got rank {tp_rank} of {tp_size}")
    if total < 1 or total % tp_size:
        raise ValueError(f"{what} ({total}) must be a positive multiple of tp_size ({tp_size})")
    return total // tp_size


def check_weight(name: str, tensor: torch.Tensor, shape: Sequence[int]) -> None:
    """Refuse a checkpoint tensor that is misshapen, or quantized and so meaningless alone."""
    check_unquantized(name, tensor)  # First: it explains the shape of a padded FP8 block.
    if tuple(tensor.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(tensor.shape)}")


def check_unquantized(name: str, tensor: torch.Tensor) -> None:
    """Refuse a checkpoint tensor of integers or of 8-bit floats."""
    if not tensor.is_floating_point() or tensor.element_size() == 1:
        raise ValueError(f"{name} is stored as {tensor.dtype}; it must be an unquantized float")


def load_shard(
    name: str,
    target: torch.Tensor,
    tensor: torch.Tensor,
    axis: int | None = None,
    tp_size: int = 1,
    tp_rank: int = 0,
) -> None:
    """Copy a rank's slice of a checkpoint tensor into `target`, in place.

    Args:
        name: The tensor's name, for errors.
        target: A parameter or a view of one. Its shape gives the shape that `tensor` must have.
        tensor: The whole tensor, on any device.
        axis: The axis that ranks split evenly, or None for a replicated tensor.
        tp_size: The number of ranks.
        tp_rank: This rank.
    """
    shape = list(target.shape)
    if axis is not None:
        shape[axis] *= tp_size
    check_weight(name, tensor, shape)
    with torch.no_grad():
        target.copy_(tensor if axis is None else tensor.chunk(tp_size, axis)[tp_rank])


def load_sections(
    name: str, targets: Sequence[torch.Tensor], tensor: torch.Tensor, tp_size: int, tp_rank: int
) -> None:
    """Load a tensor whose rows are those of each of `targets` in turn, for all ranks."""
    sizes = [len(target) * tp_size for target in targets]
    check_weight(name, tensor, (sum(sizes), *targets[0].shape[1:]))
    for target, section in zip(targets, tensor.split(sizes), strict=True):
        load_shard(name, target, section, 0, tp_size, tp_rank)
