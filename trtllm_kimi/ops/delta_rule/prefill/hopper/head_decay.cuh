// GDN's counterpart of decay.cuh: a chunk's pair products under one decay a token. One warp.
//
// Such a decay factors out of every sum over channels, so the tiles stay as they were loaded. Each
// exponent is summed over just the tokens that it spans: none is positive, and none is a difference
// of large sums.
#pragma once
#include "decay.cuh"

// What the tiles then lack, for tokens i = g and 8 + g: 2^G_i, and the decay after i in the chunk.
struct TokenDecays {
  float from_start[2], to_end[2];
};

// The chunk's log2 decays (gate.cuh) as a B operand with the same values in every column.
struct HeadDecays {
  u32 halves[2];

  // Lane i brings token i's `g`. Tokens from `count` on do not decay.
  DEVICE HeadDecays(const Shared& shared, const GateFunction& gate, float g, int count) {
    const int lane = lane_index();
    const float bias = GATE_IS_RAW ? shared.gate_bias[0][0].x : 0.f;
    const float mine = lane < count ? gate.activate(g, bias) : 0.f;
    const u32 pair = pack_decays(mine, __shfl_xor_sync(ALL_LANES, mine, 1));
#pragma unroll
    for (int h = 0; h < 2; ++h) halves[h] = __shfl_sync(ALL_LANES, pair, 8 * h + lane % 4 * 2);
  }

  // 2^(G_i - G_j) for row i and column j <= i, and 1 above the diagonal. Column j of the operand
  // keeps only the tokens after j.
  DEVICE Block between_tokens() const {
    const int j = lane_index() / 4, token = lane_index() % 4 * 2;
    const u32 later = (token > j ? 0xffff : 0) | (token + 1 > j ? 0xffff0000 : 0);
    const u32 columns[4] = {halves[0] & later, halves[1], 0, halves[1] & later};
    return sum_decays({sum_through(), SUM_ALL, 0, sum_through()}, columns).exp2();
  }

  DEVICE TokenDecays of_tokens() const {
    float through[4] = {}, after[4] = {};
    mma<F16>(through, {sum_through(), SUM_ALL, 0, sum_through()}, halves[0], halves[1]);
    mma<F16>(after, {sum_after(), 0, SUM_ALL, sum_after()}, halves[0], halves[1]);
    return {{fast_exp2(through[0]), fast_exp2(through[2])},
            {fast_exp2(after[0]), fast_exp2(after[2])}};
  }
};

DEVICE Pairs undecayed_products(u32 tiles) {
  const int lane = lane_index();
  const u32 stacked_at = tiles + tile_offset(lane / 8 % 2, lane % 8, lane / 16);
  Pairs pairs = {};
#pragma unroll
  for (int step = 0; step < 8; ++step) {
    Stacked x[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      ldmatrix(x[h], at_step(stacked_at, step) + h * 8 * 128);
      mma<BF16>(pairs.within[h], x[h], x[h][0], x[h][2]);
      mma<BF16>(pairs.query_squares[h], x[h], x[h][1], x[h][3]);
    }
    mma<BF16>(pairs.across, x[1], x[0][0], x[0][2]);
  }
  return pairs;
}

DEVICE Pairs decayed_products(const HeadDecays& decays, u32 tiles) {
  Pairs pairs = undecayed_products(tiles);
  const Block between = decays.between_tokens();
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    pairs.within[0][i] *= between.at[0][i % 2];
    pairs.across[i] *= between.at[0][2 + i % 2];
    pairs.within[1][i] *= between.at[1][2 + i % 2];
  }
  return pairs;
}

// The tiles read the state through their scales, so those take the decays on, once solve_chunk is
// done with them.
DEVICE void decay_factors(const TokenDecays& decays, Factors& factors) {
  const int g = lane_index() / 4, c = lane_index() % 4;
  __syncwarp();
  if (c != column_owner(g)) return;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    factors.key_scale[c][column_rank(8 * h + g)] *= decays.from_start[h];
    factors.query_scale[c][column_rank(8 * h + g)] *= decays.from_start[h];
  }
  if (g == 7) factors.head_decay = decays.from_start[1];  // the last token's
}
