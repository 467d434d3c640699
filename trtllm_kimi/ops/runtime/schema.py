"""A call's type as the flat arguments of a `torch.library` op, and the way back."""

import dataclasses
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_TYPES: dict[Any, str] = {
    torch.Tensor: "Tensor{}?",
    tuple[torch.Tensor, ...]: "Tensor{}[]",
    tuple[int, ...]: "SymInt[]?",
    int: "SymInt?",
    float: "float?",
    bool: "bool?",
    str: "str?",
    torch.dtype: "ScalarType?",
}
_Builder = Callable[[Iterator[Any]], Any]


class Schema:
    """The leaves of a named tuple, which may hold other named tuples, and dataclasses.

    Attributes:
        paths: For each leaf, the attributes that lead to it and whether it is a tensor.
        first_tensor: The dotted path of the first that is one.
        text: The op's schema.
        written: The schema's names of the leaves that are written.
    """

    def __init__(self, call_type: type, writes: Sequence[str]) -> None:
        leaves: list[tuple[tuple[str, ...], Any]] = []
        self._build = _flatten(call_type, (), leaves)
        self.paths = [(path, kind is torch.Tensor) for path, kind in leaves]
        self.first_tensor = next(".".join(path) for path, is_tensor in self.paths if is_tensor)
        if unknown := set(writes) - {".".join(path) for path, _ in leaves}:
            raise TypeError(f"{call_type.__name__} has no {sorted(unknown)}")
        self.written: list[str] = []
        arguments = []
        for index, (path, kind) in enumerate(leaves):
            name, is_written = f"{path[-1]}_{index}", ".".join(path) in writes
            arguments.append(f"{_TYPES[kind].format(f'(a{index}!)' * is_written)} {name}")
            self.written += [name] * is_written
        self.text = f"({', '.join(arguments)}) -> ()"

    def rebuild(self, *leaves: Any) -> Any:
        """Return the call that has these leaves."""
        return self._build(iter(leaves))


def _flatten(kind: Any, path: tuple[str, ...], leaves: list[Any]) -> _Builder:
    """Append the leaves of a type, and return what builds a value of it from theirs."""
    if kind in _TYPES:
        leaves.append((path, kind))
        return lambda values: tuple(x) if isinstance(x := next(values), list) else x
    if typing.get_origin(kind) in (types.UnionType, typing.Union):
        kinds = [each for each in typing.get_args(kind) if each is not type(None)]
        options = [_flatten(each, path, leaves) for each in kinds]
        return lambda values: _first([build(values) for build in options])
    if dataclasses.is_dataclass(kind):
        names = [field.name for field in dataclasses.fields(kind) if field.init]
    elif not (names := getattr(kind, "_fields", [])):
        raise TypeError(f"an op's schema cannot hold {'.'.join(path)}, which is a {kind}")
    hints = typing.get_type_hints(kind)
    builders = {name: _flatten(hints[name], (*path, name), leaves) for name in names}

    def build(values: Iterator[Any]) -> Any:
        fields = {name: builder(values) for name, builder in builders.items()}
        return None if _first(list(fields.values())) is None else kind(**fields)

    return build


def _first(values: list[Any]) -> Any:
    return next((value for value in values if value is not None), None)
