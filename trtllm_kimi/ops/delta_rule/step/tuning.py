"""Tile shapes of the decode and verify kernels, as measured on Hopper."""

from typing import NamedTuple

from trtllm_kimi.ops.runtime.tuning import Rule, Table


class Tile(NamedTuple):
    """The state rows that a program holds in registers at once, and how it spreads them."""

    rows: int
    fold: int
    warps: int


DECODE_TILE = Table(
    Rule(
        Tile(8, 1, 1),
        "one warp needs no barrier, and the smallest programs leave the shortest tail",
        lambda f: not f.whole_heads,
    ),
    Rule(
        lambda f: Tile(min(f.value_size, 4096 // f.key_size), max(1, f.key_size // 64), 4),
        "with more threads than a head has channels, Triton repeats the convolution in every lane",
    ),
)
VERIFY_TILE = Table(
    Rule(
        lambda f: Tile(f.value_size, f.key_size // 32, max(4, f.key_size * f.value_size // 4096)),
        "verify holds a whole state across its tokens",
    )
)
COMMIT_TILE = Table(Rule(Tile(32, 1, 4), "small programs hide the latency of the records"))
# The Hopper blocks that an SM holds.
HOPPER_BLOCKS = Table(
    Rule(6, "decode wants many blocks in flight", lambda f: not f.capacity),
    Rule(2, "so many raw tokens need the registers", lambda f: f.capacity > 8),
    Rule(3, "likewise", lambda f: f.capacity > 4),
    Rule(3, "whole rows in flight gain more than a fourth block", lambda f: not f.replay),
    Rule(4, "verify is bound by shared memory, whose reads a thread's rows share"),
)
HOPPER_COMMIT_BLOCKS = Table(Rule(6, "as in decode"))
# The blocks that share a head in the Hopper kernel. Each repeats the preamble.
HOPPER_PARTS = Table(
    Rule(
        lambda f: 2 if 2 * f.heads <= f.blocks * f.multiprocessors else 1,
        "verify's preamble is long: halves gain 12% while they fit in one wave, then lose 5%",
        lambda f: f.verify,
    ),
    Rule(
        2,
        "a quarter of a bf16 state is too few bytes, unless SMs would otherwise idle",
        lambda f: f.bf16_pool and 2 * f.heads > f.multiprocessors,
    ),
    Rule(4, "a quarter is a single pass"),
)
