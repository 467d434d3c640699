// Applies a chunk's decays to its keys and queries, and multiplies them pair by pair. One warp.
//
// With G the running sum of the log decays, token i meets an earlier token j through
// x_i . (k_j * 2^(G_i - G_j)), for x = k and x = q. The work goes in 8 steps of 16 channels and
// stays in the matrix unit's register layout (lane = 4g + c), which also forms the sums of decays.
#pragma once
#include "gate.cuh"

// Eight tokens by 16 channels, as one A operand: k low, q low, k high, q high channels.
using Stacked = u32[4];

// Under a repeated key, rounding to nearest would err alike in every chunk, and the errors of the
// keys that write the state would add up there. So each chunk rounds those at a threshold of its
// own, which the golden ratio spreads evenly: this is added to the 16 bits that are then cut off.
DEVICE u32 dither_of(u32 chunk) { return opaque((0x80000000 + chunk * 0x9e3779b9) >> 16); }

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

// Each token's sum of decays from a point in the chunk, which is negated if that point lies later:
// its start, its end, the middle of the token's half and, for the first half, that of the second.
enum Sum { FROM_START, FROM_END, FROM_MIDDLE, FROM_NEXT_MIDDLE };

// By one warp. Given these as constants, the compiler would rebuild them for every product.
DEVICE void store_summing_matrices(Shared& shared) {
  const int lane = lane_index();
  shared.summing[FROM_START][lane] = {sum_through(), SUM_ALL, 0, sum_through()};
  if constexpr (ANY_DECAY && !GATE_PER_HEAD) {
    const auto negated = [](u32 block) { return block | (block & 0x04000400) << 5; };
    const u32 after = negated(sum_after());
    const u32 first_four = negated(sum_block([](int, int j) { return j < 4; }));
    const u32 last_four = sum_block([](int i, int j) { return 4 <= j && j <= i; });
    const u32 middle = (after & first_four) | last_four;
    shared.summing[FROM_END][lane] = {after, 0, negated(SUM_ALL), after};
    shared.summing[FROM_MIDDLE][lane] = {middle, 0, 0, middle};
    shared.summing[FROM_NEXT_MIDDLE][lane] = {after, 0, first_four, 0};
  }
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
  // The same, dithered. That can turn a NaN into zero, but the readers still bring it to the state.
  DEVICE void scale_keys(u32 (&to)[4], const Stacked (&raw)[2], u32 dither) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float2 x = unpack_bf16(raw[i / 2][i % 2 * 2]);
      const float* by = at[i % 2] + i / 2 * 2;
      to[i] = __byte_perm(__float_as_uint(x.x * by[0]) + dither,
                          __float_as_uint(x.y * by[1]) + dither, 0x7632);
    }
  }
};

// `decays` is indexed 2 * channel octet + half of the chunk.
DEVICE Block sum_decays(uint4 blocks, const u32 (&decays)[4], float start = 0) {
  const u32 matrix[4] = {blocks.x, blocks.y, blocks.z, blocks.w};
  Block sums = {{{start, start, start, start}, {start, start, start, start}}};
  mma<F16>(sums.at[0], matrix, decays[0], decays[1]);
  mma<F16>(sums.at[1], matrix, decays[2], decays[3]);
  return sums;
}

// Bounded decay: 2^(G_i - G_j) is split into 2^G_i and 2^-G_j, which are both in range.
struct SplitProducts {
  Pairs pairs = {};
  uint4 through;

  DEVICE SplitProducts(const Shared& shared) : through(shared.summing[FROM_START][lane_index()]) {}

  DEVICE void add(const Stacked (&raw)[2], const u32 (&decays)[4], Stacked (&readers)[2],
                  u32 (&writers)[4], u32 dither) {
    const Block sums = sum_decays(through, decays, FRAME);
    sums.exp2().scale(readers, raw);
    sums.exp2(-1).scale_keys(writers, raw, dither);
    mma<BF16>(pairs.within[0], readers[0], writers[0], writers[1]);
    mma<BF16>(pairs.across, readers[1], writers[0], writers[1]);
    mma<BF16>(pairs.within[1], readers[1], writers[2], writers[3]);
  }
};

