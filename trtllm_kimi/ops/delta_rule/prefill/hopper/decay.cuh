// Applies a chunk's decays to its keys and queries, and multiplies them pair by pair. One warp.
//
// With G the running sum of the log decays, token i meets an earlier token j through
// x_i . (k_j * 2^(G_i - G_j)), for x = k and x = q. The work goes in 8 steps of 16 channels and
// stays in the matrix unit's register layout (lane = 4g + c), which also forms the sums of decays.
#pragma once
#include "gate.cuh"

// Eight tokens by 16 channels, as one A operand: k low, q low, k high, q high channels.
using Stacked = u32[4];

// 8x8 blocks of the pair products: [0] and [1] of the keys', [2] and [3] of the queries'. Only
// entries with i >= j mean anything; the others may be infinite.
struct Pairs {
  float within[2][4];         // i and j in the same half of the chunk
  float across[4];            // i in the second half, j in the first
  float query_squares[2][4];  // q_i . q_j in [2] and [3], for the diagonal's sake
};

// An 8x8 block of a matrix that sums decays: row i takes token j's if `takes(i, j)`.
template <class Predicate>
DEVICE u32 sum_block(Predicate takes) {
  const int i = lane_index() / 4, j = lane_index() % 4 * 2;
  return (takes(i, j) ? F16_INVERSE_UNIT : 0) | (takes(i, j + 1) ? F16_INVERSE_UNIT << 16 : 0);
}
constexpr u32 SUM_ALL = F16_INVERSE_UNIT * 0x10001;
DEVICE u32 sum_through() {
  return sum_block([](int i, int j) { return j <= i; });
}
DEVICE u32 sum_after() {
  return sum_block([](int i, int j) { return j > i; });
}

// By one warp. Given these as constants, the compiler would rebuild them for every product.
DEVICE void store_running_sum(Shared& shared) {
  shared.running_sum[lane_index()] = {sum_through(), SUM_ALL, 0, sum_through()};
}

// fp32 values of one step, indexed [channel octet][2 * half of the chunk + channel parity].
struct Block {
  float at[2][4];

  DEVICE Block exp2(float sign = 1) const {
    Block powers;
#pragma unroll
    for (int i = 0; i < 8; ++i) powers.at[i / 4][i % 4] = fast_exp2(sign * at[i / 4][i % 4]);
    return powers;
  }
  DEVICE u32 times(u32 pair, int half, int octet) const {
    const float2 x = unpack_bf16(pair);
    return pack_bf16(x.x * at[octet][2 * half], x.y * at[octet][2 * half + 1]);
  }
  DEVICE void scale(Stacked (&to)[2], const Stacked (&raw)[2]) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) to[i / 4][i % 4] = times(raw[i / 4][i % 4], i / 4, i % 4 / 2);
  }
  // The keys alone, as the B operands of the two halves.
  DEVICE void scale_keys(u32 (&to)[4], const Stacked (&raw)[2]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) to[i] = times(raw[i / 2][i % 2 * 2], i / 2, i % 2);
  }
};

// `decays` is indexed 2 * channel octet + half of the chunk.
DEVICE Block sum_decays(const u32 (&matrix)[4], const u32 (&decays)[4], float start = 0) {
  Block sums = {{{start, start, start, start}, {start, start, start, start}}};
  mma<F16>(sums.at[0], matrix, decays[0], decays[1]);
  mma<F16>(sums.at[1], matrix, decays[2], decays[3]);
  return sums;
}

// Bounded decay: 2^(G_i - G_j) is split into 2^G_i and 2^-G_j, which are both in range.
struct SplitProducts {
  Pairs pairs = {};
  u32 running_sum[4];

  DEVICE SplitProducts(const Shared& shared) {
    const uint4 blocks = shared.running_sum[lane_index()];
    running_sum[0] = blocks.x, running_sum[1] = blocks.y;
    running_sum[2] = blocks.z, running_sum[3] = blocks.w;
  }

  DEVICE void add(const Stacked (&raw)[2], const u32 (&decays)[4], Stacked (&readers)[2],
                  u32 (&writers)[4]) {
    const Block sums = sum_decays(running_sum, decays, FRAME);
    sums.exp2().scale(readers, raw);
    sums.exp2(-1).scale_keys(writers, raw);
    mma<BF16>(pairs.within[0], readers[0], writers[0], writers[1]);
    mma<BF16>(pairs.across, readers[1], writers[0], writers[1]);
    mma<BF16>(pairs.within[1], readers[1], writers[2], writers[3]);
  }
  DEVICE Pairs finish() const { return pairs; }
};

// Any decay: a pair is split at the middle of the smallest aligned run of 2, 4, 8 or 16 tokens that
// holds both. No exponent is then positive, and none is a difference of large sums.
struct NestedProducts {
  Pairs pairs = {};          // `within` collects the diagonal
  float runs[3][2][4] = {};  // [level][half], for runs of 2 << level tokens

