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
        "batch queries all_queries heads fewest_rows most_rows": I32,
        "pages page_size box_shift capacity": I32,
    }
)
_SOURCE = Source(
    Path(__file__).with_name("kernels.cu"),
    SM90,
    {"mla_attend": Struct({"cache queries": TENSOR_MAP, "call": _CALL}), "mla_merge": _CALL},
)
_THREADS = 512
_SM_REGISTERS = 65536


class Variant(NamedTuple):
    """What a build is specialised on."""

    fp8: bool
    rows: int  # of a block
    cluster: int

    @property
    def tile(self) -> int:
        """The tokens of a stage."""
        return 64 if self.fp8 else 32


def most_block_rows(fp8: bool) -> int:
    """More rows' accumulators would not fit beside their queries in an SM's registers."""
    return 64 if fp8 else 48


def choose_variant(fp8: bool, request_rows: int) -> Variant:
    """Return the narrowest variant that takes requests of this many rows in the fewest items."""
    cluster = 1 if request_rows <= most_block_rows(fp8) else 2
    items = -(-request_rows // (cluster * most_block_rows(fp8)))
    return Variant(fp8, -(-request_rows // (items * cluster * 16)) * 16, cluster)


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

    @property
    def spare_registers(self) -> int:
        roles = self.loader_registers + self.softmax_registers + 2 * self.value_registers
        return _SM_REGISTERS - roles * _THREADS // 4


FOOTPRINT = Table(
    Rule(Footprint(4, 40, 136, 104, 8), "leaves 512 threads", lambda f: f.fp8 and f.rows == 16),
    Rule(Footprint(4, 40, 136, 136, 8), "leaves 256", lambda f: f.fp8 and f.rows == 32),
    Rule(Footprint(4, 24, 136, 160, 8), "leaves 128", lambda f: f.fp8 and f.rows == 48),
    Rule(Footprint(5, 24, 136, 176, 4), "needs every register", lambda f: f.fp8),
    Rule(Footprint(4, 40, 216, 96, 4), "leaves 256 threads", lambda f: f.rows == 16),
    Rule(Footprint(5, 24, 200, 144, 4), "leaves no room for the merge's fp32 partial results"),
)


@functools.cache
def kernels(variant: Variant, footprint: Footprint) -> tuple[Kernel, Kernel]:
    """Return a variant's attention and merge kernels."""
    fp8, rows, cluster = variant
    # struct Shared and struct MergeShared
    shared = footprint.stages * (64 * ROW_DIM + rows * (2 * variant.tile + 8)) + 512
    padding = 3 * MAX_BLOCKS // cluster
    merge_shared = (64 * rows + padding) * (16 if fp8 else 32) + 4 * (rows + padding) + 16
    if footprint.spare_registers:
        merge_threads, merge_registers = footprint.spare_registers // 32, 32
    else:
        # Over half of an SM's, so that the blocks do not crowd onto the first SM to fall idle.
        merge_threads, merge_registers, merge_shared = _THREADS, 128, 120 << 10
    defines = {
        **{
            name.upper(): value for name, value in (variant._asdict() | footprint._asdict()).items()
        },
        "SHARED_BYTES": shared,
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
