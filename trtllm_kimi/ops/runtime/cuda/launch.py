"""Launches as data, and making them for tensors that lie elsewhere each time."""

import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import torch

from trtllm_kimi.ops.runtime.cuda import driver
from trtllm_kimi.ops.runtime.cuda.params import POINTER, TENSOR_MAP, Struct
from trtllm_kimi.ops.runtime.cuda.pointers import Address, Scratch

_SCRATCH_ALIGNMENT = 256


class Launch(NamedTuple):
    """What `Kernel.bind` returns."""

    function: driver.Function
    device: torch.device
    grid: tuple[int, int, int]
    params: Struct
    values: list[Any]  # for each of the struct's scalars


class Launcher:
    """Makes one call's launches, given the addresses of its tensors. It keeps no tensor.

    Attributes:
        is_reusable: Whether every pointer lies in a source or in scratch. The others are fixed.
    """

    def __init__(self, launches: Sequence[Launch], sources: Sequence[torch.Tensor]) -> None:
        self.is_reusable = True
        self._spans = [(tensor.data_ptr(), span_bytes(tensor)) for tensor in sources]
        self._scratch: dict[Scratch, int] = {}
        self._scratch_bytes = 0
        self._device = launches[0].device if launches else None
        # Every field is one of these: a source's address, the scratch's, 0, or what follows.
        self._values: list[Any] = [0] * (len(sources) + 2)
        # The values that are worked out from an address: (base, offset, mask, view) to index.
        self._derived: dict[tuple[int, int, int, Any], int] = {}
        self._launches = [(launch.function.launch, launch.grid) for launch in launches]
        self._structs = [(launch.params.pack, self._fields(launch)) for launch in launches]

    @classmethod
    def once(cls, launches: Sequence[Launch]) -> None:
        """Make launches with the tensors that they name."""
        cls(launches, ())(())

    def __call__(self, addresses: tuple[int, ...]) -> None:
        """Queue the launches on torch's current stream."""
        scratch = 0
        if self._scratch_bytes:
            # Freed on return, but only later work on this stream can be given the memory.
            memory = torch.empty(self._scratch_bytes, dtype=torch.uint8, device=self._device)
            scratch = memory.data_ptr()
        pack = _packed if self._spans else Launcher.pack
        for index, params in enumerate(pack(self, (*addresses, scratch))):
            launch, grid = self._launches[index]
            launch(grid, params)

    def pack(self, bases: tuple[int, ...]) -> list[bytes]:
        """Return each launch's struct."""
        values = self._values.copy()
        values[: len(bases)] = bases
        for (base, offset, mask, view), index in self._derived.items():
            address = (values[base] + offset + mask) & ~mask
            values[index] = address if view is None else _encode(self._device, address, view)
        return [pack(*fields(values)) for pack, fields in self._structs]

    def _fields(self, launch: Launch) -> Callable[[list[Any]], Sequence[Any]]:
        """Return what picks the launch's fields from the values."""
        values, indices = self._values, []
        for kind, value in zip(launch.params.scalars, launch.values, strict=True):
            index = len(values)
            if kind is not POINTER and kind is not TENSOR_MAP:
                if type(value) is torch.Tensor:
                    raise TypeError("a tensor was given for a field that is no pointer")
            elif value is None:
                value = 0 if kind is POINTER else b""
            else:
                pointer, view = (value, None) if kind is POINTER else value
                base, *change = derivation = (*self._locate(pointer), view)
                index = self._derived.setdefault(derivation, index) if any(change) else base
                value = None
            values.append(value)
            indices.append(index)
        return itemgetter(*indices) if indices[1:] else lambda values: [values[indices[0]]]

    def _locate(self, pointer: Any) -> tuple[int, int, int]:
        base, offset, alignment = pointer if isinstance(pointer, Address) else (pointer, 0, 1)
        if isinstance(base, Scratch):
            if base not in self._scratch:
                self._scratch[base] = self._scratch_bytes
                self._scratch_bytes += -(-base.nbytes // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT
            return len(self._spans), self._scratch[base] + offset, alignment - 1
        if not isinstance(base, torch.Tensor):
            raise TypeError(f"a pointer is a tensor, scratch or None, got {type(base).__name__}")
        address = base.data_ptr()
        for index, (start, span) in enumerate(self._spans):
            if start <= address < start + span:
                return index, address - start + offset, alignment - 1
        self.is_reusable &= base.numel() == 0
        return len(self._spans) + 1, address + offset, alignment - 1


def span_bytes(tensor: torch.Tensor) -> int:
    """Return the bytes from a tensor's first element to the end of its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.nbytes
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


# A model's layers get the same addresses in step after step.
_packed = functools.lru_cache(maxsize=4096)(Launcher.pack)


# A map holds nothing but these values, so it stays right when the memory is freed and reused.
@functools.lru_cache(maxsize=4096)
def _encode(device: torch.device, address: int, view: tuple[Any, ...]) -> bytes:
    return driver.encode_tensor_map(device, address, *view)
