"""Tensors that lie in memory as awkwardly as a host's do."""

import torch
import torch.nn.functional as F


def spaced(*shape, dtype, device):
    """Return random rows with a gap after each, as TensorRT-LLM's interleaved pools have."""
    size = torch.Size(shape[1:]).numel()
    return torch.randn(shape[0], size + 32, device=device).to(dtype)[:, :size].view(shape)


def far_apart(*tensors):
    """Copy tensors of three rows to a pitch of 2^31 bytes, which is 2^30 elements in 16 bits.

    They share 4 GiB. On a CPU, only the part that is touched is ever backed by memory.
    """
    room = max(x[0].nbytes for x in tensors) // 256 * 256 + 256
    memory = tensors[0].new_empty(2**32 + room * len(tensors), dtype=torch.uint8)
    views = [memory[i * room :].view(x.dtype) for i, x in enumerate(tensors)]
    return [
        view.as_strided(x.shape, (2**31 // x.itemsize, *x.stride()[1:])).copy_(x)
        for view, x in zip(views, tensors, strict=True)
    ]


def int32(backend, *values):
    """Return a list or a table that starts partway into its buffer, as a step's arrays do."""
    table = torch.tensor(values, dtype=torch.int32, device=backend.device)
    return F.pad(table.flatten(), (1, 0))[1:].view(table.shape)
