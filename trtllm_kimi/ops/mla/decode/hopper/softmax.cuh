// The softmax warpgroup: scores S[rows, tokens] = Q K^T with Q in registers, then their weights.
// A thread holds two rows, 8 apart, so a row's maximum and sum stay within four lanes.
#pragma once

#include "layout.cuh"

constexpr int QUERY_STEPS = CHUNKS * CHUNK_WIDTH / 32;

// A weight is 2^(score - reference). The reference moves only when a weight would pass CEILING,
// near the top of fp16, and then puts the largest at 2^RESTART. So rescaling the output is rare,
// and weights down to 2^-31 of the largest survive.
constexpr float CEILING = 32768, RESTART = 7;

// A tile's weights are handed over at this step of the next tile's product. So the value warps get
// the matrix units just when this warpgroup turns to its exponentials, and not while it needs them.
constexpr int HAND_OVER_STEP = QUERY_STEPS * 7 / 9;

struct Softmax {
  const Call& call;
  Shared& shared;
  const int warp, lane = lane_index();
  const float scale = call.bmm1.get() * LOG2_E, out_scale = call.bmm2.get();
  // This lane's line in a store of 16 rows by 16 weights.
  const u32 lane_offset =
      kept(swizzle<WEIGHT_WIDTH>((16 * warp + lane % 16) * WEIGHT_WIDTH + lane / 16 * 16));
  Ring ring;
  u32 q[QUERY_STEPS][4];
  float reference[2], sum[2];
  int rows;  // of the piece, from this warp's first on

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
    const int begin = piece.begin, end = piece.end;
    const int unmasked_end = (piece.length - later_queries(piece, 0)) / TILE;
    rows = min(piece.rows_left - int(cluster_rank()) * ROWS, ROWS) - 16 * warp;
    take_queries();
    reference[0] = reference[1] = NO_SCORE, sum[0] = sum[1] = 0;
    u32 held = 0;  // the stage that is weighed but not handed over
    bool is_next_filled = false;
    for (int tile = begin; tile < end; ++tile) {
      if (!is_next_filled) {
        hand_over(held, tile > begin);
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
      wgmma_wait<0>();
      pin(scores);
      if (has_rows()) weigh_tile(scores, piece, tile, held, tile == begin, tile >= unmasked_end);
    }
    if (has_rows()) store_normalisers(piece, held);
    __syncwarp();
    hand_over(held);
  }

  // Most tiles need neither a mask nor a new reference, and the weights' sums tell if one does.
  DEVICE void weigh_tile(float (&scores)[TILE / 2], const Piece& piece, int tile, u32 stage,
                         bool is_first, bool is_masked) {
    float sums[2];
    bool is_done = false;
    if (!is_first && !is_masked) {
      store_weights(scores, scale, stage, sums);
      is_done = !__any_sync(ALL_LANES, fmaxf(sums[0], sums[1]) > CEILING);
    }
    if (!is_done) {
#pragma unroll
      for (float& score : scores) score = __fmul_rn(score, scale);
      if (is_masked) mask(scores, piece, tile);
      move_reference(scores, stage);
      store_weights(scores, 1, stage, sums);
    }
    sum[0] += sums[0], sum[1] += sums[1];
    fence_async_shared();  // the value warps' wgmmas read the weights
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
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; ++step) {
      const u32 chunk = 32 * step / CHUNK_WIDTH * QUERY_ROWS * CHUNK_WIDTH;
      q[step][0] = q[step][1] = q[step][2] = q[step][3] = 0;
      if (has_rows())
        ldmatrix(q[step], tile + chunk + swizzle<CHUNK_WIDTH>(line + 32 * step % CHUNK_WIDTH));
    }
    fence_async_shared();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < QUERY_STAGES; ++i, first.advance()) hand_over(first.stage);
  }

  DEVICE void multiply(float (&scores)[TILE / 2], int first_step, int end_step) {
    const u64 keys =
        matrix_descriptor<CHUNK_WIDTH>(shared_address(shared.tiles[ring.stage]), GROUP_BYTES);
    wgmma_fence();
#pragma unroll
    for (int step = first_step; step < end_step; ++step) {
      const u32 offset = 32 * step / CHUNK_WIDTH * CHUNK_BYTES + 32 * step % CHUNK_WIDTH;
      wgmma_rs<CACHE_TYPE>(scores, q[step], advance(keys, offset), step > 0);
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

  // Also sums this thread's weights by row.
  DEVICE void store_weights(const float (&scores)[TILE / 2], float factor, u32 stage,
                            float (&sums)[2]) {
    const u32 weights = shared_address(shared.weights[stage]);
    u32 packed[4];
#pragma unroll
    for (int pair = 0; pair < TILE / 4; ++pair) {
      const int half = pair % 2;
      float2 two = make_float2(fast_exp2(fmaf(scores[2 * pair], factor, -reference[half])),
                               fast_exp2(fmaf(scores[2 * pair + 1], factor, -reference[half])));
      packed[pair % 4] = FP8 ? pack_f16(two.x, two.y) : pack_bf16(two.x, two.y);
      if (!FP8) two = unpack_bf16(packed[pair % 4]);  // coarse enough that the sum should match it
      sums[half] = pair < 2 ? two.x + two.y : sums[half] + (two.x + two.y);
      if (pair % 4 == 3) stmatrix(weights + (lane_offset ^ pair / 4 * 32), packed);
    }
  }

  DEVICE void store_normalisers(const Piece& piece, int stage) const {
    const float gain = piece.is_whole() ? out_scale : PARTIAL_GAIN;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = lanes_sum<4>(sum[half]);
      if (lane % 4) continue;
      shared.normalisers[stage][row(half)] = normaliser(total, gain);
      const int item_row = cluster_rank() * ROWS + row(half);
      const float log_sum = reference[half] + fast_log2(total);
      if (!piece.is_whole()) piece.slot(call).log_sums[item_row] = log_sum;
      else if (item_row < piece.rows_left) call.store_lse(piece.first_row + item_row, log_sum);
    }
  }
};