// Any decay: a pair is split at the middle of the later token's half of the chunk, so a factor that
// grows spans three tokens at most, or four for a key. To keep it in range, a token's decay stops
// here at 2^-24, float32's rounding. The state is read, written and decayed with the true decays.
struct HalvedProducts {
  static constexpr u32 LEAST_DECAYS = 0xee00ee00;  // -24 * DECAY_UNIT in fp16, twice
  Pairs pairs = {};
  const Shared& shared;

  DEVICE HalvedProducts(const Shared& shared) : shared(shared) {}
  DEVICE Block sum(Sum which, const u32 (&decays)[4]) const {
    return sum_decays(shared.summing[which][lane_index()], decays);
  }

  DEVICE void add(const Stacked (&raw)[2], const u32 (&decays)[4], Stacked (&readers)[2],
                  u32 (&writers)[4], u32 dither) {
    u32 limited[4], earlier[4], distant[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) limited[i] = max_f16(decays[i], LEAST_DECAYS);
    const Block sums = sum(FROM_MIDDLE, limited);
    Stacked later[2];
    sums.exp2().scale(later, raw);
    sums.exp2(-1).scale_keys(earlier, raw);
    sum(FROM_NEXT_MIDDLE, limited).exp2(-1).scale_keys(distant, raw);
    mma<BF16>(pairs.within[0], later[0], earlier[0], earlier[1]);
    mma<BF16>(pairs.across, later[1], distant[0], distant[1]);
    mma<BF16>(pairs.within[1], later[1], earlier[2], earlier[3]);
    sum(FROM_START, decays).exp2().scale(readers, raw);
    sum(FROM_END, decays).exp2(-1).scale_keys(writers, raw, dither);
  }
};

#if ANY_DECAY
using Products = HalvedProducts;
#else
using Products = SplitProducts;
#endif

// The steps in a round of the loop. Beside a convolution or a norm, or with any decay, all eight
// would overflow the instruction cache, which costs up to 15%.
constexpr int UNROLL = ANY_DECAY ? 1 : CONV || NORM ? 2 : 8;
constexpr int ROUNDS = 8 / UNROLL;

// Rewrites KEYS, QUERIES and GATES, and fills in `factors.decay`.
DEVICE Pairs apply_decays(const Shared& shared, const GateFunction& gate, u32 tiles,
                          u32 dither, Factors& factors) {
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
#pragma unroll 1
  for (int round = 0; round < ROUNDS; ++round) {
#pragma unroll
    for (int n = 0; n < UNROLL; ++n) {
      const int step = round + n * ROUNDS;  // those 4 apart share their swizzle
      const Loaded now = next;
      if (n + 1 < UNROLL)
        next = load(step + ROUNDS);
      else if (ROUNDS > 1)
        next = load((round + 1) % ROUNDS);
      const Stacked(&x)[2] = now.raw;
      u32 decays[4], writers[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) decays[i] = gate(now.gates[i], i / 2 ? now.bias.y : now.bias.x);
      const auto column = [&](int octet) { return g == step % 4 * 2 + octet ? SUM_ALL : 0; };
      if (UNROLL == 1 && step == 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) totals[0][i] = totals[1][i], totals[1][i] = 0;
      }
      mma<F16>(totals[UNROLL == 1 || n * ROUNDS >= 4], decays, column(0), column(1));
#pragma unroll
      for (int h = 0; h < 2; ++h)
        mma<BF16>(products.pairs.query_squares[h], x[h], x[h][1], x[h][3]);

      Stacked readers[2];
      products.add(x, decays, readers, writers, dither);
      stmatrix(at_step(stacked_at, step), readers[0]);
      stmatrix(at_step(stacked_at, step) + 8 * 128, readers[1]);
      stmatrix(at_step(writers_at, step), writers);
    }
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int s = i / 2, e = i % 2, column = 8 * e + g;
    factors.decay[4 * s + c][column_owner(column)][column_rank(column)] =
        fast_exp2(totals[s][e] + totals[s][2 + e]);
  }
  return products.pairs;
}
