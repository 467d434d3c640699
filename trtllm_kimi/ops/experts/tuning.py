"""How the experts' work is cut, from the shapes alone."""

from typing import NamedTuple

from trtllm_kimi.ops.runtime.tuning import Rule, Table


class Variant(NamedTuple):
    """A build of the Hopper product. `hopper/pipeline.cuh` explains the fields."""

    tile_rows: int
    groups: int
    loaders: int
    stages: int
    blocks: int
    batch: int
    slices: int = 1
    fp8: bool = False


SLICED = Variant(tile_rows=16, groups=1, loaders=32, stages=7, blocks=1, batch=2, slices=4)
SMALL = Variant(tile_rows=16, groups=1, loaders=32, stages=8, blocks=4, batch=2)
MEDIUM = Variant(tile_rows=96, groups=3, loaders=128, stages=8, blocks=1, batch=1)
LARGE = Variant(tile_rows=176, groups=2, loaders=128, stages=7, blocks=1, batch=1)
LARGE_FP8 = LARGE._replace(stages=10, fp8=True)

# For one product, from what an even router gives. Any variant is right for any routing.
VARIANT = Table(
    Rule(
        SLICED,
        "with few panels, the walk along the last of them is much of the time",
        lambda f: f.rows_per_expert <= 4 and f.panels_per_sm <= 16 and f.chunks >= 16,
    ),
    Rule(
        SMALL,
        "four warpgroups to an SM hide the unpacking behind the reads",
        lambda f: f.rows_per_expert <= 4,
    ),
    Rule(MEDIUM, "a third warpgroup unpacks while two multiply", lambda f: f.rows_per_expert <= 80),
    Rule(
        LARGE_FP8,
        "FP8 takes longer to unpack, and pays only where products dominate",
        lambda f: f.fp8,
    ),
    Rule(LARGE, "one unpacking serves all of an expert's rows"),
)

SORT_BLOCKS = Table(
    Rule(1, "a single block needs no counting kernel", lambda f: f.pairs <= 2048),
    Rule(lambda f: min(-(-f.pairs // 1024), 32), "every block reads the counts of all"),
)

# The least chunks in an item, where there are items enough.
ITEM_CHUNKS = Table(Rule(24, "a claim takes about as long as three chunks"))

# The parts into which the down projection's columns are cut, from the bytes of all its rows.
SLABS = Table(Rule(lambda f: -(-f.row_bytes // 2**29), "each further slab costs about 0.7%"))

TRITON_TILE_ROWS = Table(
    Rule(16, "the least that a product takes", lambda f: f.rows_per_expert <= 16),
    Rule(64, "an unpacking serves more rows"),
)
