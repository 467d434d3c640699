"""Device code of the portable `mla_decode`: attention over runs of tiles, then a merge."""

import triton
import triton.language as tl

from trtllm_kimi.ops.mla.decode.triton.schedule import (
    count_tiles,
    load_length,
    locate_tile,
    sum_tiles,
)
from trtllm_kimi.ops.mla.latent_triton import LATENT, LOG2_E, NO_SCORE, ROPE, ROW

# Weights are carried times 2^14, so that fp16 keeps them down to 2^-38 of the largest.
_WEIGHT_EXPONENT = tl.constexpr(14.0)
_COUNTS = ["batch", "rows", "heads", "splits", "capacity"]


@triton.jit
def _read_scale(scale: tl.tensor, IS_POINTER: tl.constexpr) -> tl.tensor:
    return tl.load(scale) if IS_POINTER else scale


@triton.jit
def _load_tile(
    kv_cache: tl.tensor, p_table: tl.tensor, page_stride: tl.tensor, last_page: tl.tensor,
    base: tl.tensor, stop: tl.tensor, PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the latent and rope parts of a request's BLOCK_N rows from `base` on."""
    i_row = tl.arange(0, BLOCK_N)
    # Rows past the end are not loaded: a zero weight would not remove their NaN.
    m_row = i_row < stop - base
    if PAGE >= BLOCK_N:
        page, offset = tl.load(p_table + base // PAGE), base % PAGE + i_row
    else:
        page, offset = tl.load(p_table + (base + i_row) // PAGE, m_row, 0), i_row % PAGE
    page = tl.minimum(tl.maximum(page, 0), last_page).to(tl.int64)
    p_row = (kv_cache + page * page_stride + offset * ROW)[:, None]
    latent = tl.load(p_row + tl.arange(0, LATENT)[None, :], m_row[:, None], 0.0)
    return latent, tl.load(p_row + LATENT + tl.arange(0, ROPE)[None, :], m_row[:, None], 0.0)


@triton.jit
def _product(a: tl.tensor, b: tl.tensor, acc: tl.tensor, TRANSPOSED: tl.constexpr) -> tl.tensor:
    """Return `a @ b + acc`, in which `acc` and the result may be held transposed."""
    if TRANSPOSED:
        return tl.dot(b.T, a.T, acc, input_precision="ieee")
    else:
        return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def _attend(
    p_q: tl.tensor, visible: tl.tensor, kv_cache: tl.tensor, p_table: tl.tensor,
    page_stride: tl.tensor, last_page: tl.tensor, start: tl.tensor, stop: tl.tensor,
    scale: tl.tensor, PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Attend from BLOCK_M queries to rows [start, stop). Return the result and its log2 weight.

    Scores are [BLOCK_M, BLOCK_N] and the sum [BLOCK_M, 512], or both are TRANSPOSED.
    """
    AXIS: tl.constexpr = 0 if TRANSPOSED else 1  # Of cache rows, in the scores.
    q_latent = tl.load(p_q[:, None] + tl.arange(0, LATENT)[None, :])
    q_rope = tl.load(p_q[:, None] + LATENT + tl.arange(0, ROPE)[None, :])
    peak = tl.full([BLOCK_M], NO_SCORE, tl.float32)
    if TRANSPOSED:
        # Summing across rows would cross warps here, so it waits until after the loop.
        total, acc = (
            tl.zeros([BLOCK_N, BLOCK_M], tl.float32),
            tl.zeros([LATENT, BLOCK_M], tl.float32),
        )
    else:
        total, acc = tl.zeros([BLOCK_M, 1], tl.float32), tl.zeros([BLOCK_M, LATENT], tl.float32)
    for base in range(start, stop, BLOCK_N):
        latent, rope = _load_tile(
            kv_cache, p_table, page_stride, last_page, base, stop, PAGE, BLOCK_N
        )
        # E4M3 is exact in fp16, whose products accumulate in full fp32 on every GPU.
        # Converting after the scores instead makes the compiler spill.
        values = latent.to(tl.float16) if latent.dtype.is_fp8() else latent
        scores = _product(q_latent, latent.T, None, TRANSPOSED)
        scores = _product(q_rope, rope.T, scores, TRANSPOSED)
        position = tl.expand_dims(base + tl.arange(0, BLOCK_N), 1 - AXIS)
        scores = tl.where(position < tl.expand_dims(visible, AXIS), scores * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, AXIS))
        decay = tl.expand_dims(tl.exp2(peak - new_peak), AXIS)
        weights = tl.exp2(scores - tl.expand_dims(new_peak, AXIS) + _WEIGHT_EXPONENT)
        total = total * decay + (weights if TRANSPOSED else tl.sum(weights, 1, keep_dims=True))
        weights = weights.to(values.dtype)
        acc = _product(weights.T if TRANSPOSED else weights, values, acc * decay, TRANSPOSED)
        peak = new_peak
    total = tl.maximum(tl.sum(total, AXIS), 1.0)
    return (acc.T if TRANSPOSED else acc) * (1.0 / total)[:, None], peak + tl.log2(total)


@triton.jit(
    do_not_specialize=[*_COUNTS, "table_stride", "last_page"],
    do_not_specialize_on_alignment=["block_table", "seq_lens", "bmm1_scale", "bmm2_scale"],
)
def mla_decode_kernel(
    q: tl.tensor, kv_cache: tl.tensor, block_table: tl.tensor, seq_lens: tl.tensor,
    bmm1_scale: tl.tensor, bmm2_scale: tl.tensor, out: tl.tensor,
    partials: tl.tensor, log_weights: tl.tensor,
    batch: tl.tensor, rows: tl.tensor, heads: tl.tensor, splits: tl.tensor, capacity: tl.tensor,
    page_stride: tl.tensor, table_stride: tl.tensor, last_page: tl.tensor,
    PAGE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BMM1_IS_POINTER: tl.constexpr, BMM2_IS_POINTER: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one split for BLOCK_M of a request's `rows` = Q * H queries."""
    # Programs that read the same pages are neighbours, so that they meet in the L2 cache.
    split = tl.program_id(1)
    i_row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    m_row, i_latent = i_row < rows, tl.arange(0, LATENT)
    i_row = tl.minimum(i_row, rows - 1)
    later_queries = (rows - 1 - i_row) // heads
    score_scale = _read_scale(bmm1_scale, BMM1_IS_POINTER) * LOG2_E
    value_scale = _read_scale(bmm2_scale, BMM2_IS_POINTER)

    _, all_tiles = sum_tiles(seq_lens, 0, batch, capacity, BLOCK_N)
    run = tl.cdiv(all_tiles, splits)
    remaining = tl.minimum(run, all_tiles - split * run)
    request, tile = locate_tile(seq_lens, split * run, batch, capacity, BLOCK_N)
    while remaining > 0:
        length = load_length(seq_lens, request, capacity)
        tiles = count_tiles(length, BLOCK_N)
        taken = tl.minimum(tiles - tile, remaining)
        query = request.to(tl.int64) * rows + i_row
        result, log_weight = _attend(
            q + query * ROW, length - later_queries, kv_cache,
            block_table + request.to(tl.int64) * table_stride, page_stride, last_page,
            tile * BLOCK_N, tl.minimum((tile + taken) * BLOCK_N, length), score_scale,
            PAGE, BLOCK_M, BLOCK_N, TRANSPOSED,
        )  # fmt: skip
        result *= value_scale
        if taken == tiles:
            tl.store(out + query[:, None] * LATENT + i_latent[None, :], result, m_row[:, None])
        else:
            slot = (2 * split + (tile == 0).to(tl.int32)) * rows + i_row
            tl.store(partials + slot[:, None] * LATENT + i_latent[None, :], result, m_row[:, None])
            tl.store(log_weights + slot, log_weight, m_row)
        remaining -= taken
        request += 1
        tile = 0


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=["seq_lens"])
def mla_merge_kernel(
    partials: tl.tensor, log_weights: tl.tensor, seq_lens: tl.tensor, out: tl.tensor,
    batch: tl.tensor, rows: tl.tensor, splits: tl.tensor, capacity: tl.tensor,
    BLOCK_N: tl.constexpr, PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums a [ROWS, COLUMNS] block of a request's partial results, PARTS at a time."""
    request = tl.program_id(0)
    i_row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    m_row, i_row = i_row < rows, tl.minimum(i_row, rows - 1)
    i_column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    ahead, all_tiles = sum_tiles(seq_lens, request, batch, capacity, BLOCK_N)
    run = tl.cdiv(all_tiles, splits)
    first = ahead // run
    last = (ahead + count_tiles(load_length(seq_lens, request, capacity), BLOCK_N) - 1) // run
    if first < last:
        # Each of the PARTS lanes keeps its own running softmax, so the loop reduces nothing.
        peak = tl.full([PARTS, ROWS, 1], NO_SCORE, tl.float32)
        total = tl.zeros([PARTS, ROWS, 1], tl.float32)
        acc = tl.zeros([PARTS, ROWS, COLUMNS], tl.float32)
        for base in range(first, last + 1, PARTS):
            i_split = base + tl.arange(0, PARTS)[:, None, None]
            slot = (2 * i_split + (i_split == first).to(tl.int32)) * rows + i_row[None, :, None]
            log_weight = tl.load(log_weights + slot, i_split <= last, -float("inf"))
            part = tl.load(partials + slot * LATENT + i_column[None, None, :], i_split <= last, 0.0)
            new_peak = tl.maximum(peak, log_weight)
            decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_weight - new_peak)
            total = total * decay + weight
            acc = acc * decay + part * weight
            peak = new_peak
        decay = tl.exp2(peak - tl.max(peak, 0, keep_dims=True))
        result = tl.sum(acc * decay, 0) / tl.sum(total * decay, 0)
        query = request.to(tl.int64) * rows + i_row
        tl.store(out + query[:, None] * LATENT + i_column[None, :], result, m_row[:, None])
