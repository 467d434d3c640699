"""The token-parallel half of the portable prefill: all of a chunk that needs no state.

With G the running sum of log decays inside a chunk, it writes

    qk    = sum over channels of q_i k_j exp(G_i - G_j), for j <= i
    solve = (I + diag(beta) kk)^-1 diag(beta), with kk like qk but for j < i
    q_in  = q exp(G)              how the incoming state enters each output
    k_in  = -solve (k exp(G))     how it enters each token's update
    k_out = k exp(G_last - G)     how each update reaches the outgoing state
    decay = exp(G_last)

exp(G_i - G_j) is never split into a growing and a shrinking factor. The chunk is halved again and
again; each pair j < i is parted by exactly one cut, and its decay is (j to the cut) times (the cut
to i). Both are at most 1 and are sums of their own terms only, so any decay is safe and nothing
cancels. Each level of cuts is one matmul, and the same levels give the inverse by block
substitution.
"""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.inputs_triton import inverse_norm, log_decay
from trtllm_kimi.ops.delta_rule.prefill.plan import CHUNK_SIZE
from trtllm_kimi.ops.delta_rule.prefill.triton.pieces import find_piece, first_chunk, load_bound

_PLANNED_CHUNK = tl.constexpr(CHUNK_SIZE)
_LOG2_E = tl.constexpr(1.4426950408889634)
# As good as minus infinity in an exponent, and finite in float16.
_LOWEST_LOG2_DECAY = tl.constexpr(-1024.0)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")


@triton.jit
def _decay_over(spans: tl.tensor, log2_decay: tl.tensor) -> tl.tensor:
    """Return, for each row of the 0/1 matrix `spans`, the decay over the tokens that it marks."""
    return tl.exp2(_dot(spans, log2_decay)).to(spans.dtype)


