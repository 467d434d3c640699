// The softmax warpgroup: scores S[rows, tokens] = Q K^T with Q in registers, then their weights.
// A thread holds two rows, 8 apart, so a row's maximum and sum stay within four lanes.
#pragma once

#include "layout.cuh"

constexpr int QUERY_STEPS = CHUNKS * CHUNK_WIDTH / 32;
constexpr int REGISTER_STEPS = (CHUNKS - SHARED_CHUNKS) * CHUNK_WIDTH / 32;

// A weight is 2^(score - reference). The reference moves only when a weight would pass CEILING,
// near the top of fp16, and then puts the largest at 2^RESTART. So rescaling the output is rare,
// and weights down to 2^-31 of the largest survive.
constexpr float CEILING = 32768, RESTART = 7;

// A tile's weights are handed over at this step of the next tile's product. So the value warps get
// the matrix units just when this warpgroup turns to its exponentials, and not while it needs them.
constexpr int HAND_OVER_STEP = QUERY_STEPS * 7 / 9;

// With SCORE_AHEAD, that product's steps are dealt evenly among the tile's pairs of exponentials,
// and SCORE_AHEAD more turns after the hand-over.
constexpr int PAIRS = TILE / 4;
DEVICE constexpr int step_at(int turn) { return turn * QUERY_STEPS / (PAIRS + SCORE_AHEAD); }

struct Softmax {
  const Call& call;
  Shared& shared;
  const int warp, lane = lane_index();
  const float scale = call.bmm1.get() * LOG2_E, out_scale = call.bmm2.get();
  // This lane's line in a store of 16 rows by 16 weights.
  const u32 lane_offset =
      kept(swizzle<WEIGHT_WIDTH>((16 * warp + lane % 16) * WEIGHT_WIDTH + lane / 16 * 16));
  Ring ring;
  u32 q[REGISTER_STEPS][4];
  float reference[2], sum[2];
  int rows;  // of the piece, from this warp's first on
  // Counted from the piece's highest tile: those that need a mask, and those above the next.
  int masked, depth;

  DEVICE bool has_rows() const { return rows > 0; }
  DEVICE int row(int half) const { return 16 * warp + 8 * half + lane / 4; }

  DEVICE void run() {
    for (u32 count = 0, is_last = false; !is_last; ++count) {
      shared.filled[ring.stage].wait(ring.parity);
      const Piece& piece = shared.pieces[count % PIECES];
      is_last = piece.is_last;
      weigh(piece);
    }
  }

  DEVICE void hand_over(u32 stage, bool now = true) {
    if (now) shared.weighed[stage].arrive();
  }

  DEVICE void weigh(const Piece& piece) {
    const int tiles = piece.tiles;
    const int unmasked_end = (piece.length - later_queries(piece, 0)) / TILE;
    masked = piece.begin + tiles - unmasked_end, depth = piece.begin + tiles - 1 - piece.first_tile;
    rows = min(piece.rows_left - int(cluster_rank()) * ROWS, ROWS) - 16 * warp;
    take_queries();
    reference[0] = reference[1] = has_rows() ? NO_SCORE : -NO_SCORE, sum[0] = sum[1] = 0;
    finish(piece, SCORE_AHEAD ? weigh_ahead(piece, tiles) : weigh_in_turn(piece, tiles));
  }

  DEVICE bool next_is_masked(int tiles) {
    const bool is_masked = depth < masked;
    depth = depth + 1 == tiles ? 0 : depth + 1;
    return is_masked;
  }

  // Most tiles need neither a mask nor a new reference, and the weights' sums tell if one does.
  static DEVICE bool overflows(const float (&sums)[2]) {
    return __any_sync(ALL_LANES, fmaxf(sums[0], sums[1]) > CEILING);
  }

