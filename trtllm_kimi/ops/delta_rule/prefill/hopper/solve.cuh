// A chunk's 16x16 operands, from its pair products. One warp.
//
// Keys and queries stay unnormalized in the tiles: their norms fall out of the pair products, and
// enter here and in the recurrence as one factor a token.
#pragma once
#include "head_decay.cuh"

constexpr float NORM_EPSILON = 1e-6f;

// Two 8x8 matrices in fp16, side by side through one instruction.
struct Twin {
  u32 first, second;

  DEVICE Twin transposed() const { return {movmatrix(first), movmatrix(second)}; }
};
DEVICE Twin to_twin(const float (&x)[4]) { return {pack_f16(x[0], x[1]), pack_f16(x[2], x[3])}; }

// sum += left middle right
DEVICE void add_triple_product(float (&sum)[4], Twin left, Twin middle, Twin right) {
  const Twin turned = right.transposed();
  float inner[4] = {};  // (middle right) transposed, which is how the next product takes it
  mma<F16>(inner, {turned.first, 0, 0, turned.second}, middle.first, middle.second);
  const Twin operand = to_twin(inner);
  mma<F16>(sum, {left.first, 0, 0, left.second}, operand.first, operand.second);
}

// Inverts I - M for a strictly lower triangular M, given and returned as its two diagonal blocks
// and the one below. Runs of 2, 4, 8 and 16 tokens are joined in turn by T += T M T, so each
// intermediate is a part of the true inverse. A power series would cancel badly for parallel keys.
DEVICE void invert(float (&within)[4], float (&across)[4]) {
  const int i = lane_index() / 4, j = lane_index() % 4 * 2;
  const Twin lower = to_twin(within);
#pragma unroll
  for (int entry = 0; entry < 4; ++entry) {
    const int column = j + entry % 2;
    within[entry] = i == column ? 1.f : i / 2 == column / 2 ? within[entry] : 0.f;
  }
#pragma unroll
  for (int level = 1; level < 3; ++level) {
    const Twin inverse = to_twin(within);
    add_triple_product(within, inverse, (i ^ j) >> level == 1 ? lower : Twin{}, inverse);
  }
  const Twin inverse = to_twin(within), corner = to_twin(across);
  across[0] = across[1] = 0;
  add_triple_product(across, {inverse.second, 0}, corner, {inverse.first, 0});
}

// A 16x16 matrix as the sum of two in bf16. Products with the inverse cancel for parallel keys, so
// one part would be too coarse.
struct TwoParts {
  u32 rounded[4], remainder[4];

  DEVICE void set(int block, float even, float odd) {
    rounded[block] = pack_bf16(even, odd);
    const float2 kept = unpack_bf16(rounded[block]);
    remainder[block] = pack_bf16(even - kept.x, odd - kept.y);
  }
};

// Lane i brings token i's beta as stored. Past the chunk's end it is of no account: the key is
// zero. `decays` is only read with a gate a head.
DEVICE void solve_chunk(const Params& p, const Pairs& pairs, const TokenDecays& decays,
                        u32 beta_bits, Factors& factors) {
  const int lane = lane_index(), g = lane / 4, c = lane % 4;
  const auto inverse_norm = [&](float even, float odd) {
    return p.normalize ? fast_rsqrt((g % 2 ? odd : even) + NORM_EPSILON) : 1.f;
  };
  if (c == column_owner(g)) {  // this lane holds the diagonal
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float (&keys)[4] = pairs.within[h], (&queries)[4] = pairs.query_squares[h];
      factors.key_scale[c][column_rank(8 * h + g)] = inverse_norm(keys[0], keys[1]);
      factors.query_scale[c][column_rank(8 * h + g)] =
          p.scale * inverse_norm(queries[2], queries[3]);
    }
  }
  float beta = __uint_as_float(p.beta.is_bf16() ? beta_bits << 16 : beta_bits);
  if (p.beta_is_raw) beta = fast_rcp(1 + fast_exp2(-LOG2E * beta));
  if (lane < CHUNK) factors.beta[column_owner(lane)][column_rank(lane)] = beta;
  __syncwarp();

  float row_scale[2], row_beta[2], query_scale[2], column_scale[4], column_beta[4];
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    row_scale[h] = factors.key_scale[column_owner(g)][column_rank(8 * h + g)];
    query_scale[h] = factors.query_scale[column_owner(g)][column_rank(8 * h + g)];
    row_beta[h] = factors.beta[column_owner(g)][column_rank(8 * h + g)];
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    column_scale[i] = factors.key_scale[c][i];
    column_beta[i] = factors.beta[c][i];
  }

  // Entries above the diagonal are dropped by selection: they may be infinite.
  float within[4], across[4] = {}, met[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int h = i / 2, e = i % 2;
    const float weight = -row_beta[h] * row_scale[h] * column_scale[i];
    within[i] = 2 * c + e < g ? weight * pairs.within[h][e] : 0.f;
    met[i] = 2 * c + e <= g ? query_scale[h] * pairs.within[h][2 + e] : 0.f;
    if (h == 0) across[e] = -row_beta[1] * row_scale[1] * column_scale[e] * pairs.across[e];
  }

  invert(within, across);
  // Undecayed keys write the state with updates that are taken to the chunk's end instead.
  TwoParts solve = {}, decayed = {};
  const auto set_block = [&](int row_half, int column_half, float even, float odd) {
    even *= row_scale[row_half] * column_beta[2 * column_half];
    odd *= row_scale[row_half] * column_beta[2 * column_half + 1];
    const int block = 2 * row_half + column_half;
    solve.set(block, even, odd);
    if constexpr (GATE_PER_HEAD)
      decayed.set(block, even * decays.to_end[row_half], odd * decays.to_end[row_half]);
  };
  set_block(0, 0, within[0], within[1]);
  set_block(1, 0, across[0], across[1]);
  set_block(1, 1, within[2], within[3]);
  const TwoParts& stored = GATE_PER_HEAD ? decayed : solve;
  stmatrix(shared_address(factors.solve) + 16 * lane, stored.rounded);
  __syncwarp();  // every lane has read `beta`
  stmatrix(shared_address(factors.solve_remainder) + 16 * lane, stored.remainder);

  const u32 met_across =
      pack_bf16(query_scale[1] * pairs.across[2], query_scale[1] * pairs.across[3]);
  const u32 meetings[4] = {pack_bf16(met[0], met[1]), met_across, 0, pack_bf16(met[2], met[3])};
  float left[4] = {}, right[4] = {};
  const auto add_product = [&](const u32(&part)[4]) {
    mma<BF16>(left, meetings, movmatrix(part[0]), movmatrix(part[2]));
    mma<BF16>(right, meetings, 0, movmatrix(part[3]));
  };
  add_product(solve.rounded), add_product(solve.remainder);
  stmatrix(
      shared_address(factors.readout) + 16 * lane,
      {pack_bf16(left[0], left[1]), 0, pack_bf16(left[2], left[3]), pack_bf16(right[2], right[3])});
}
