"""Chooses a variant of kernels.cu and launches it. layout.cuh defines the terms used here."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from trtllm_kimi.ops.mla.decode.call import WORKSPACE_BYTES_PER_SM, MlaDecodeCall, workspace_size
from trtllm_kimi.ops.mla.latent import FP8, ROW_DIM
from trtllm_kimi.ops.runtime.cuda import (
    F32,
    I32,
    I64,
    POINTER,
    SM90,
    TENSOR_MAP,
    Address,
    Kernel,
    Launch,
    Scratch,
    Source,
    Struct,
    tensor_map,
)
from trtllm_kimi.ops.runtime.cuda.pointers import TensorMap
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

_SCALE = Struct({"pointer": POINTER, "value": F32})
_CALL = Struct(
    {
        "block_table seq_lens out slots": POINTER,
        "table_stride": I64,
        "bmm1 bmm2": _SCALE,
        "items items_per_request queries heads page_shift capacity": I32,
    }
)
_SOURCE = Source(
    Path(__file__).with_name("kernels.cu"),
    SM90,
    {"mla_attend": Struct({"cache queries": TENSOR_MAP, "call": _CALL}), "mla_merge": _CALL},
)
_CHUNK = 64
_MAX_WORKERS = 160
_SHARED_BYTES = 227 << 10
_SLOT_ALIGNMENT = 128
# More than half of an SM's, so that the merge's blocks spread over all SMs and do not crowd onto
# the first to fall idle. That matters most for ragged batches.
_MERGE_SHARED_BYTES = 120 << 10


class Variant(NamedTuple):
    """What a build of the kernels is specialised on."""

    fp8: bool
    rows: int  # of a block
    cluster: int

    @property
    def tile(self) -> int:
        """The tokens of a stage."""
        return 64 if self.fp8 else 32


@functools.cache
def choose_variant(fp8: bool, request_rows: int) -> tuple[Variant, int]:
    """Return the variant for requests of this many rows, and the items that each becomes."""
    # More rows' accumulators would not fit beside their queries in an SM's registers.
    most_rows = 64 if fp8 else 48
    cluster = 1 if request_rows <= most_rows else 2
    items = -(-request_rows // (cluster * most_rows))
    rows = -(-request_rows // (items * cluster * 16)) * 16
    return Variant(fp8, rows, cluster), items


@functools.cache
def kernels(variant: Variant) -> tuple[Kernel, Kernel]:
    """Return a variant's attention and merge kernels."""
    defines = {
        "FP8": variant.fp8,
        "ROWS": variant.rows,
        "CLUSTER": variant.cluster,
        "SHARED_BYTES": _SHARED_BYTES,
        "WORKSPACE_BYTES_PER_BLOCK": WORKSPACE_BYTES_PER_SM - _SLOT_ALIGNMENT,
        "MERGE_SHARED_BYTES": _MERGE_SHARED_BYTES,
        "MAX_WORKERS": _MAX_WORKERS,
    }
    return (
        Kernel(_SOURCE, "mla_attend", 512, _SHARED_BYTES, defines, variant.cluster, True),
        Kernel(_SOURCE, "mla_merge", 512, _MERGE_SHARED_BYTES, defines, overlap=True),
    )


def refusal(call: MlaDecodeCall) -> str | None:
    """Say why these kernels cannot take the call, or return None."""
    q, cache = call.as_chains()[:2]
    if cache.dtype not in (FP8, torch.bfloat16) or call.out.dtype != torch.bfloat16:
        return f"it needs an E4M3 or bf16 cache and bf16 out, got {cache.dtype}, {call.out.dtype}"
    if (q.data_ptr() | cache.data_ptr() | cache.stride(0) * cache.element_size()) % 16:
        return "it needs q and the cache's pages to be 16-byte aligned"
    if call.out.data_ptr() % 4:
        return "it needs out to be 4-byte aligned"
    batch, queries, heads, _ = q.shape
    variant, items = choose_variant(cache.dtype == FP8, queries * heads)
    capacity = call.block_table.shape[1] * cache.shape[1]
    if max(capacity, batch * items * (capacity // variant.tile + 4)) >= 2**30:
        return "the block table is too large for its 32-bit tile counts"
    attend, merge = kernels(variant)
    return attend.refusal(q.device) or merge.refusal(q.device)


def launches(call: MlaDecodeCall) -> list[Launch]:
    """Describe the attention and the merge."""
    q, cache, table = call.as_chains()[:3]
    batch, queries, heads, _ = q.shape
    device, page_size = q.device, cache.shape[1]
    variant, items = choose_variant(cache.dtype == FP8, queries * heads)
    workspace = Scratch(workspace_size(device)) if call.workspace is None else call.workspace
    fields = dict(
        block_table=table,
        seq_lens=call.seq_lens,
        out=call.out,
        slots=Address(workspace, alignment=_SLOT_ALIGNMENT),
        table_stride=table.stride(0),
        bmm1=_scale_fields(call.bmm1_scale),
        bmm2=_scale_fields(call.bmm2_scale),
        items=batch * items,
        items_per_request=items,
        queries=queries,
        heads=heads,
        page_shift=page_size.bit_length() - 1,
        capacity=table.shape[1] * page_size,
    )
    attend, merge = kernels(variant)
    grid = (_worker_count(variant, device) * variant.cluster, 1, 1)
    maps = dict(cache=_cache_map(cache, variant), queries=_query_map(q, variant))
    return [attend.bind(device, grid, **maps, call=fields), merge.bind(device, grid, **fields)]


@functools.cache
def _worker_count(variant: Variant, device: torch.device) -> int:
    attend, _ = kernels(variant)
    blocks = min(attend.resident_blocks(device), multiprocessor_count(device), _MAX_WORKERS)
    return blocks // variant.cluster


def _scale_fields(scale: float | torch.Tensor) -> dict[str, object]:
    if isinstance(scale, torch.Tensor):
        return dict(pointer=scale, value=0.0)
    return dict(pointer=None, value=scale)


def _cache_map(cache: torch.Tensor, variant: Variant) -> TensorMap:
    """View the pool as [pages][groups][chunks][8 tokens][64 values]."""
    pages, page_size, _ = cache.shape
    group = (_CHUNK, 8, ROW_DIM // _CHUNK)
    return tensor_map(
        cache,
        (*group, page_size // 8, pages),
        (ROW_DIM, _CHUNK, 8 * ROW_DIM, cache.stride(0)),
        (*group, min(page_size, variant.tile // variant.cluster) // 8, 1),
        swizzle=_CHUNK * cache.element_size(),
    )


def _query_map(q: torch.Tensor, variant: Variant) -> TensorMap:
    """View the queries as [requests][chunks][rows][64 values]; rows past a request's are zero."""
    batch, queries, heads, _ = q.shape
    rows, chunks = queries * heads, ROW_DIM // _CHUNK
    return tensor_map(
        q,
        (_CHUNK, rows, chunks, batch),
        (ROW_DIM, _CHUNK, rows * ROW_DIM),
        (_CHUNK, min(variant.rows, variant.tile), chunks, 1),
        swizzle=_CHUNK * q.element_size(),
    )