  // Scores a tile, then weighs it. Returns the last stage, which is not yet handed over.
  DEVICE u32 weigh_in_turn(const Piece& piece, int tiles) {
    u32 held = 0;  // the stage that is weighed but not handed over
    bool is_next_filled = false;
    for (int step = 0; step < tiles; ++step) {
      if (!is_next_filled) {
        hand_over(held, step > 0);
        shared.filled[ring.stage].wait(ring.parity);
      }
      float scores[TILE / 2];
      multiply(scores, 0, HAND_OVER_STEP);
      hand_over(held, is_next_filled);
      multiply(scores, HAND_OVER_STEP, QUERY_STEPS);
      wgmma_commit();
      held = ring.stage;
      ring.advance();
      is_next_filled = __all_sync(ALL_LANES, shared.filled[ring.stage].has_ended(ring.parity));
      store_rescales(held, {1, 1}, false);
      const bool is_masked = next_is_masked(tiles);
      wgmma_wait<0>();
      pin(scores);
      if (has_rows()) weigh_tile(scores, piece, step, held, is_masked);
      else if (16 * warp < ROWS) clear_weights(held);
    }
    return held;
  }

  DEVICE void weigh_tile(float (&scores)[TILE / 2], const Piece& piece, int step, u32 stage,
                         bool is_masked) {
    float sums[2];
    bool is_done = false;
    if (step > 0 && !is_masked) {
      store_weights(scores, scale, stage, sums, [](int) {});
      is_done = !overflows(sums);
    }
    if (!is_done) {
#pragma unroll
      for (float& score : scores) score = __fmul_rn(score, scale);
      weigh_with_care(scores, piece, step, stage, is_masked, sums);
    }
    sum[0] += sums[0], sum[1] += sums[1];
    fence_async_shared();  // the value warps' wgmmas read the weights
    __syncwarp();
  }

  // Weighs each tile while it scores the next. That takes two sets of registers for scores, which
  // swap roles, and holds a tile until the next has come. Warps without rows write zeros.
  DEVICE u32 weigh_ahead(const Piece& piece, int tiles) {
    float even[TILE / 2], odd[TILE / 2];
    shared.filled[ring.stage].wait(ring.parity);
    multiply(even, 0, QUERY_STEPS);
    wgmma_commit();
    for (int step = 0;; step += 2) {
      u32 held = weigh_while_scoring(even, odd, piece, step, tiles);
      if (step + 1 == tiles) return held;
      held = weigh_while_scoring(odd, even, piece, step + 1, tiles);
      if (step + 2 == tiles) return held;
    }
  }

  DEVICE u32 weigh_while_scoring(float (&scores)[TILE / 2], float (&next)[TILE / 2],
                                 const Piece& piece, int step, int tiles) {
    const u32 held = ring.stage;
    ring.advance();
    store_rescales(held, {1, 1}, false);
    const bool is_masked = next_is_masked(tiles), is_last = step + 1 == tiles;
    if (!is_last) shared.filled[ring.stage].wait(ring.parity);
    wgmma_wait<0>();
    pin(scores);
    float sums[2] = {};
    bool is_done = false;
    if (!is_last) {
      const u64 keys = key_descriptor();
      wgmma_fence();
      store_weights(scores, scale, held, sums,
                    [&](int pair) { issue(next, keys, step_at(pair), step_at(pair + 1)); });
      fence_async_shared();
      is_done = !has_rows() || (step > 0 && !is_masked && !overflows(sums));
      hand_over(held, is_done);
      issue(next, keys, step_at(PAIRS), QUERY_STEPS);
      wgmma_commit();
    }
    if (!is_done) {
      wgmma_wait<0>();  // or ptxas serialises every wgmma
      if (has_rows()) {
#pragma unroll
        for (float& score : scores) score = __fmul_rn(score, scale);
        weigh_with_care(scores, piece, step, held, is_masked, sums);
        fence_async_shared();
      }
      __syncwarp();
      hand_over(held, !is_last);
    }
    sum[0] += sums[0], sum[1] += sums[1];
    return held;
  }

  DEVICE void weigh_with_care(float (&scaled)[TILE / 2], const Piece& piece, int step, u32 stage,
                              bool is_masked, float (&sums)[2]) {
    if (is_masked) mask(scaled, piece, piece.tile(step));
    move_reference(scaled, stage);
    store_weights(scaled, 1, stage, sums, [](int) {});
  }

