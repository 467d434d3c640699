"""Device code of the portable `mla_decode`: attention over runs of tiles, then a merge."""

import triton
import triton.language as tl

from trtllm_kimi.ops.mla.decode.triton.schedule import (
    count_tiles,
    first_row_of,
    locate,
    read_request,
)
from trtllm_kimi.ops.mla.latent_triton import LOG2_E, NO_SCORE

# Weights are carried times 2^14, so that fp16 keeps them down to 2^-38 of the largest.
_WEIGHT_EXPONENT = tl.constexpr(14.0)
_COUNTS = ["requests", "tokens", "heads", "capacity", "item_rows", "splits", "has_lse"]
_INDICES = ["seq_lens", "cu_seqlens", "lse"]


@triton.jit
def _read_scale(scale: tl.tensor, IS_POINTER: tl.constexpr) -> tl.tensor:
    return tl.load(scale) if IS_POINTER else scale


@triton.jit
def _load_tile(
    kv_cache: tl.tensor, p_table: tl.tensor, page_stride: tl.tensor, last_page: tl.tensor,
    base: tl.tensor, stop: tl.tensor,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Return the latent and rope parts of a request's BLOCK_N rows from `base` on."""
    i_row = tl.arange(0, BLOCK_N)
    # Rows past the end are not loaded: a zero weight would not remove their NaN.
    m_row = i_row < stop - base
    if PAGE % BLOCK_N == 0:
        page, offset = tl.load(p_table + base // PAGE), base % PAGE + i_row
    else:
        page, offset = tl.load(p_table + (base + i_row) // PAGE, m_row, 0), (base + i_row) % PAGE
    page = tl.minimum(tl.maximum(page, 0), last_page).to(tl.int64)
    p_row = (kv_cache + page * page_stride + offset * (LATENT + ROPE))[:, None]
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
    scale: tl.tensor, LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Attend from BLOCK_M queries to rows [start, stop). Return the result and its log2 sum.

    Scores are [BLOCK_M, BLOCK_N] and the sum [BLOCK_M, LATENT], or both are TRANSPOSED.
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
            kv_cache, p_table, page_stride, last_page, base, stop, LATENT, ROPE, PAGE, BLOCK_N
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
    total = tl.sum(total, AXIS)
    result = (acc.T if TRANSPOSED else acc) * (1.0 / tl.maximum(total, 1.0))[:, None]
    return result, _log_sum(peak - _WEIGHT_EXPONENT, total)


@triton.jit
def _log_sum(peak: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return `peak + log2(total)`, for a total that is 0 or at least 1."""
    return tl.where(total == 0, -float("inf"), peak + tl.log2(tl.where(total == 0, 1.0, total)))


@triton.jit
def _clear_padding(
    batch: tl.tuple, out: tl.tensor, lse: tl.tensor, has_lse: tl.tensor, LATENT: tl.constexpr
) -> None:
    """The programs take turns at the rows of query tokens that belong to no request."""
    low = first_row_of(batch, 0)
    owned = tl.maximum(first_row_of(batch, batch[2]) - low, 0)
    program = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    for i in range(program, batch[3] * batch[4] - owned, tl.num_programs(0) * tl.num_programs(1)):
        row = tl.where(i < low, i, i + owned).to(tl.int64)
        tl.store(out + row * LATENT + tl.arange(0, LATENT), tl.zeros([LATENT], tl.float32))
        tl.store(lse + row, -float("inf"), has_lse != 0)


@triton.jit(
    do_not_specialize=[*_COUNTS, "table_stride", "last_page"],
    do_not_specialize_on_alignment=[*_INDICES, "block_table", "bmm1_scale", "bmm2_scale"],
)
def mla_decode_kernel(
    seq_lens: tl.tensor, cu_seqlens: tl.tensor, requests: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, capacity: tl.tensor, item_rows: tl.tensor, splits: tl.tensor,
    out: tl.tensor, lse: tl.tensor, has_lse: tl.tensor, partials: tl.tensor, log_sums: tl.tensor,
    q: tl.tensor, kv_cache: tl.tensor, block_table: tl.tensor,
    bmm1_scale: tl.tensor, bmm2_scale: tl.tensor,
    page_stride: tl.tensor, table_stride: tl.tensor, last_page: tl.tensor,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
    BMM1_IS_POINTER: tl.constexpr, BMM2_IS_POINTER: tl.constexpr, TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes one split for BLOCK_M of each item's rows."""
    batch = (seq_lens, cu_seqlens, requests, tokens, heads, capacity, item_rows)
    # Programs that read the same pages are neighbours, so that they meet in the L2 cache.
    split, first_own = tl.program_id(1), tl.program_id(0) * BLOCK_M
    i_own, i_latent = first_own + tl.arange(0, BLOCK_M), tl.arange(0, LATENT)[None, :]
    score_scale = _read_scale(bmm1_scale, BMM1_IS_POINTER) * LOG2_E
    value_scale = _read_scale(bmm2_scale, BMM2_IS_POINTER)
    if cu_seqlens is not None:
        _clear_padding(batch, out, lse, has_lse, LATENT)

    all_tiles = count_tiles(batch, BLOCK_N)
    run = tl.cdiv(all_tiles, splits)
    remaining = tl.minimum(run, all_tiles - split * run)
    request, done, _ = locate(batch, split * run, BLOCK_N, False)  # `done` of the request's tiles
    while (remaining > 0) & (request < requests):
        first_row, rows, length, tiles = read_request(batch, request, BLOCK_N)
        skipped, tile = done // tiles * item_rows, done % tiles
        taken = tl.where(skipped < rows, tl.minimum(tiles - tile, remaining), 0)
        if skipped + first_own < rows:
            m_row = (i_own < item_rows) & (skipped + i_own < rows)
            i_row = tl.minimum(skipped + i_own, rows - 1)
            query = (first_row + i_row).to(tl.int64)
            result, log_sum = _attend(
                q + query * (LATENT + ROPE), length - (rows - 1 - i_row) // heads, kv_cache,
                block_table + request.to(tl.int64) * table_stride, page_stride, last_page,
                tile * BLOCK_N, tl.minimum((tile + taken) * BLOCK_N, length), score_scale,
                LATENT, ROPE, PAGE, BLOCK_M, BLOCK_N, TRANSPOSED,
            )  # fmt: skip
            result *= value_scale
            if taken == tiles:
                tl.store(out + query[:, None] * LATENT + i_latent, result, m_row[:, None])
                tl.store(lse + query, log_sum / LOG2_E, m_row & (has_lse != 0))
            else:
                slot = (2 * split + (tile == 0).to(tl.int32)) * item_rows + i_own
                tl.store(partials + slot[:, None] * LATENT + i_latent, result, m_row[:, None])
                tl.store(log_sums + slot, log_sum, m_row)
        remaining -= taken
        has_more = skipped + item_rows < rows
        done = tl.where(has_more, done + taken, 0)
        request += tl.where(has_more, 0, 1)


@triton.jit(do_not_specialize=_COUNTS, do_not_specialize_on_alignment=_INDICES)
def mla_merge_kernel(
    seq_lens: tl.tensor, cu_seqlens: tl.tensor, requests: tl.tensor, tokens: tl.tensor,
    heads: tl.tensor, capacity: tl.tensor, item_rows: tl.tensor, splits: tl.tensor,
    out: tl.tensor, lse: tl.tensor, has_lse: tl.tensor, partials: tl.tensor, log_sums: tl.tensor,
    LATENT: tl.constexpr, BLOCK_N: tl.constexpr,
    PARTS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program sums a [ROWS, COLUMNS] block of an item's partial results, PARTS at a time."""
    batch = (seq_lens, cu_seqlens, requests, tokens, heads, capacity, item_rows)
    request, item, ahead = locate(batch, tl.program_id(0), BLOCK_N, True)
    first_row, rows, _, tiles = read_request(batch, request, BLOCK_N)
    first_row += item * item_rows
    rows = tl.minimum(rows - item * item_rows, item_rows)
    run = tl.maximum(tl.cdiv(count_tiles(batch, BLOCK_N), splits), 1)
    first, last = (ahead + item * tiles) // run, (ahead + (item + 1) * tiles - 1) // run
    if (first < last) & (tl.program_id(1) * ROWS < rows):
        i_row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        m_row, i_row = i_row < rows, tl.minimum(i_row, rows - 1)
        i_column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        # Each of the PARTS lanes keeps its own running softmax, so the loop reduces nothing.
        peak = tl.full([PARTS, ROWS, 1], NO_SCORE, tl.float32)
        total = tl.zeros([PARTS, ROWS, 1], tl.float32)
        acc = tl.zeros([PARTS, ROWS, COLUMNS], tl.float32)
        for base in range(first, last + 1, PARTS):
            i_split = base + tl.arange(0, PARTS)[:, None, None]
            slot = (2 * i_split + (i_split == first).to(tl.int32)) * item_rows + i_row[None, :, :]
            log_sum = tl.load(log_sums + slot, i_split <= last, -float("inf"))
            part = tl.load(partials + slot * LATENT + i_column[None, :, :], i_split <= last, 0.0)
            new_peak = tl.maximum(peak, log_sum)
            decay, weight = tl.exp2(peak - new_peak), tl.exp2(log_sum - new_peak)
            total = total * decay + weight
            acc = acc * decay + part * weight
            peak = new_peak
        top = tl.max(peak, 0)
        decay = tl.exp2(peak - top[None, :, :])
        all_parts = tl.sum(total * decay, 0)
        query = (first_row + i_row).to(tl.int64)
        result = tl.sum(acc * decay, 0) / tl.maximum(all_parts, 1.0)
        tl.store(out + query * LATENT + i_column, result, m_row)
        m_lse = m_row & (has_lse != 0) & (tl.program_id(2) == 0)
        tl.store(lse + query, _log_sum(top, all_parts) / LOG2_E, m_lse)
