"""A kernel's parameter struct: filled by field name, and checked when the kernel is compiled."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple


class Scalar(NamedTuple):
    """A field that has no fields."""

    format: str  # for `struct`
    kind: str  # of params_check.cuh
    size: int
    alignment: int


BOOL = Scalar("?", "INTEGER", 1, 1)
I32 = Scalar("i", "INTEGER", 4, 4)
I64 = Scalar("q", "INTEGER", 8, 8)
F32 = Scalar("f", "REAL", 4, 4)
POINTER = Scalar("Q", "POINTER", 8, 8)
TENSOR_MAP = Scalar("128s", "OTHER", 128, 64)


class Array:
    """A field of `length` elements, which is filled from a sequence."""

    def __init__(self, element: "Scalar | Array | Struct", length: int) -> None:
        self.members = {f"[{index}]": element for index in range(length)}
        self.size: int = element.size * length
        self.alignment: int = element.alignment

    def flatten(self, values: Any, into: list[Any]) -> None:
        for element, value in zip(self.members.values(), values, strict=True):
            into.append(value) if isinstance(element, Scalar) else element.flatten(value, into)


class Struct:
    """The fields of a C++ struct, in its order. One key may name several, apart by spaces.

    Attributes:
        scalars: Every scalar in it, at any depth.
        pack: Returns the struct's bytes, given a value for each of those.
    """

    def __init__(self, fields: Mapping[str, "Scalar | Array | Struct"]) -> None:
        self._fields = {name: kind for names, kind in fields.items() for name in names.split()}
        self.members = {f".{name}": kind for name, kind in self._fields.items()}
        self.alignment: int = max(kind.alignment for kind in fields.values())
        *_, (_, offset, last) = _members(self)
        self.size: int = _round_up(offset + last.size, self.alignment)
        leaves = [(at, kind) for _, at, kind in _tree(self) if isinstance(kind, Scalar)]
        self.scalars = [kind for _, kind in leaves]
        ends = [*(at for at, _ in leaves[1:]), self.size]
        formats = (f"{k.format}{e - at - k.size}x" for (at, k), e in zip(leaves, ends, strict=True))
        self.pack = struct.Struct("=" + "".join(formats)).pack

    def flatten(self, values: Mapping[str, Any], into: list[Any]) -> None:
        """Append the values of the scalars. A struct inside is given as a mapping too."""
        if values.keys() != self._fields.keys():
            missing, unknown = self._fields.keys() - values, values.keys() - self._fields
            raise TypeError(f"fields {sorted(missing)} are missing and {sorted(unknown)} unknown")
        for name, kind in self._fields.items():
            value = values[name]
            into.append(value) if isinstance(kind, Scalar) else kind.flatten(value, into)

    def assertions(self, function: str) -> str:
        """Return C++ that compiles only if this is the struct that `function` takes."""
        lines = [f"CHECK_PARAMS({function}, {self.size})"]
        for path, offset, kind in [("", 0, self), *_tree(self)]:
            if isinstance(kind, Scalar):
                lines.append(f"CHECK_FIELD({path[1:]}, {offset}, {kind.size}, {kind.kind})")
            elif isinstance(kind, Struct):
                # A binding needs a name for every field, even for one that fills old padding.
                lines.append(f"{{ auto& [{'_, '.join(kind._fields)}_] = params{path}; }}")
        return "\n".join([*lines, "}\n"])


def _members(parent: Array | Struct) -> Iterator[tuple[str, int, Scalar | Array | Struct]]:
    offset = 0
    for name, kind in parent.members.items():
        offset = _round_up(offset, kind.alignment)
        yield name, offset, kind
        offset += kind.size


def _tree(parent: Array | Struct) -> Iterator[tuple[str, int, Scalar | Array | Struct]]:
    """Yield the path, offset and type of every member at any depth, in the order of memory."""
    for name, offset, kind in _members(parent):
        yield name, offset, kind
        if not isinstance(kind, Scalar):
            yield from ((name + path, offset + at, each) for path, at, each in _tree(kind))


def _round_up(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment
