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
    lead: int = 0
    fence: int = 0


SMALL = Variant(tile_rows=16, groups=1, loaders=32, stages=8, blocks=4, batch=2)
LARGE = Variant(tile_rows=176, groups=2, loaders=128, stages=7, blocks=1, batch=1, lead=2)

VARIANT = Table(
    Rule(SMALL, "four warpgroups to an SM hide the unpacking behind the reads", lambda f: f.rows_per_expert <= 4),
    Rule(LARGE, "one unpacking serves all of an expert's rows"),
)

# The least chunks in an item, where there are items enough.
ITEM_CHUNKS = Table(Rule(24, "a claim takes about as long as six chunks"))

# The parts into which the down projection's columns are cut, from the bytes of all its rows.
SLABS = Table(Rule(lambda f: -(-f.row_bytes // 2**29), "each further slab costs about 0.7%"))

PREFETCHED_CHUNKS = Table(Rule(12, "more would crowd L2"))

TRITON_TILE_ROWS = Table(
    Rule(16, "the least that a product takes", lambda f: f.rows_per_expert <= 16),
    Rule(64, "an unpacking serves more rows"),
)
