"""Tile shapes for the portable decode and verify kernels, as measured on Hopper."""

from typing import NamedTuple


class Tile(NamedTuple):
    """The state rows that a program holds in registers at once, and how it spreads them."""

    rows: int
    fold: int
    warps: int


def decode_tile(key_size: int, value_size: int, whole_heads: bool) -> Tile:
    """Choose the tile for a kernel that may split heads between programs, or may not."""
    if not whole_heads:
        # One warp needs no barrier, and the smallest programs leave the shortest tail.
        return Tile(8, 1, 1)
    # With more threads than a head has channels, Triton repeats the convolution in every lane.
    return Tile(min(value_size, 4096 // key_size), max(1, key_size // 64), 4)


def verify_tile(key_size: int, value_size: int) -> Tile:
    """Choose the tile for verify, which holds a whole state across its tokens."""
    return Tile(value_size, key_size // 32, max(4, key_size * value_size // 4096))
