"""Tile shapes for the decode and verify kernels."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The part of a state that a program holds in registers at once."""

    rows: int
    fold: int
    warps: int
    evict: str = ""
    maxnreg: int | None = None


def decode_tile(key_size: int, value_size: int, whole_heads: bool) -> Tile:
    """Choose the tile for a kernel that may split heads between programs, or may not."""
    if whole_heads:
        return Tile(min(value_size, 4096 // key_size), max(1, key_size // 64), 4)
    return Tile(16, 1, 1)


def verify_tile(key_size: int, value_size: int) -> Tile:
    """Choose the tile for verify, which holds a whole state across its tokens."""
    return Tile(value_size, key_size // 32, max(4, key_size * value_size // 4096))
