// Arithmetic that the softmax, the schedule and the merge share.
#pragma once

#include <ptx.cuh>

// Below any score, but finite, so that subtracting it from a masked score gives no NaN.
constexpr float NO_SCORE = -3e38f;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE int clamp(int x, int low, int high) { return min(max(x, low), high); }
DEVICE int floor_log2(u32 a) { return 31 - __clz(a); }
DEVICE int ceil_log2(u32 a) { return 32 - __clz(a - 1); }

// Hides where a value came from, so that ptxas keeps it in a register rather than work it out again
// on the critical path of every tile.
DEVICE u32 kept(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

// Hides a descriptor's address bits. Knowing that they cannot carry, the compiler would make each
// `advance` a 64-bit sum: three dependent instructions, which take longer than a small wgmma.
DEVICE u64 opaque(u64 descriptor) {
  u32 low[1] = {u32(descriptor)};
  pin(low);
  return descriptor & 0xffffffff00000000 | low[0];
}

// A row that saw no token has a total of 0, and its output is 0.
DEVICE float normaliser(float total, float gain) { return total > 0 ? gain * fast_rcp(total) : 0; }

// Over each aligned group of LANES lanes.
template <int LANES>
DEVICE float lanes_max(float x) {
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2) x = fmaxf(x, __shfl_xor_sync(ALL_LANES, x, bit));
  return x;
}

template <int LANES>
DEVICE float lanes_sum(float x) {
#pragma unroll
  for (int bit = 1; bit < LANES; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}

// The sum over the warp's lower lanes.
DEVICE int sum_below(int x) {
  int sum = x;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, sum, step);
    if (lane_index() >= step) sum += below;
  }
  return sum - x;
}