  DEVICE NestedProducts(const Shared&) {}

  DEVICE void add(const Stacked (&raw)[2], const u32 (&decays)[4], Stacked (&readers)[2],
                  u32 (&writers)[4]) {
    Stacked x[2];
#pragma unroll
    for (int level = 0; level < 3; ++level) {
      const u32 to_middle = sum_block([&](int i, int j) {
        return i >> level == j >> level && (i >> level & 1 ? j <= i : j > i);
      });
      sum_decays({to_middle, 0, 0, to_middle}, decays).exp2().scale(x, raw);
#pragma unroll
      for (int h = 0; h < 2; ++h) mma<BF16>(runs[level][h], x[h], x[h][0], x[h][2]);
    }
    sum_decays({sum_after(), 0, 0, sum_through()}, decays).exp2().scale(x, raw);
    mma<BF16>(pairs.across, x[1], x[0][0], x[0][2]);
#pragma unroll
    for (int h = 0; h < 2; ++h) mma<BF16>(pairs.within[h], raw[h], raw[h][0], raw[h][2]);
    sum_decays({sum_through(), SUM_ALL, 0, sum_through()}, decays).exp2().scale(readers, raw);
    sum_decays({sum_after(), 0, SUM_ALL, sum_after()}, decays).exp2().scale_keys(writers, raw);
  }
  DEVICE Pairs finish() {
#pragma unroll
    for (int i = 0; i < 24; ++i) {
      const int level = i / 8, half = i / 4 % 2, entry = i % 4;
      const int differing = lane_index() / 4 ^ (lane_index() % 4 * 2 + entry % 2);
      if (differing >> level == 1) pairs.within[half][entry] = runs[level][half][entry];
    }
    return pairs;
  }
};

#if ANY_DECAY
using Products = NestedProducts;
#else
using Products = SplitProducts;
#endif

// The nested products have no registers to spare for unrolling, or for loading ahead.
constexpr int UNROLL = ANY_DECAY ? 1 : 8;

// Rewrites KEYS, QUERIES and GATES, and fills in `factors.decay`.
DEVICE Pairs apply_decays(const Shared& shared, const GateFunction& gate, u32 tiles,
                          Factors& factors) {
  const int lane = lane_index(), g = lane / 4, c = lane % 4, low = lane / 8 % 2, high = lane / 16;
  const u32 stacked_at = tiles + tile_offset(low, lane % 8, high);
  const u32 gates_at = tiles + tile_offset(GATES, 8 * low + lane % 8, high);
  const u32 writers_at = tiles + tile_offset(GATES, 8 * high + lane % 8, low);

  struct Loaded {
    Stacked raw[2];
    u32 gates[4];
    float2 bias;
  };
  const auto load = [&](int step) {
    Loaded x;
    ldmatrix_trans(x.gates, at_step(gates_at, step));
    x.bias = GATE_IS_RAW ? shared.gate_bias[step][g] : float2{};
    ldmatrix(x.raw[0], at_step(stacked_at, step));
    ldmatrix(x.raw[1], at_step(stacked_at, step) + 8 * 128);
    return x;
  };
  // The compiler cannot move a load above a store to the same tile, so loads run a step ahead.
  Loaded next = load(0);

  Products products(shared);
  float totals[2][4] = {};  // [s][2 * half of the chunk + e]: channel 64s + 16c + 8e + g
#pragma unroll UNROLL
  for (int step = 0; step < 8; ++step) {
    const Loaded now = next;
    if (!ANY_DECAY && step < 7) next = load(step + 1);
    const Stacked(&x)[2] = now.raw;
    u32 decays[4], writers[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) decays[i] = gate(now.gates[i], i / 2 ? now.bias.y : now.bias.x);
    const auto column = [&](int octet) { return g == step % 4 * 2 + octet ? SUM_ALL : 0; };
    if (step < 4)
      mma<F16>(totals[0], decays, column(0), column(1));
    else
      mma<F16>(totals[1], decays, column(0), column(1));
#pragma unroll
    for (int h = 0; h < 2; ++h) mma<BF16>(products.pairs.query_squares[h], x[h], x[h][1], x[h][3]);

    Stacked readers[2];
    products.add(x, decays, readers, writers);
    stmatrix(at_step(stacked_at, step), readers[0]);
    stmatrix(at_step(stacked_at, step) + 8 * 128, readers[1]);
    stmatrix(at_step(writers_at, step), writers);
    if (ANY_DECAY && step < 7) next = load(step + 1);
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int s = i / 2, e = i % 2, column = 8 * e + g;
    factors.decay[4 * s + c][column_owner(column)][column_rank(column)] =
        fast_exp2(totals[s][e] + totals[s][2 + e]);
  }
  return products.finish();
}
