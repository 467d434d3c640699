"""Recognising a call that differs from an earlier one only in where its tensors lie.

A model makes one such call for each layer, and its checks take far longer than its launch. Checks,
refusals and launches may depend on the arguments' layout (types, scalars, shapes, strides, dtypes
and devices) and on their placement (addresses modulo 16, and the distances between tensors whose
spans meet). If both were seen before, so was everything that follows from them.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from trtllm_kimi.ops.runtime.cuda.launch import span_bytes

_ALIGNMENT = 16
# Prefill brings a new token count with most steps.
_MOST_ENTRIES = 1024
_PLAIN = frozenset((type(None), bool, int, float, str, torch.dtype))
_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_address = torch.Tensor.data_ptr


class Memo:
    """What was prepared for the calls of one op. It keeps no tensor."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[Any, ...], tuple[tuple[int, ...], dict[Any, Any]]] = {}
        self._entries = 0

    def find(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Any, tuple[int, ...]] | None:
        """Return what was added for a call like this one, and the addresses of its tensors."""
        described = describe(args, kwargs)
        if described is None or (known := self._layouts.get(described[0])) is None:
            return None
        spans, placements = known
        addresses = tuple(map(_address, described[1]))
        prepared = placements.get(_placement(spans, addresses))
        return None if prepared is None else (prepared, addresses)

    def add(self, layout: tuple[Any, ...], tensors: Sequence[torch.Tensor], prepared: Any) -> None:
        """Remember something for the call that `describe` gave these for."""
        if self._entries >= _MOST_ENTRIES:
            self._layouts, self._entries = {}, 0
        spans = tuple(map(span_bytes, tensors))
        _, placements = self._layouts.setdefault(layout, (spans, {}))
        placements[_placement(spans, tuple(map(_address, tensors)))] = prepared
        self._entries += 1


def describe(
    args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], list[torch.Tensor]] | None:
    """Return a call's layout and its tensors, or None if it holds something else."""
    layout: list[Any] = [*kwargs]
    tensors: list[torch.Tensor] = []
    if _walk((*args, *kwargs.values()), layout, tensors):
        return tuple(layout), tensors
    return None


def _walk(values: Iterable[Any], layout: list[Any], tensors: list[torch.Tensor]) -> bool:
    for value in values:
        kind: Any = type(value)
        if kind in _PLAIN:
            layout += (kind, value)  # as 1 == 1.0 == True, and a check may take only one of them
        elif kind in _TENSORS or isinstance(value, torch.Tensor):
            layout += (value.shape, value.stride(), value.dtype, value.device)
            tensors.append(value)
        elif kind is tuple and _PLAIN.issuperset(map(type, value)):
            layout += (kind, value)
        else:
            if not isinstance(value, tuple):
                if (names := _compared_fields(kind)) is None:
                    return False
                value = [getattr(value, name) for name in names]
            layout += (kind, len(value))
            if not _walk(value, layout, tensors):
                return False
    return True


@functools.cache
def _compared_fields(kind: Any) -> list[str] | None:
    if not dataclasses.is_dataclass(kind):
        return None
    return [field.name for field in dataclasses.fields(kind) if field.compare]


@functools.lru_cache(maxsize=4096)
def _placement(spans: tuple[int, ...], addresses: tuple[int, ...]) -> tuple[Any, ...]:
    """Give the first of each run of meeting spans its alignment, and the others their distance."""
    placement: list[Any] = [0] * len(spans)
    first = end = 0
    for index in sorted(range(len(spans)), key=addresses.__getitem__):
        address = addresses[index]
        if address >= end:
            placement[index], first, end = address % _ALIGNMENT, index, address + spans[index]
        else:
            placement[index] = (first, address - addresses[first])
            end = max(end, address + spans[index])
    return tuple(placement)
