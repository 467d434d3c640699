"""The builds of kernels.cu, and what each takes of an SM. layout.cuh defines the terms."""

import functools
from pathlib import Path
from typing import NamedTuple

from trtllm_kimi.ops.mla.decode.call import WORKSPACE_BYTES_PER_SM
from trtllm_kimi.ops.mla.latent import ROW_DIM
from trtllm_kimi.ops.runtime.cuda import (
    F32,
    I32,
    I64,
    POINTER,
    SM90,
    TENSOR_MAP,
    Kernel,
    Source,
    Struct,
)
from trtllm_kimi.ops.runtime.tuning import Rule, Table

MAX_BLOCKS = 132
SLOT_ALIGNMENT = 128

_CALL = Struct(
    {
        "q cache block_table seq_lens cu_seqlens out lse slots": POINTER,
        "page_bytes table_stride": I64,
        "bmm1 bmm2": Struct({"pointer": POINTER, "value": F32}),
        "batch queries all_queries heads": I32,
        "pages page_size box_shift capacity": I32,
    }
)
_SOURCE = Source(
    Path(__file__).with_name("kernels.cu"),
    SM90,
    {
        "mla_attend": Struct({"cache queries": TENSOR_MAP, "call": _CALL, "rest": TENSOR_MAP}),
        "mla_merge": _CALL,
    },
)
_THREADS = 512
_MOST_ROWS = 64  # More rows' accumulators would not fit beside their queries in an SM's registers.
_SM_REGISTERS = 65536
_BLOCK_SHARED_BYTES = 227 << 10  # Each further block on the SM costs 1 KiB of it.


class Variant(NamedTuple):
    """What a build is specialised on."""

    fp8: bool
    rows: int  # of a block
    cluster: int

    @property
    def tile(self) -> int:
        """The tokens of a stage."""
        return 64 if self.fp8 else 32


def choose_variant(fp8: bool, most_rows: int, fewest_rows: int) -> Variant:
    """Return the narrowest variant that takes the widest request in the fewest items."""
    # Half of a pair would idle on a request that fits one block. But with 64 bf16 rows a block, the
    # fp32 partial results cost more than that.
    cluster = 1 if fewest_rows <= (_MOST_ROWS if fp8 else 48) else 2
    items = -(-most_rows // (cluster * _MOST_ROWS))
    return Variant(fp8, -(-most_rows // (items * cluster * 16)) * 16, cluster)


class Footprint(NamedTuple):
    """What a block takes of its SM. A role needs 26 registers beside its wgmma operands.

    The merge runs in the registers that are left, if any. Its blocks then wait beside the
    attention's, and the kernel after it can start on each SM as soon as the attention leaves.
    """

    stages: int
    loader_registers: int
    softmax_registers: int
    value_registers: int
    operands: int  # of the value product, held in registers at once
    score_ahead: int = 0  # if not 0, weigh a tile while scoring the next; see softmax.cuh
    prefetched_tiles: int = 4  # while the previous kernel ends; too many delay the first

    @property
    def spare_registers(self) -> int:
        roles = self.loader_registers + self.softmax_registers + 2 * self.value_registers
        return _SM_REGISTERS - roles * _THREADS // 4


FOOTPRINT = Table(
    Rule(Footprint(4, 40, 136, 104, 8), "leaves 512 threads", lambda f: f.fp8 and f.rows == 16),
    Rule(Footprint(4, 40, 136, 136, 8), "leaves 256", lambda f: f.fp8 and f.rows == 32),
    Rule(
        Footprint(5, 24, 168, 160, 8, score_ahead=4, prefetched_tiles=2),
        "a pair is bound by its softmax, and has the registers to overlap that",
        lambda f: f.fp8 and f.rows == 48 and f.cluster == 2,
    ),
    Rule(
        Footprint(5, 40, 136, 168, 8, prefetched_tiles=2),
        "a merge in the 128 threads that it could leave is slower than one that waits its turn",
        lambda f: f.fp8 and f.rows == 48,
    ),
    Rule(Footprint(5, 24, 136, 176, 4), "needs every register", lambda f: f.fp8),
    Rule(Footprint(4, 40, 216, 96, 4), "leaves 256 threads", lambda f: f.rows == 16),
    Rule(Footprint(5, 24, 168, 160, 0), "holds no operands in registers", lambda f: f.rows == 64),
    Rule(Footprint(5, 24, 200, 144, 4), "leaves no room for the merge's fp32 partial results"),
)


@functools.cache
def kernels(variant: Variant, footprint: Footprint) -> tuple[Kernel, Kernel]:
    """Return a variant's attention and merge kernels."""
    fp8, rows, cluster = variant
    # Beside the output of 64 bf16 rows, the registers cannot hold all their queries' chunks.
    shared_chunks = 2 if not fp8 and rows == 64 else 0
    weight_rows = 64 if footprint.score_ahead else rows
    # struct Shared and struct MergeShared
    stage = 64 * ROW_DIM + 2 * weight_rows * variant.tile + 8 * rows
    shared = footprint.stages * stage + shared_chunks * rows * 128 + 512
    padding = 3 * MAX_BLOCKS // cluster
    buffer = (64 * rows + padding) * (16 if fp8 else 32) + 4 * (rows + padding) + 16
    room = _BLOCK_SHARED_BYTES - (shared + 1024 if footprint.spare_registers else 0)
    merge_buffers = 2 if 2 * buffer <= room else 1
    merge_shared = merge_buffers * buffer
    if footprint.spare_registers:
        merge_threads, merge_registers = footprint.spare_registers // 32, 32
    else:
        # Over half of an SM's, so that the blocks do not crowd onto the first SM to fall idle.
        merge_threads, merge_registers, merge_shared = _THREADS, 128, max(merge_shared, 120 << 10)
    defines = {
        **{
            name.upper(): value for name, value in (variant._asdict() | footprint._asdict()).items()
        },
        "PACED": cluster == 1 and footprint.loader_registers >= 40,
        "SHARED_CHUNKS": shared_chunks,
        "SHARED_BYTES": shared,
        "MERGE_BUFFERS": merge_buffers,
        "MERGE_THREADS": merge_threads,
        "MERGE_REGISTERS": merge_registers,
        "MERGE_SHARED_BYTES": merge_shared,
        "MAX_BLOCKS": MAX_BLOCKS,
        "WORKSPACE_BYTES_PER_BLOCK": WORKSPACE_BYTES_PER_SM - SLOT_ALIGNMENT,
    }
    build = functools.partial(Kernel, _SOURCE, defines=defines, overlap=True, shares_sm=True)
    return (
        build("mla_attend", _THREADS, shared, cluster=cluster),
        build("mla_merge", merge_threads, merge_shared),
    )