@triton.jit
def _dithered(x: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Round to bfloat16 at a threshold of the chunk's own, spread evenly by the golden ratio.

    Under a repeated key, rounding to nearest would err alike in every chunk, and add up.
    """
    bits = x.to(tl.int32, bitcast=True) + ((0x8000 + chunk * 40503) & 0xFFFF)
    return (bits & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def _inverse_norms(rows_ptr: tl.tensor, live: tl.tensor, K: tl.constexpr) -> tl.tensor:
    rows = tl.load(rows_ptr + tl.arange(0, K)[None, :], live, 0.0).to(tl.float32)
    return inverse_norm(tl.sum(rows * rows, 1))[:, None]


@triton.jit
def _lags(CHUNK: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Return i - j. As a product's result it, and masks made from it, stay in its registers."""
    token, term = tl.arange(0, CHUNK), tl.arange(0, 16)
    left = tl.where(term[None, :] == 0, token[:, None], term[None, :] == 1)
    right = tl.where(term[:, None] == 1, -token[None, :], term[:, None] == 0)
    return _dot(left.to(dtype), right.to(dtype)).to(dtype)


@triton.jit
def _band(lag: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """Return 1 where low <= lag <= high and 0 elsewhere, by arithmetic that packs in 16 bits."""
    centre, reach = ((low + high) / 2).to(lag.dtype), ((high - low) / 2 + 1).to(lag.dtype)
    zero = tl.full(lag.shape, 0, lag.dtype)
    return tl.minimum(tl.maximum(reach - tl.abs(lag - centre), zero), zero + 1)


@triton.jit
def _past_cut(lag: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Return each token's distance past the middle of its block of 2 << level tokens."""
    return (tl.arange(0, lag.shape[0])[:, None] & ((2 << level) - 1)) - (1 << level)


@triton.jit
def _parted(lag: tl.tensor, past_cut: tl.tensor, level: tl.tensor) -> tl.tensor:
    """Mark the pairs j < i that lie on either side of one of this level's cuts."""
    return _band(lag, past_cut + 1, past_cut + tl.where(past_cut >= 0, 1 << level, 0))


@triton.jit
def _identity(lag: tl.tensor) -> tl.tensor:
    return tl.maximum(1 - tl.abs(lag), tl.full(lag.shape, 0, lag.dtype))


@triton.jit
def _add_scores(
    qk: tl.tensor,
    kk: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    log2_decay: tl.tensor,
    lag: tl.tensor,
    LEVELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Add one block of channels to qk and kk."""
    qk += _dot(q, tl.trans(k)).to(k.dtype) * _identity(lag)
    for level in range(LEVELS):
        past_cut = _past_cut(lag, level)
        parted = _parted(lag, past_cut, level)
        # A token decays from its cut through itself, or from the next token to its cut.
        spans = _band(lag, tl.minimum(past_cut + 1, 0), tl.maximum(past_cut, -1))
        to_cut = _decay_over(spans, log2_decay)
        k_at_cut = k * to_cut
        qk += _dot(q * to_cut, tl.trans(k_at_cut)).to(k.dtype) * parted
        kk += _dot(k_at_cut, tl.trans(k_at_cut)).to(k.dtype) * parted
    return qk, kk


@triton.jit
def _invert(lower: tl.tensor, lag: tl.tensor, LEVELS: tl.constexpr) -> tl.tensor:
    """Return (I + lower)^-1, doubling its finished diagonal blocks at each level."""
    inverse = _identity(lag) - lower * _parted(lag, _past_cut(lag, 0), 0)
    for level in range(1, LEVELS):
        corners = lower * _parted(lag, _past_cut(lag, level), level)
        inverse -= _dot(_dot(inverse, corners).to(lag.dtype), inverse).to(lag.dtype)
    return inverse


@triton.jit(
    do_not_specialize=["tokens", "pieces", "planned_chunks", "heads", "group", "beta_pitch"],
    do_not_specialize_on_alignment=["beta_ptr", "a_log_ptr", "bounds_ptr", "chunks_ptr"],
)
def prepare_chunks(
    q_ptr: tl.tensor,
    k_ptr: tl.tensor,
    g_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    a_log_ptr: tl.tensor | None,
    dt_bias_ptr: tl.tensor | None,
    bounds_ptr: tl.tensor,
    chunks_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    out_ptr: tl.tensor,
    q_pitch: tl.tensor,
    k_pitch: tl.tensor,
    g_pitch: tl.tensor,
    beta_pitch: tl.tensor,
    out_pitch: tl.tensor,
    tokens: tl.tensor,
    pieces: tl.tensor,
    planned_chunks: tl.tensor,
    heads: tl.tensor,
    group: tl.tensor,
    lower_bound: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    LEVELS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GATE_PER_HEAD: tl.constexpr,
    BOUNDED: tl.constexpr,
    L2_NORM: tl.constexpr,
    BETA_SIGMOID: tl.constexpr,
) -> None:
    """Prepare one chunk of one head. Also zero the outputs of tokens that no sequence owns."""
    CHUNK: tl.constexpr = 1 << LEVELS
    STORED: tl.constexpr = scratch_ptr.dtype.element_ty
    # Unit rows, decays and masks are bounded, so they can have float16's three extra bits.
    WORK: tl.constexpr = tl.float32 if STORED.is_fp32() else tl.float16
    index, head = tl.program_id(0) // heads, tl.program_id(0) % heads
    i = tl.arange(0, CHUNK)[:, None]
    j = tl.arange(0, CHUNK)[None, :]

    first, last = load_bound(bounds_ptr, 0, tokens), load_bound(bounds_ptr, pieces, tokens)
    if index * CHUNK < first or (index + 1) * CHUNK > last:
        spare = (index * CHUNK + i).to(tl.int64)
        unowned = (spare < first) | ((spare >= last) & (spare < tokens))
        tl.store(out_ptr + spare * out_pitch + head * V + tl.arange(0, V)[None, :], 0.0, unowned)

    SPLIT: tl.constexpr = _PLANNED_CHUNK // CHUNK
    if planned_chunks >= 0 and index >= planned_chunks * SPLIT:
        return
    if planned_chunks >= 0:
        piece = tl.load(chunks_ptr + index // SPLIT * 2)
        place = tl.load(chunks_ptr + index // SPLIT * 2 + 1) * SPLIT + index % SPLIT
    else:
        piece, place = find_piece(bounds_ptr, pieces, tokens, index, CHUNK)
    piece_start = load_bound(bounds_ptr, piece, tokens)
    start = piece_start + place * CHUNK
    length = load_bound(bounds_ptr, piece + 1, tokens) - start
    if length <= 0 or place < 0:
        return

    live = i < length
    token = (start + i).to(tl.int64)
    q_ptr += token * q_pitch + head // group * K
    k_ptr += token * k_pitch + head // group * K
    chunk = (first_chunk(piece_start, piece, CHUNK) + place).to(tl.int64)
    decay_ptr += (chunk * heads + head) * K
    scratch_ptr += (head.to(tl.int64) * tokens + start) * (3 * K + 2 * CHUNK)
    scratch_ptr += i * (3 * K + 2 * CHUNK)
    # k exp(G) waits in k_in's place, at the working precision, until solve is known.
    waiting_ptr = (scratch_ptr + K).to(tl.pointer_type(WORK))

    offset = tl.arange(0, CHUNK)
    beta_ptr += (start + offset).to(tl.int64) * beta_pitch + head
    beta = tl.load(beta_ptr, offset < length, 0.0).to(tl.float32)
    beta = (tl.sigmoid(beta) if BETA_SIGMOID else beta).to(WORK)
    # The rule itself bounds k, as it diverges once beta |k|^2 passes 2. Nothing bounds q, so it
    # is always normalised, and scaled back if that was not asked for.
    q_factor = _inverse_norms(q_ptr, live, K)
    k_factor = _inverse_norms(k_ptr, live, K) if L2_NORM else 1.0

    lag = _lags(CHUNK, WORK)
    qk, kk = tl.zeros_like(lag), tl.zeros_like(lag)
    for block in range(K // BLOCK_K):
        channel = block * BLOCK_K + tl.arange(0, BLOCK_K)
        gate_channel = head + 0 * channel if GATE_PER_HEAD else head * K + channel
        g = tl.load(g_ptr + token * g_pitch + gate_channel[None, :], live, 0.0).to(tl.float32)
        q = (tl.load(q_ptr + channel[None, :], live, 0.0).to(tl.float32) * q_factor).to(WORK)
        k = (tl.load(k_ptr + channel[None, :], live, 0.0).to(tl.float32) * k_factor).to(WORK)
        if dt_bias_ptr is not None:
            g += tl.load(dt_bias_ptr + gate_channel).to(tl.float32)[None, :]
        if a_log_ptr is not None:
            g = log_decay(g, tl.exp(tl.load(a_log_ptr + head).to(tl.float32)), lower_bound, BOUNDED)
        g = tl.where(live, tl.maximum(g * _LOG2_E, _LOWEST_LOG2_DECAY, tl.PropagateNan.ALL), 0.0)
        # The state meets this factor at every chunk, so it alone is summed from float32.
        tl.store(decay_ptr + channel, tl.exp2(tl.sum(g, 0)))
        g = g.to(WORK)

        causal = _band(lag, 0 * i, i)
        from_start = _decay_over(causal, g)
        q_in = q * from_start
        tl.store(scratch_ptr + channel[None, :], q_in if L2_NORM else q_in / q_factor, live)
        tl.store(waiting_ptr + channel[None, :], k * from_start, live)
        k_out = k * tl.exp2(_dot(1 - causal, g))
        if STORED.is_bf16():
            k_out = _dithered(k_out, place)
        tl.store(scratch_ptr + 2 * K + channel[None, :], k_out, live)
        qk, kk = _add_scores(qk, kk, q, k, g, lag, LEVELS)

    tl.store(scratch_ptr + 3 * K + j, qk if L2_NORM else qk / q_factor, live)
    # The waiting rows may be stored, loaded and overwritten by different threads.
    tl.debug_barrier()
    waiting = tl.load(waiting_ptr + tl.arange(0, K)[None, :], live, 0.0)
    solve = _invert(beta[:, None] * kk, lag, LEVELS) * beta[None, :]
    tl.store(scratch_ptr + 3 * K + CHUNK + j, solve, live)
    k_in = _dot(-solve, waiting)
    tl.debug_barrier()
    tl.store(scratch_ptr + K + tl.arange(0, K)[None, :], k_in, live)
