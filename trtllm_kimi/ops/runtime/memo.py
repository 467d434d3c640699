"""Recognising a call that differs from an earlier one only in where its tensors lie.

A model makes one such call for each layer, and its checks take far longer than its launch. Checks,
refusals and launches may depend on the arguments' layout (types, scalars, shapes, strides, dtypes
and devices) and on their placement (addresses modulo 16, and the distances between tensors whose
spans meet). If both were seen before, so was everything that follows from them.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import torch
from torch._C._dynamo import guards

from trtllm_kimi.log import warn_once
from trtllm_kimi.ops.runtime.cuda.launch import span_bytes

_ALIGNMENT = 16
# Prefill brings a new token count with most steps.
_MOST_ENTRIES = 1024
# Layouts that share a key are tried in turn, the newest first.
_MOST_LAYOUTS = 16
_PLAIN = frozenset((type(None), bool, int, float, str, torch.dtype))
_TENSORS = frozenset((torch.Tensor, torch.nn.Parameter))
_address = torch.Tensor.data_ptr


class _Layout:
    """The shapes, strides, dtypes and devices of some tensors, and an entry for each placement."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.spans = tuple(map(span_bytes, tensors))
        self.placements: dict[tuple[Any, ...], Any] = {}
        # The guards of `torch.compile` compare those four times as fast as Python can read them.
        # They take each tensor only once.
        ids = list(map(id, tensors))
        self._repeats = [(i, ids.index(x)) for i, x in enumerate(ids) if ids.index(x) != i]
        self._is_first = [ids.index(x) == i for i, x in enumerate(ids)]
        self._guard = guards.TensorGuards(
            *compress(tensors, self._is_first), dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check

    def fits(self, tensors: Sequence[torch.Tensor]) -> bool:
        if not self._repeats:
            return self._guard(*tensors)
        same = all(tensors[i] is tensors[first] for i, first in self._repeats)
        return same and self._guard(*compress(tensors, self._is_first))


class Memo:
    """What was prepared for the calls of one op. It keeps no tensor."""

    def __init__(self) -> None:
        self._layouts: dict[tuple[Any, ...], list[_Layout]] = {}
        self._entries = 0

    def find(
        self, args: tuple[Any, ...], kwargs: Mapping[str, Any]
    ) -> tuple[Any, tuple[int, ...]] | None:
        """Return what was added for a call like this one, and the addresses of its tensors."""
        if (described := describe(args, kwargs)) is None:
            return None
        key, tensors = described
        for layout in self._layouts.get(key, ()):
            if layout.fits(tensors):
                addresses = tuple(map(_address, tensors))
                prepared = layout.placements.get(_placement(layout.spans, addresses))
                return None if prepared is None else (prepared, addresses)
        return None

    def add(self, key: tuple[Any, ...], tensors: Sequence[torch.Tensor], prepared: Any) -> None:
        """Remember something for the call that `describe` gave these for."""
        if not hasattr(guards, "TensorGuards"):  # it is private to PyTorch
            return warn_once("this PyTorch has no TensorGuards, so every call is checked in full")
        if self._entries >= _MOST_ENTRIES:
            self._layouts, self._entries = {}, 0
        layouts = self._layouts.get(key, [])
        if (layout := next((each for each in layouts if each.fits(tensors)), None)) is None:
            layout = _Layout(tensors)
            self._layouts[key] = [layout, *layouts[: _MOST_LAYOUTS - 1]]
        layout.placements[_placement(layout.spans, tuple(map(_address, tensors)))] = prepared
        self._entries += 1


def describe(
    args: tuple[Any, ...], kwargs: Mapping[str, Any]
) -> tuple[tuple[Any, ...], list[torch.Tensor]] | None:
    """Return a key of a call's names, types, scalars and first shape, and its tensors.

    The result is None if the call holds anything else.
    """
    key: list[Any] = [*kwargs]
    tensors: list[torch.Tensor] = []
    if _walk((*args, *kwargs.values()), key, tensors) and tensors:
        return (*key, tensors[0].shape), tensors
    return None


def _walk(values: Sequence[Any], key: list[Any], tensors: list[torch.Tensor]) -> bool:
    kinds = tuple(map(type, values))
    key.append(kinds)  # as 1 == 1.0 == True, and a check may take only one of them
    if _PLAIN.issuperset(kinds):
        key += values
        return True
    for value in values:
        kind: Any = type(value)
        if kind in _TENSORS:
            tensors.append(value)
        elif kind in _PLAIN:
            key.append(value)
        elif isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, tuple):
            if not _walk(value, key, tensors):
                return False
        elif (names := _compared_fields(kind)) is None or not _walk(
            [getattr(value, name) for name in names], key, tensors
        ):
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
