"""A step's prefill schedule, prepared once on the host for all layers."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from trtllm_kimi.ops.runtime.checks import check_int

CHUNK_SIZE = 64


def chunk_table(lengths: Sequence[int]) -> np.ndarray:
    """Return int32 `[chunks, 2]`: each 64-token chunk's sequence, and its place in the sequence.

    An empty sequence has no chunk, so there are at most `sum(lengths) // 64 + len(lengths)`.
    """
    if min(lengths, default=0) < 0:
        raise ValueError(f"lengths must not be negative, got {min(lengths)}")
    counts = -(-np.asarray(lengths, dtype=np.int64) // CHUNK_SIZE)
    sequences = np.repeat(np.arange(len(counts)), counts)
    places = np.arange(len(sequences)) - (counts.cumsum() - counts)[sequences]
    return np.stack([sequences, places], axis=1).astype(np.int32)


@dataclass(frozen=True, eq=False)
class KdaPrefillPlan:
    """The lengths that `cu_seqlens` holds, as the host knows them, and their chunks.

    A plan is good for these lengths only: capture a graph without one to replay it with others.

    Attributes:
        lengths: Each sequence's tokens in the call.
        chunk_indices: `chunk_table(lengths)` on the device. It may be a view into a larger upload.
    """

    lengths: tuple[int, ...]
    chunk_indices: torch.Tensor

    @functools.cached_property
    def chunks(self) -> int:
        """The rows that `chunk_indices` must have."""
        return sum(-(-length // CHUNK_SIZE) for length in self.lengths)

    @classmethod
    def build(cls, lengths: Sequence[int], device: torch.device | str) -> "KdaPrefillPlan":
        """Make a plan with an upload of its own, which does not wait for the device."""
        if not isinstance(lengths, Iterable):
            raise TypeError(f"lengths must be a sequence, got {type(lengths).__name__}")
        lengths = tuple(check_int("each of lengths", length) for length in lengths)
        table = torch.from_numpy(chunk_table(lengths))
        if torch.device(device).type == "cuda":
            table = table.pin_memory()
        return cls(lengths, table.to(device, non_blocking=True))
