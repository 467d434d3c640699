"""The int32 arrays of a step, gathered on the host and sent to the device in one copy."""

from collections.abc import Sequence

import numpy as np
import torch

_ALIGNMENT = 4  # Words. Triton compiles another variant for a pointer off 16 bytes.


class StagingBuffer:
    """Named arrays at fixed device addresses, so that a captured graph sees each new step.

    Arrays are laid out downwards from the page table, which comes last. One copy then covers
    them and the table's live rows, and nothing else.
    """

    def __init__(self, words: int, table_shape: tuple[int, int], device: torch.device) -> None:
        self._table_start = self._low = _align(words)
        self._host = np.zeros(self._low + table_shape[0] * table_shape[1], dtype=np.int32)
        # Outside inference mode, so that steps may run in either mode.
        with torch.inference_mode(False):
            self._device = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self._regions: dict[str, tuple[int, int]] = {}
        self.host_table = self._host[self._low :].reshape(table_shape)
        self.table = self._device[self._low :].view(table_shape)

    def stage(self, name: str, values: Sequence[int] | np.ndarray, capacity: int) -> torch.Tensor:
        """Return the device array that will hold the flat `values` after the next upload."""
        if name not in self._regions:
            if _align(capacity) > self._low:
                raise ValueError(f"no room to stage {capacity} values of {name}; {self._low} left")
            self._low -= _align(capacity)
            self._regions[name] = (self._low, capacity)
        start, reserved = self._regions[name]
        if len(values) > reserved:
            raise ValueError(f"{name} has {len(values)} values but room for {reserved}")
        self._host[start : start + len(values)] = values
        return self._device[start : start + len(values)]

    def upload(self, table_rows: int) -> None:
        """Queue the copy of every array and of the table's first rows, without waiting for it."""
        live = slice(self._low, self._table_start + table_rows * self.table.shape[1])
        source = torch.from_numpy(self._host[live])
        # PyTorch's pinned allocator recycles a block only after its copy has run, so the host may
        # stage the next step at once.
        source = source.pin_memory() if self._device.is_cuda else source
        self._device[live].copy_(source, non_blocking=True)


def _align(words: int) -> int:
    return -(-words // _ALIGNMENT) * _ALIGNMENT
