// Rounds each token to E4M3 under a scale of its own. A warp takes a token.
#include <ptx.cuh>

constexpr int THREADS = 128;
constexpr float E4M3_MAX = 448, WEIGHT_GAIN = 32;  // unpack.cuh makes E4M3 weights that much larger

struct Params {
  const uint4* x;
  uint4* out;     // [tokens, pieces]
  float* scales;  // [tokens]
  i64 pitch;      // of x, in pieces of 16 bytes
  int tokens, pieces;
};

KERNEL(THREADS, 8) experts_quantize(PARAMS(Params) p) {
  const int token = blockIdx.x * (THREADS / 32) + threadIdx.x / 32;
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (token >= p.tokens) return;
  const uint4* x = p.x + token * p.pitch;

  float largest = 0x1p-100f;
#pragma unroll 7
  for (int i = lane_index(); i < 2 * p.pieces; i += 32) {
    const uint4 eight = x[i];
    const u32 pairs[4] = {eight.x, eight.y, eight.z, eight.w};
    for (const u32 pair : pairs)
      largest = fmaxf(largest, fmaxf(fabsf(unpack_bf16(pair).x), fabsf(unpack_bf16(pair).y)));
  }
  largest = __uint_as_float(__reduce_max_sync(ALL_LANES, __float_as_uint(largest)));
  if (lane_index() == 0) p.scales[token] = largest / (E4M3_MAX * WEIGHT_GAIN);

  // Of 16 columns, lane c's weights are 2c, 2c + 1, 2c + 8 and 2c + 9, and wgmma's 4c to 4c + 3.
  const auto four = [factor = E4M3_MAX / largest](u32 first, u32 second) {
    const float2 a = unpack_bf16(first), b = unpack_bf16(second);
    return pack_e4m3(a.x * factor, a.y * factor) | pack_e4m3(b.x * factor, b.y * factor) << 16;
  };
#pragma unroll 4
  for (int i = lane_index(); i < p.pieces; i += 32) {
    const uint4 low = x[2 * i], high = x[2 * i + 1];
    p.out[i64(token) * p.pieces + i] = {four(low.x, high.x), four(low.y, high.y),
                                        four(low.z, high.z), four(low.w, high.w)};
  }
}
