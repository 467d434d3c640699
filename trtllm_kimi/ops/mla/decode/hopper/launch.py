"""Chooses a variant of kernels.cu and launches it. layout.cuh defines the terms used here."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from trtllm_kimi.ops.mla.decode.call import WORKSPACE_BYTES_PER_SM, MlaDecodeCall
from trtllm_kimi.ops.mla.latent import FP8, ROW_DIM
from trtllm_kimi.ops.runtime.cuda import Kernel, tensor_map
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

_SOURCE = Path(__file__).with_name("kernels.cu")
_CALL = "PPPPq Pf4x Pf4x 6i"  # struct Call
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
    params = "128s128s" + _CALL
    return (
        Kernel(_SOURCE, "mla_attend", params, 512, _SHARED_BYTES, defines, variant.cluster, True),
        Kernel(_SOURCE, "mla_merge", _CALL, 512, _MERGE_SHARED_BYTES, defines, overlap=True),
    )


def refusal(call: MlaDecodeCall) -> str | None:
    """Say why these kernels cannot take the call, or return None."""
    q, cache = call.q, call.kv_cache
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


def run(call: MlaDecodeCall) -> None:
    """Launch both kernels."""
    q, cache, table = call.q, call.kv_cache, call.block_table
    batch, queries, heads, _ = q.shape
    device, page_size = q.device, cache.shape[1]
    variant, items = choose_variant(cache.dtype == FP8, queries * heads)
    fields = (
        table.data_ptr(),
        call.seq_lens.data_ptr(),
        call.out.data_ptr(),
        -(-call.workspace.data_ptr() // _SLOT_ALIGNMENT) * _SLOT_ALIGNMENT,
        table.stride(0),
        *_scale_fields(call.bmm1_scale),
        *_scale_fields(call.bmm2_scale),
        batch * items,
        items,
        queries,
        heads,
        page_size.bit_length() - 1,
        table.shape[1] * page_size,
    )
    attend, merge = kernels(variant)
    grid = (_worker_count(variant, device) * variant.cluster, 1, 1)
    maps = _cache_map(cache, variant), _query_map(q, variant)
    attend.launch(device, grid, *maps, *fields)
    merge.launch(device, grid, *fields)


@functools.cache
def _worker_count(variant: Variant, device: torch.device) -> int:
    attend, _ = kernels(variant)
    blocks = min(attend.resident_blocks(device), multiprocessor_count(device), _MAX_WORKERS)
    return blocks // variant.cluster


def _scale_fields(scale: float | torch.Tensor) -> tuple[int, float]:
    return (scale.data_ptr(), 0.0) if isinstance(scale, torch.Tensor) else (0, scale)


def _cache_map(cache: torch.Tensor, variant: Variant) -> bytes:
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


def _query_map(q: torch.Tensor, variant: Variant) -> bytes:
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
