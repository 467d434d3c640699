// The softmax warpgroup: scores S[rows, tokens] = Q K^T with Q in registers, then their weights.
// A thread holds two rows, 8 apart, so a row's maximum and sum stay within four lanes.
#pragma once

#include "schedule.cuh"

constexpr int QUERY_STEPS = CHUNKS * CHUNK_WIDTH / 32;
constexpr float LOG2_E = 1.4426950408889634f;

// A weight is 2^(score - reference). The reference moves only when a weight would pass 2^CEILING,
// near the top of fp16, and then puts the largest at 2^RESTART. So rescaling the output is rare,
// and weights down to 2^-31 of the largest survive.
constexpr float CEILING = 15, RESTART = 7;

// With many rows the matrix units are the limit. Handing over a tile's weights only once the next
// tile's scores are queued gives the value warps their work while this warpgroup has none to issue.
#ifndef X_LATE
#define X_LATE (ROWS > 16)
#endif
constexpr bool HAND_OVER_LATE = X_LATE;

DEVICE float quad_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 1));
  return fmaxf(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

DEVICE float quad_sum(float x) {
  x += __shfl_xor_sync(ALL_LANES, x, 1);
  return x + __shfl_xor_sync(ALL_LANES, x, 2);
}

struct Softmax {
  const Call& call;
  Shared& shared;
  const int warp, lane = lane_index();
  const float scale = call.bmm1.get() * LOG2_E, out_scale = call.bmm2.get();
  Ring ring;
  u32 q[QUERY_STEPS][4];
  float reference[2], sum[2];

  DEVICE bool has_rows() const { return 16 * warp < ROWS; }
  DEVICE int row(int half) const { return 16 * warp + 8 * half + lane / 4; }

  DEVICE void run() {
    const Share share = shared.share;
    for (int item = share.first_item; item <= share.last_item; ++item) weigh({call, share, item});
  }

  DEVICE void hand_over(u32 stage) {
    if (lane == 0) shared.weighed[stage].arrive();
  }

  DEVICE void weigh(const Piece& piece) {
    take_queries();
    reference[0] = reference[1] = -3e38f, sum[0] = sum[1] = 0;
    int held = -1;  // the stage that is weighed but not handed over
    for (int tile = piece.begin; tile < piece.end; ++tile, ring.advance()) {
      Mbarrier& filled = shared.filled[ring.stage];
      if (held >= 0 && !(HAND_OVER_LATE && filled.has_ended(ring.parity))) hand_over(held), held = -1;
      filled.wait(ring.parity);
      __syncwarp();
      STAMP(call, threadIdx.x == 256 && tile == piece.begin, 3);
      TICK(call, tile - piece.begin, 0);
      float scores[TILE / 2];
      queue_scores(scores);
      TICK(call, tile - piece.begin, 1);
      if (held >= 0) hand_over(held);
      wgmma_wait<0>();
      pin(scores);
      TICK(call, tile - piece.begin, 2);

      const int remaining = piece.length - tile * TILE;
      if (has_rows()) {
#pragma unroll
        for (float& score : scores) score = __fmul_rn(score, scale);
        if (remaining < TILE + call.queries - 1) mask(scores, piece.item, remaining);
        move_reference(scores);
        store_weights(scores);
      }
      if (remaining < TILE) clear_values_from(remaining);
      fence_async_shared();
      __syncwarp();
      TICK(call, tile - piece.begin, 3);
      held = ring.stage;
    }
    if (has_rows()) store_normalisers(piece, held);
    __syncwarp();
    hand_over(held);
  }

  DEVICE void take_queries() {
    Ring first = ring;
    u32 tile = 0;
#pragma unroll
    for (int i = 0; i < QUERY_STAGES; ++i, ring.advance()) {
      shared.filled[ring.stage].wait(ring.parity);
      if (i == 16 * warp / QUERY_ROWS) tile = shared_address(shared.tiles[ring.stage]);
    }
    const u32 line = (16 * warp % QUERY_ROWS + lane % 16) * CHUNK_WIDTH + lane / 16 * 16;
#pragma unroll
    for (int step = 0; step < QUERY_STEPS; ++step) {
      const u32 chunk = 32 * step / CHUNK_WIDTH * QUERY_ROWS * CHUNK_WIDTH;
      q[step][0] = q[step][1] = q[step][2] = q[step][3] = 0;
      if (has_rows()) ldmatrix(q[step], tile + chunk + swizzle<CHUNK_WIDTH>(line + 32 * step % CHUNK_WIDTH));
    }
    fence_async_shared();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < QUERY_STAGES; ++i, first.advance()) hand_over(first.stage);
  }

  DEVICE void queue_scores(float (&scores)[TILE / 2]) {
    const u64 keys = matrix_descriptor<CHUNK_WIDTH>(shared_address(shared.tiles[ring.stage]), GROUP_BYTES);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < (X_SKIP & 1 ? 1 : QUERY_STEPS); ++step) {
      const u32 offset = 32 * step / CHUNK_WIDTH * CHUNK_BYTES + 32 * step % CHUNK_WIDTH;
      wgmma_rs<CACHE_TYPE>(scores, q[step], advance(keys, offset), step > 0);
    }
    wgmma_commit();
  }

  // Hides tokens past the request's end, and the chain's later tokens from its earlier queries.
  DEVICE void mask(float (&scores)[TILE / 2], int item, int remaining) const {
    const int first_row = call.first_row_of(item) + cluster_rank() * ROWS;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int query = call.queries == 1 ? 0 : (first_row + row(half)) / call.heads;
      const int visible = remaining - max(call.queries - 1 - query, 0) - lane % 4 * 2;
#pragma unroll
      for (int i = 0; i < TILE / 4; ++i)
        if (i / 2 * 8 + i % 2 >= visible) scores[i / 2 * 4 + 2 * half + i % 2] = minus_infinity();
    }
  }

  DEVICE void move_reference(const float (&scores)[TILE / 2]) {
    float top[4] = {scores[0], scores[1], scores[2], scores[3]};
#pragma unroll
    for (int i = 4; i < TILE / 2; ++i) top[i % 4] = fmaxf(top[i % 4], scores[i]);
    const float tops[] = {fmaxf(top[0], top[1]), fmaxf(top[2], top[3])};
    const float excess = fmaxf(tops[0] - reference[0], tops[1] - reference[1]);
    const bool moves = __any_sync(ALL_LANES, excess > CEILING);
    float rescale[] = {1, 1};
    if (moves) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float moved = fmaxf(reference[half], quad_max(tops[half]) - RESTART);
        rescale[half] = fast_exp2(reference[half] - moved);
        reference[half] = moved, sum[half] *= rescale[half];
      }
    }
    if (lane % 4 < 2) shared.rescales[ring.stage][row(lane % 4)] = lane % 4 ? rescale[1] : rescale[0];
    if (lane == 0) reinterpret_cast<u8*>(&shared.must_rescale[ring.stage])[warp] = moves;
  }

  DEVICE void store_weights(const float (&scores)[TILE / 2]) {
    const u32 weights = shared_address(shared.weights[ring.stage]);
    const u32 line = (16 * warp + lane % 16) * WEIGHT_WIDTH + lane / 16 * 16;
#pragma unroll
    for (int step = 0; step < TILE / 16; ++step) {
      u32 pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float2 pair = make_float2(fast_exp2(scores[8 * step + 2 * i] - reference[i % 2]),
                                  fast_exp2(scores[8 * step + 2 * i + 1] - reference[i % 2]));
        pairs[i] = FP8 ? pack_f16(pair.x, pair.y) : pack_bf16(pair.x, pair.y);
        if (!FP8) pair = unpack_bf16(pairs[i]);  // coarse enough that the sum should match it
        sum[i % 2] += pair.x + pair.y;
      }
      stmatrix(weights + swizzle<WEIGHT_WIDTH>(line + 32 * step), pairs);
    }
  }

  // A zero weight would not remove a NaN that lies past the end. Other warps may still be scoring
  // these tokens, but they mask the result.
  DEVICE void clear_values_from(int first_token) const {
    constexpr int PER_CHUNK = CHUNK_WIDTH / 16;
#pragma unroll 1
    for (u32 token = first_token + warp; token < TILE; token += SOFTMAX_WARPS) {
      u8* line = shared.tiles[ring.stage] + token / 8 * GROUP_BYTES + token % 8 * CHUNK_WIDTH;
#pragma unroll
      for (int i = lane; i < 8 * PER_CHUNK; i += 32)
        reinterpret_cast<uint4*>(line + i / PER_CHUNK * CHUNK_BYTES)[i % PER_CHUNK] = uint4{};
    }
  }

  DEVICE void store_normalisers(const Piece& piece, int stage) const {
    const float gain = piece.is_whole() ? out_scale : PARTIAL_GAIN;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = quad_sum(sum[half]);
      if (lane % 4) continue;
      shared.normalisers[stage][row(half)] = total > 0 ? gain * fast_rcp(total) : 0;
      if (piece.is_whole()) continue;
      piece.slot(call).log_sums[cluster_rank() * ROWS + row(half)] = reference[half] + fast_log2(total);
    }
  }
};
