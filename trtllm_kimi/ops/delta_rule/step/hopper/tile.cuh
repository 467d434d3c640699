// State rows in registers. Eight lanes share a row, each holding four quads of it 32 columns apart:
// an access covers whole cache lines, and three shuffles finish a dot product.
#pragma once

#include <layout.cuh>

constexpr int ROW_LANES = 8;
constexpr int QUADS = SIZE / 4 / ROW_LANES;
constexpr int WARP_ROWS = THREAD_ROWS * 32 / ROW_LANES;
constexpr int PASS_ROWS = WARPS * WARP_ROWS;

DEVICE int lane_in_row() { return threadIdx.x % ROW_LANES; }

DEVICE float4 quad_of(const float (&vector)[SIZE], int quad) {
  return reinterpret_cast<const float4*>(vector)[quad * ROW_LANES + lane_in_row()];
}

DEVICE float4 widen(float4 x) { return x; }
DEVICE float4 widen(uint2 x) {
  const float2 low = unpack_bf16(x.x), high = unpack_bf16(x.y);
  return make_float4(low.x, low.y, high.x, high.y);
}

// L2 holds a line of state from its load to its store, which is 1-4% faster. The store lets go of
// it, so rows that will not be stored must not be held: they would crowd out other kernels' data.
// The vote shows ptxas that the policy is uniform, which saves it a register.
DEVICE CachePolicy load_policy(const Place& at) {
  return !VERIFY || __any_sync(ALL_LANES, at.accepted) ? EVICT_LAST : EVICT_NORMAL;
}
DEVICE void store_quad(float4* to, float4 x) { store_global(to, x, BACK_TO_NORMAL); }
DEVICE void store_quad(uint2* to, float4 x) {
  store_global(to, make_uint2(pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)), BACK_TO_NORMAL);
}

DEVICE float dot(float4 a, float4 b, float sum) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// A thread's rows as the pool stores them.
struct StoredTile {
  StateQuad quads[THREAD_ROWS][QUADS];

  DEVICE StoredTile(const StateQuad* from, CachePolicy policy) {
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < QUADS; ++i)
        quads[r][i] = load_global(from + (r * QUADS + i) * ROW_LANES, policy);
  }
};

struct Tile {
  float4 quads[THREAD_ROWS][QUADS];

  DEVICE explicit Tile(const StoredTile& stored) {
    each([&](float4& x, int r, int i) { x = widen(stored.quads[r][i]); });
  }

  DEVICE void store(StateQuad* to) {
    each([&](float4& x, int r, int i) { store_quad(to + (r * QUADS + i) * ROW_LANES, x); });
  }

  DEVICE void decay(const float (&factors)[SIZE]) {
    each([&](float4& x, int, int i) {
      const float4 d = quad_of(factors, i);
      x = make_float4(__fmul_rn(x.x, d.x), __fmul_rn(x.y, d.y), __fmul_rn(x.z, d.z),
                      __fmul_rn(x.w, d.w));
    });
  }

  DEVICE void add(const float* updates, const float (&key)[SIZE]) {
    each([&](float4& x, int r, int i) {
      const float4 k = quad_of(key, i);
      const float u = updates[r];
      x = make_float4(fmaf(u, k.x, x.x), fmaf(u, k.y, x.y), fmaf(u, k.z, x.z), fmaf(u, k.w, x.w));
    });
  }

  // This lane's share of each row's dot product.
  DEVICE void multiply(const float (&vector)[SIZE], float (&shares)[THREAD_ROWS]) {
    each([&](float4& x, int r, int i) {
      shares[r] = dot(x, quad_of(vector, i), i ? shares[r] : 0.f);
    });
  }

 private:
  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) visit(quads[r][i], r, i);
  }
};

// Finishes the rows' dot products. Lane j of the eight gets that of row j % THREAD_ROWS.
DEVICE float scatter_sums(const float (&shares)[THREAD_ROWS]) {
  float sum = sum_either(shares[0], shares[1], 1);
#if THREAD_ROWS == 4
  sum = sum_either(sum, sum_either(shares[2], shares[3], 1), 2);
#endif
  return sum_lanes<THREAD_ROWS, ROW_LANES>(sum);
}
