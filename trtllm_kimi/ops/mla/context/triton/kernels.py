"""Device code of the portable `mla_context`: the gather, and attention to one window."""

import triton
import triton.language as tl

from trtllm_kimi.ops.mla.latent_triton import LOG2_E, NO_SCORE


@triton.jit
def _find_context(
    sums: tl.tensor, contexts: tl.tensor, item: tl.tensor, UNIT: tl.constexpr, GAP: tl.constexpr
) -> tl.tensor:
    """Return the last context n whose first item, `sums[n] // UNIT + GAP * n`, is up to `item`."""
    low = 0
    high = contexts
    while high - low > 1:
        middle = (low + high) // 2
        reached = tl.load(sums + middle) // UNIT + GAP * middle <= item
        low = tl.where(reached, middle, low)
        high = tl.where(reached, high, middle)
    return low


@triton.jit(
    do_not_specialize=["window_start", "contexts", "last_page", "table_stride"],
    do_not_specialize_on_alignment=["block_table", "cu_kv_lens"],
)
def mla_gather_kernel(
    kv_cache: tl.tensor, block_table: tl.tensor, cu_kv_lens: tl.tensor, rows: tl.tensor,
    kv_scale: tl.tensor, window_start: tl.tensor, contexts: tl.tensor, last_page: tl.tensor,
    page_stride: tl.tensor, table_stride: tl.tensor,
    LATENT: tl.constexpr, ROPE: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """One program dequantizes one row of the window."""
    ROW: tl.constexpr = LATENT + ROPE
    row = tl.program_id(0)
    context = _find_context(cu_kv_lens, contexts, window_start + row, 1, 0)
    position = window_start + row - tl.load(cu_kv_lens + context)
    page = tl.load(block_table + context.to(tl.int64) * table_stride + position // PAGE)
    page = tl.minimum(tl.maximum(page, 0), last_page).to(tl.int64)
    p_source = kv_cache + page * page_stride + position % PAGE * ROW
    p_target = rows + row.to(tl.int64) * ROW
    i_latent, i_rope = tl.arange(0, LATENT), tl.arange(0, ROPE) + LATENT
    tl.store(p_target + i_latent, tl.load(p_source + i_latent).to(tl.float32) * kv_scale)
    tl.store(p_target + i_rope, tl.load(p_source + i_rope).to(tl.float32) * kv_scale)


@triton.jit
def _attend(
    acc: tl.tensor, peak: tl.tensor, total: tl.tensor, q_key: tl.tensor, q_rope: tl.tensor,
    p_head: tl.tensor, rows: tl.tensor, last_seen: tl.tensor, start: tl.tensor, stop: tl.tensor,
    scale: tl.tensor, H: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    LATENT: tl.constexpr, ROPE: tl.constexpr, BLOCK_N: tl.constexpr, MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Fold the window's rows [start, stop) into a running softmax."""
    ROW: tl.constexpr = LATENT + ROPE
    for base in range(start, stop, BLOCK_N):
        i_row = tl.arange(0, BLOCK_N)
        if MASKED:
            # Rows past the end are another context's, or unwritten: read the last one instead.
            i_row = tl.minimum(i_row, stop - 1 - base)
        p_key = p_head + tl.cast(base, tl.int64) * (H * (K + V)) + i_row[:, None] * (H * (K + V))
        p_rope = rows + tl.cast(base, tl.int64) * ROW + LATENT + i_row[:, None] * ROW
        scores = tl.dot(q_key, tl.load(p_key + tl.arange(0, K)).T, input_precision="ieee")
        rope = tl.load(p_rope + tl.arange(0, ROPE))
        scores = tl.dot(q_rope, rope.T, scores, input_precision="ieee")
        if MASKED:
            seen = base + tl.arange(0, BLOCK_N)[None, :] <= last_seen[:, None]
            scores = tl.where(seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        decay = tl.exp2(peak - new_peak)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        total = total * decay + tl.sum(weights, 1)
        values = tl.load(p_key + K + tl.arange(0, V))
        acc = tl.dot(weights.to(values.dtype), values, acc * decay[:, None], input_precision="ieee")
        peak = new_peak
    return acc, peak, total


@triton.jit(
    do_not_specialize=["window_start", "window_rows", "contexts", "group"],
    do_not_specialize_on_alignment=["cu_seqlens", "cu_kv_lens"],
)
def mla_context_kernel(
    q: tl.tensor, rows: tl.tensor, expanded: tl.tensor, cu_seqlens: tl.tensor,
    cu_kv_lens: tl.tensor, carry: tl.tensor, carry_log_weight: tl.tensor, out: tl.tensor,
    softmax_scale: tl.tensor, window_start: tl.tensor, window_rows: tl.tensor,
    contexts: tl.tensor, group: tl.tensor,
    H: tl.constexpr, K: tl.constexpr, V: tl.constexpr, LATENT: tl.constexpr, ROPE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes BLOCK_M queries of one context and head, the latest queries first."""
    head = tl.program_id(1) * group + tl.program_id(0) % group
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // group
    # Context n's tiles start at cu_seqlens[n] // BLOCK_M + n, which leaves room for all of them.
    context = _find_context(cu_seqlens, contexts, tile, BLOCK_M, 1)
    q_start, q_stop = tl.load(cu_seqlens + context), tl.load(cu_seqlens + context + 1)
    first_token = q_start + (tile - q_start // BLOCK_M - context) * BLOCK_M
    # From here on, rows count from the window's start. Token t is row t + shift.
    kv_start = tl.load(cu_kv_lens + context) - window_start
    shift = tl.load(cu_kv_lens + context + 1) - window_start - q_stop
    kv_stop = tl.minimum(first_token + BLOCK_M, q_stop) + shift
    start, stop = tl.maximum(kv_start, 0), tl.minimum(kv_stop, window_rows)
    if (first_token >= q_stop) | (start >= stop):
        return

    i_token = first_token + tl.arange(0, BLOCK_M)
    m_token = i_token < q_stop
    query = tl.minimum(i_token, q_stop - 1).to(tl.int64) * H + head
    p_q = q + query[:, None] * (K + ROPE)
    q_key, q_rope = tl.load(p_q + tl.arange(0, K)), tl.load(p_q + K + tl.arange(0, ROPE))
    resumed = m_token & (kv_start < 0)
    acc = tl.load(carry + query[:, None] * V + tl.arange(0, V), resumed[:, None], 0.0)
    peak = tl.load(carry_log_weight + query, resumed, NO_SCORE)
    total = tl.where(resumed, 1.0, 0.0)

    p_head, scale = expanded + head * (K + V), softmax_scale * LOG2_E
    last_seen = tl.minimum(i_token + shift, stop - 1)
    seen_by_all = tl.maximum(tl.minimum(first_token + shift + 1, stop) - start, 0)
    diagonal = start + seen_by_all // BLOCK_N * BLOCK_N
    acc, peak, total = _attend(
        acc, peak, total, q_key, q_rope, p_head, rows, last_seen, start, diagonal, scale,
        H, K, V, LATENT, ROPE, BLOCK_N, False,
    )  # fmt: skip
    acc, peak, total = _attend(
        acc, peak, total, q_key, q_rope, p_head, rows, last_seen, diagonal, stop, scale,
        H, K, V, LATENT, ROPE, BLOCK_N, True,
    )  # fmt: skip

    acc *= (1.0 / total)[:, None]
    if kv_stop > window_rows:
        tl.store(carry + query[:, None] * V + tl.arange(0, V), acc, m_token[:, None])
        tl.store(carry_log_weight + query, peak + tl.log2(total), m_token)
    else:
        tl.store(out + query[:, None] * V + tl.arange(0, V), acc, m_token[:, None])
