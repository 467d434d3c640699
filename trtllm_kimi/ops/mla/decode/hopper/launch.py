"""Describes the launches of kernels.cu. layout.cuh defines the terms used here."""

import functools
import math

import torch

from trtllm_kimi.ops.mla.decode.call import MlaDecodeCall, workspace_size
from trtllm_kimi.ops.mla.decode.hopper.variants import (
    FOOTPRINT,
    MAX_BLOCKS,
    SLOT_ALIGNMENT,
    Variant,
    choose_variant,
    kernels,
)
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROW_DIM
from trtllm_kimi.ops.runtime.cuda import Address, Kernel, Launch, Scratch, tensor_map
from trtllm_kimi.ops.runtime.cuda.pointers import TensorMap
from trtllm_kimi.ops.runtime.tiers import multiprocessor_count

_CHUNK = 64  # values
_PANEL_WIDTH = 128  # bytes


def _choose(call: MlaDecodeCall) -> tuple[Variant, Kernel, Kernel]:
    most_rows = call.max_query_len * call.heads
    fewest_rows = most_rows if call.cu_seqlens is None else call.heads
    variant = choose_variant(call.q.dtype == FP8, most_rows, fewest_rows)
    return variant, *kernels(variant, FOOTPRINT.choose(**variant._asdict()))


def refusal(call: MlaDecodeCall) -> str | None:
    """Say why these kernels cannot take the call, or return None."""
    q, cache, out = call.q, call.kv_cache, call.out
    if cache.dtype not in (FP8, torch.bfloat16) or out.dtype != torch.bfloat16:
        return f"it needs an E4M3 or bf16 cache and bf16 out, got {cache.dtype}, {out.dtype}"
    if (widths := (q.shape[-1], out.shape[-1])) != (ROW_DIM, LATENT_DIM):
        return f"it needs row and value widths of {ROW_DIM, LATENT_DIM}, got {widths}"
    if cache.shape[1] % 16:
        return f"it needs pages of a multiple of 16 rows, got {cache.shape[1]}"
    if (q.data_ptr() | cache.data_ptr() | cache.stride(0) * cache.element_size()) % 16:
        return "it needs q and the cache's pages to be 16-byte aligned"
    if out.data_ptr() % 4:
        return "it needs out to be 4-byte aligned"
    variant, attend, merge = _choose(call)
    tiles = call.most_items(variant.rows * variant.cluster) * (call.capacity // variant.tile + 4)
    if max(call.capacity, tiles, call.tokens * call.heads) >= 2**30:
        return "the batch or its block table is too large for 32-bit counts"
    return attend.refusal(q.device) or merge.refusal(q.device)


def launches(call: MlaDecodeCall) -> list[Launch]:
    """Describe the attention and the merge."""
    q, cache, device = call.q, call.kv_cache, call.q.device
    workspace = call.checked_workspace()
    slots = Scratch(workspace_size(device)) if workspace is None else workspace
    variant, attend, merge = _choose(call)
    box_tokens = math.gcd(cache.shape[1], variant.tile // variant.cluster)
    fields = dict(
        q=q,
        cache=cache,
        block_table=call.block_table,
        seq_lens=call.seq_lens,
        cu_seqlens=call.cu_seqlens,
        out=call.out,
        lse=call.lse,
        slots=Address(slots, alignment=SLOT_ALIGNMENT),
        page_bytes=cache.stride(0) * cache.element_size(),
        table_stride=call.block_table.stride(0),
        bmm1=_scale_fields(call.bmm1_scale),
        bmm2=_scale_fields(call.bmm2_scale),
        batch=len(call.seq_lens),
        queries=min(call.max_query_len, call.tokens),
        all_queries=call.tokens,
        heads=call.heads,
        pages=cache.shape[0],
        page_size=cache.shape[1],
        box_shift=box_tokens.bit_length() - 1,
        capacity=call.capacity,
    )
    grid = (_block_count(attend, device), 1, 1)
    panels = _cache_map(cache, box_tokens, _PANEL_WIDTH // cache.element_size())
    rest = _cache_map(cache, box_tokens, _CHUNK, box_columns=1) if variant.fp8 else panels
    maps = dict(cache=panels, rest=rest, queries=_query_map(q, variant))
    return [attend.bind(device, grid, **maps, call=fields), merge.bind(device, grid, **fields)]


@functools.cache
def _block_count(attend: Kernel, device: torch.device) -> int:
    blocks = min(attend.resident_blocks(device), multiprocessor_count(device), MAX_BLOCKS)
    return blocks - blocks % attend.cluster


def _scale_fields(scale: float | torch.Tensor) -> dict[str, object]:
    if isinstance(scale, torch.Tensor):
        return dict(pointer=scale, value=0.0)
    return dict(pointer=None, value=scale)


def _cache_map(cache: torch.Tensor, box_tokens: int, width: int, box_columns: int = 0) -> TensorMap:
    """View the pool as [pages][groups][whole columns][8 tokens][`width` values].

    A box takes every column, unless it is given their number.
    """
    pages, page_size, _ = cache.shape
    columns = ROW_DIM // width
    return tensor_map(
        cache,
        (width, 8, columns, page_size // 8, pages),
        (ROW_DIM, width, 8 * ROW_DIM, cache.stride(0)),
        (width, 8, box_columns or columns, box_tokens // 8, 1),
        swizzle=width * cache.element_size(),
    )


def _query_map(q: torch.Tensor, variant: Variant) -> TensorMap:
    """View the queries as [chunks][rows][64 values]."""
    chunks = ROW_DIM // _CHUNK
    return tensor_map(
        q,
        (_CHUNK, q.numel() // ROW_DIM, chunks),
        (ROW_DIM, _CHUNK),
        (_CHUNK, min(variant.rows, variant.tile), chunks),
        swizzle=_CHUNK * q.element_size(),
    )