  // Products with zeros draw less power than those with leftovers.
  DEVICE void clear_weights(u32 stage) const {
#pragma unroll
    for (int i = 0; i < TILE / 16; ++i)
      stmatrix(shared_address(shared.weights[stage]) + (lane_offset ^ i * 32), {0u, 0u, 0u, 0u});
    fence_async_shared();
    __syncwarp();
  }

  DEVICE void take_queries() {
    Ring first = ring;
    u32 tile = 0;
#pragma unroll
    for (int i = 0; i < QUERY_STAGES; ++i, ring.advance()) {
      shared.filled[ring.stage].wait(ring.parity);
      if (i == 16 * warp / QUERY_ROWS) tile = shared_address(shared.tiles[ring.stage]);
    }
    // Rows past the piece's are another request's, which must not sway this one's reference.
    const u32 own_row = 16 * warp % QUERY_ROWS + min(lane % 16, rows - 1);
    const u32 line = own_row * CHUNK_WIDTH + lane / 16 * 16;
    const auto read = [&](u32(&words)[4], int step) {
      const u32 chunk = 32 * step / CHUNK_WIDTH * QUERY_ROWS * CHUNK_WIDTH;
      words[0] = words[1] = words[2] = words[3] = 0;
      if (has_rows())
        ldmatrix(words, tile + chunk + swizzle<CHUNK_WIDTH>(line + 32 * step % CHUNK_WIDTH));
    };
#if SHARED_CHUNKS
    // Once every warp's wgmmas have ended, the last piece's queries may be overwritten.
    named_barrier(SOFTMAX_BARRIER, 32 * SOFTMAX_WARPS);
#pragma unroll
    for (int step = 0; step < QUERY_STEPS - REGISTER_STEPS; ++step) {
      const u32 chunk = shared_address(shared.queries[32 * step / CHUNK_WIDTH]);
      const u32 to = (16 * warp + lane % 16) * CHUNK_WIDTH + lane / 16 * 16;
      read(q[step], REGISTER_STEPS + step);
      stmatrix(chunk + swizzle<CHUNK_WIDTH>(to + 32 * step % CHUNK_WIDTH), q[step]);
    }
#endif
#pragma unroll
    for (int step = 0; step < REGISTER_STEPS; ++step) read(q[step], step);
    fence_async_shared();
    if (SHARED_CHUNKS) named_barrier(SOFTMAX_BARRIER, 32 * SOFTMAX_WARPS);
    else __syncwarp();
#pragma unroll
    for (int i = 0; i < QUERY_STAGES; ++i, first.advance()) hand_over(first.stage);
  }

  DEVICE u64 key_descriptor() const {
    const u32 tile = shared_address(shared.tiles[ring.stage]);
    return opaque(matrix_descriptor<PANEL_WIDTH>(tile, GROUP_BYTES));
  }

  DEVICE void multiply(float (&scores)[TILE / 2], int first_step, int end_step) {
    const u64 keys = key_descriptor();
    wgmma_fence();
    issue(scores, keys, first_step, end_step);
  }

  DEVICE void issue(float (&scores)[TILE / 2], u64 keys, int first_step, int end_step) {
#if SHARED_CHUNKS
    const u64 queries = opaque(matrix_descriptor<CHUNK_WIDTH>(shared_address(shared.queries)));
#endif
#pragma unroll
    for (int step = first_step; step < end_step; ++step) {
      const u32 panel = 32 * step / PANEL_WIDTH, column = 32 * step % PANEL_WIDTH;
      // A descriptor's upper half holds the layout, and its lower the address.
      constexpr u64 REST_LAYOUT = matrix_descriptor<CHUNK_WIDTH>(0) >> 32 << 32;
      const u64 b = panel < PANELS ? advance(keys, panel * PANEL_BYTES + column)
                                   : advance(REST_LAYOUT | u32(keys), REST_OFFSET + column);
      if (step < REGISTER_STEPS) wgmma_rs<CACHE_TYPE>(scores, q[step], b, step > 0);
#if SHARED_CHUNKS
      const u32 offset = (panel - (CHUNKS - SHARED_CHUNKS)) * ROWS * CHUNK_WIDTH + column;
      if (step >= REGISTER_STEPS) wgmma_ss<BF16>(scores, advance(queries, offset), b);
#endif
    }
  }

