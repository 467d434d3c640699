// What decode, verify and commit share: how a head's state and records lie in memory, and lists of
// slots. BF16_POOL selects the state pool's type.
#pragma once

#include <ptx.cuh>

constexpr int SIZE = 128;  // of a head, and the threads of a block
constexpr int WARPS = SIZE / 32;
constexpr int ROW_QUADS = SIZE / 4;
constexpr int HISTORY = 3;

// Rows at a pitch in elements. A u16 holds a bf16.
template <class T>
struct Rows {
  T* base;
  i64 pitch;

  DEVICE T* operator[](i64 row) const { return base + row * pitch; }
};

// A loaded int32 or int64. Nothing waits for the load until its value is asked for.
struct Entry {
  int low, high;
  bool wide;

  DEVICE int value() const { return !wide || high == low >> 31 ? low : high >> 31 ^ 0x7fffffff; }
  DEVICE int clamped(int least, int most) const { return min(max(value(), least), most); }
};

// An entry for each request.
struct List {
  const int* base;
  int pitch;
  bool wide;

  DEVICE Entry operator[](int i) const {
    const int* at = base + i64(i) * pitch;
    return {at[0], wide ? at[1] : 0, wide};
  }
};

// A token as `DraftRecords.steps` holds it.
struct alignas(16) Record {
  float decay[SIZE], key[SIZE], update[SIZE];
};

#if BF16_POOL
using StateQuad = uint2;
#else
using StateQuad = float4;
#endif

DEVICE float4 widen(float4 x) { return x; }
DEVICE float4 widen(uint2 x) {
  const float2 low = unpack_bf16(x.x), high = unpack_bf16(x.y);
  return make_float4(low.x, low.y, high.x, high.y);
}

// L2 holds a line of state from its load (EVICT_LAST) to its store, which is 1-4% faster. The store
// lets go of it, so rows that will not be stored must not be held: they would crowd out other data.
DEVICE void store_quad(float4* to, float4 x) { store_global(to, x, BACK_TO_NORMAL); }
DEVICE void store_quad(uint2* to, float4 x) {
  store_global(to, make_uint2(pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)), BACK_TO_NORMAL);
}

DEVICE float4 quad_at(const float* vector, int quad) {
  return reinterpret_cast<const float4*>(vector)[quad];
}
DEVICE float4 times(float4 x, float4 y) {
  return make_float4(__fmul_rn(x.x, y.x), __fmul_rn(x.y, y.y), __fmul_rn(x.z, y.z),
                     __fmul_rn(x.w, y.w));
}
DEVICE float4 add_scaled(float4 x, float u, float4 k) {
  return make_float4(fmaf(u, k.x, x.x), fmaf(u, k.y, x.y), fmaf(u, k.z, x.z), fmaf(u, k.w, x.w));
}
DEVICE float dot(float4 a, float4 b, float sum = 0.f) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

// Sums over the lanes that differ in bits FIRST to END / 2.
template <int FIRST, int END>
DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}

// Two such sums for the shuffles of one: even lanes get that of a, and odd lanes that of b.
template <int END>
DEVICE float sum_either(float a, float b) {
  const bool odd = threadIdx.x & 1;
  return sum_lanes<2, END>((odd ? b : a) + __shfl_xor_sync(ALL_LANES, odd ? a : b, 1));
}
