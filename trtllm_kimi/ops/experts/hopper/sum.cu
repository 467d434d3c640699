// Adds up each token's rows of the down projection, weighted, in the order of its slots.
#include <ptx.cuh>

constexpr int THREADS = 128, SLOTS_AT_ONCE = 8;

struct Params {
  const uint4* rows;      // [pairs, row_pieces], in pieces of 8 bf16
  const int2* pair_rows;  // [tokens, top_k]: a row or -1, and the bits of its float weight
  uint4* out;
  i64 out_pitch;  // in pieces
  int tokens, top_k, pieces, row_pieces, first_piece;
};

KERNEL(THREADS, 6) experts_sum(PARAMS(Params) p) {
  const u32 index = blockIdx.x * THREADS + threadIdx.x;
  const u32 token = index / p.pieces, piece = index % p.pieces;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= p.tokens) return;

  float sum[8] = {};
  for (int first = 0; first < p.top_k; first += SLOTS_AT_ONCE) {
    int2 pairs[SLOTS_AT_ONCE];
    uint4 values[SLOTS_AT_ONCE];
#pragma unroll
    for (int i = 0; i < SLOTS_AT_ONCE; ++i)
      pairs[i] = first + i < p.top_k ? p.pair_rows[token * p.top_k + first + i] : int2{-1, 0};
#pragma unroll
    for (int i = 0; i < SLOTS_AT_ONCE; ++i)
      if (pairs[i].x >= 0) values[i] = __ldcg(p.rows + i64(pairs[i].x) * p.row_pieces + piece);
#pragma unroll
    for (int i = 0; i < SLOTS_AT_ONCE; ++i) {
      if (pairs[i].x < 0) continue;
      const float weight = __uint_as_float(pairs[i].y);
      const u32 words[4] = {values[i].x, values[i].y, values[i].z, values[i].w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 x = unpack_bf16(words[j]);
        sum[2 * j] = fmaf(weight, x.x, sum[2 * j]);
        sum[2 * j + 1] = fmaf(weight, x.y, sum[2 * j + 1]);
      }
    }
  }
  p.out[token * p.out_pitch + p.first_piece + piece] = {
      pack_bf16(sum[0], sum[1]), pack_bf16(sum[2], sum[3]), pack_bf16(sum[4], sum[5]),
      pack_bf16(sum[6], sum[7])};
}
