// Arithmetic that the softmax, the schedule and the merge share.
#pragma once

#include <ptx.cuh>

// Below any score, but finite, so that subtracting it from a masked score gives no NaN.
constexpr float NO_SCORE = -3e38f;

DEVICE int ceil_div(u32 a, u32 b) { return (a + b - 1) / b; }
DEVICE int ceil_log2(u32 a) { return 32 - __clz(a - 1); }

// Hides where a value came from, so that ptxas keeps it in a register rather than work it out again
// on the critical path of every tile.
DEVICE u32 kept(u32 value) { return __shfl_xor_sync(ALL_LANES, value, 0); }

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
