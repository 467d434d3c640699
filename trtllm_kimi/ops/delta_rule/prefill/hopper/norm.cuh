// The gated RMSNorm, on the outputs' way from their stage to global memory. One warp, in which
// eight lanes share a token.
#pragma once
#include "stage.cuh"

// By the 128 threads `channel`. The weight is halved for sigmoid(2h) = (1 + tanh(h)) / 2.
DEVICE void load_norm_weight(const Params& p, Shared& shared, int channel) {
  reinterpret_cast<float*>(shared.half_norm_weight)[channel] = p.norm_weight[channel] / 2;
}

// A chunk's output gates, which are loaded well before they are used.
struct OutputGates {
  static constexpr int ROUNDS = CHUNK / 4;
  uint4 raw[ROUNDS][2] = {};  // [4 tokens at a time][half of the channels]

  static DEVICE int token(int round) { return 4 * round + lane_index() / 8; }
  static DEVICE int octet(int half) { return 8 * half + lane_index() % 8; }
  static DEVICE uint4* spot(Rows rows, const Task& task, Cursor at, int round) {
    const int channel = task.head * HEAD_SIZE + 8 * octet(0);
    u16* first = rows.at(task.origin + at.position + token(0), channel);
    return reinterpret_cast<uint4*>(first + 4 * round * rows.pitch);
  }

  DEVICE void load(const Params& p, const Task& task, Cursor at) {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const uint4* from = spot(p.output_gate, task, at, round);
      if (token(round) < at.count()) raw[round][0] = __ldcg(from), raw[round][1] = __ldcg(from + 8);
    }
  }

  DEVICE void store_normed(const Params& p, const Shared& shared, u32 tiles, const Task& task,
                           Cursor at) const {
    float weights[2][8];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 w = shared.half_norm_weight[2 * octet(i / 2) + i % 2];
      float* to = weights[i / 2] + i % 2 * 4;
      to[0] = w.x, to[1] = w.y, to[2] = w.z, to[3] = w.w;
    }
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      float x[2][8], squares[2] = {};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        unpack(x[half], load_shared<uint4>(tiles + tile_offset(VALUES, token(round), octet(half))));
#pragma unroll
        for (float value : x[half]) squares[half] = fmaf(value, value, squares[half]);
      }
      float sum = squares[0] + squares[1];
#pragma unroll
      for (int bit = 1; bit < 8; bit *= 2) sum += __shfl_xor_sync(ALL_LANES, sum, bit);
      const float scale = fast_rsqrt(fmaf(sum, 1.f / HEAD_SIZE, p.norm_eps));
      uint4* to = spot(p.out, task, at, round);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        float gates[8];
        unpack(gates, raw[round][half]);
        const auto result = [&](int i) {
          const float w = weights[half][i], factor = fmaf(fast_tanh(gates[i] / 2), w, w);
          return (NORM == SILU ? factor * gates[i] : factor) * x[half][i] * scale;
        };
        const auto pair = [&](int i) { return pack_bf16(result(2 * i), result(2 * i + 1)); };
        const uint4 results{pair(0), pair(1), pair(2), pair(3)};
        if (token(round) < at.count()) __stwb(to + 8 * half, results);
      }
    }
  }

  static DEVICE void unpack(float (&to)[8], uint4 packed) {
    const u32 pairs[4] = {packed.x, packed.y, packed.z, packed.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      to[2 * i] = unpack_bf16(pairs[i]).x, to[2 * i + 1] = unpack_bf16(pairs[i]).y;
  }
};