  // How many of the chain's query tokens follow that of the item's `row`.
  DEVICE int later_queries(const Piece& piece, int row) const {
    const int later_rows = piece.rows_left - 1 - row;
    return later_rows < call.heads ? 0 : u32(later_rows) / call.heads;
  }

  // Hides tokens past the request's end, and the chain's later tokens from its earlier queries.
  DEVICE void mask(float (&scores)[TILE / 2], const Piece& piece, int tile) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int hidden = later_queries(piece, cluster_rank() * ROWS + row(half));
      const int visible = piece.length - hidden - tile * TILE - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < TILE / 4; ++i)
        if (i / 2 * 8 + i % 2 >= visible) scores[i / 2 * 4 + 2 * half + i % 2] = minus_infinity();
    }
  }

  DEVICE void move_reference(const float (&scores)[TILE / 2], u32 stage) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]}, rescale[2];
#pragma unroll
    for (int i = 4; i < TILE / 2; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float largest = lanes_max<4>(fmaxf(top[2 * half], top[2 * half + 1]));
      const float moved = fmaxf(reference[half], largest - RESTART);
      rescale[half] = fast_exp2(reference[half] - moved);
      reference[half] = moved, sum[half] *= rescale[half];
    }
    store_rescales(stage, rescale, true);
  }

  DEVICE void store_rescales(u32 stage, const float (&rescale)[2], bool moved) {
    if (lane % 4 < 2 && has_rows())
      shared.rescales[stage][row(lane % 4)] = lane % 4 ? rescale[1] : rescale[0];
    if (lane == 0) reinterpret_cast<u8*>(&shared.must_rescale[stage])[warp] = moved;
  }

  // Also sums this thread's weights by row. Calls before(pair) ahead of each two exponentials.
  template <class Before>
  DEVICE void store_weights(const float (&scores)[TILE / 2], float factor, u32 stage,
                            float (&sums)[2], Before before) {
    const u32 weights = shared_address(shared.weights[stage]);
    u32 packed[4];
#pragma unroll
    for (int pair = 0; pair < PAIRS; ++pair) {
      const int half = pair % 2;
      before(pair);
      float2 two = make_float2(fast_exp2(fmaf(scores[2 * pair], factor, -reference[half])),
                               fast_exp2(fmaf(scores[2 * pair + 1], factor, -reference[half])));
      packed[pair % 4] = FP8 ? pack_f16(two.x, two.y) : pack_bf16(two.x, two.y);
      if (!FP8) two = unpack_bf16(packed[pair % 4]);  // coarse enough that the sum should match it
      sums[half] = pair < 2 ? two.x + two.y : sums[half] + (two.x + two.y);
      if (pair % 4 == 3) stmatrix(weights + (lane_offset ^ pair / 4 * 32), packed);
    }
  }

  // Hands over the last stage with the rows' normalisers. A lane of each four takes each half.
  DEVICE void finish(const Piece& piece, u32 stage) {
    const bool is_whole = piece.is_whole(), is_own = lane % 4 < 2 && has_rows();
    const float totals[] = {lanes_sum<4>(sum[0]), lanes_sum<4>(sum[1])};
    const float total = lane % 2 ? totals[1] : totals[0];
    if (is_own)
      shared.normalisers[stage][row(lane % 2)] =
          normaliser(total, is_whole ? out_scale : PARTIAL_GAIN);
    const int item_row = cluster_rank() * ROWS + row(lane % 2), first_row = piece.first_row;
    const bool is_wanted = is_own && item_row < piece.rows_left;
    float* log_sums = piece.slot(call).log_sums;
    __syncwarp();
    hand_over(stage);
    const float log_sum = (lane % 2 ? reference[1] : reference[0]) + fast_log2(total);
    if (is_wanted && is_whole) call.store_lse(first_row + item_row, log_sum);
    if (is_wanted && !is_whole) log_sums[item_row] = log_sum;
  }
};
