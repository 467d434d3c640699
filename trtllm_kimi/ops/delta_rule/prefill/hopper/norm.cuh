// The gated RMSNorm, for lanes that each hold runs of eight channels of a token.
#pragma once
#include "params.cuh"

// The macro NORM names the output gate's activation.
enum Norm { NO_NORM, SIGMOID, SILU };

struct alignas(16) Octet {
  float at[8];
};

DEVICE Octet unpack_octet(uint4 packed) {
  const float2 a = unpack_bf16(packed.x), b = unpack_bf16(packed.y);
  const float2 c = unpack_bf16(packed.z), d = unpack_bf16(packed.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

DEVICE uint4 pack_octet(const Octet& x) {
  return {pack_bf16(x.at[0], x.at[1]), pack_bf16(x.at[2], x.at[3]), pack_bf16(x.at[4], x.at[5]),
          pack_bf16(x.at[6], x.at[7])};
}

// In shared memory, and halved for sigmoid(2h) = (1 + tanh(h)) / 2.
struct NormWeight {
  Octet at[NORM ? HEAD_SIZE / 8 : 1];

  DEVICE void load(const Params& p, int channel) {
    at[channel / 8].at[channel % 8] = p.norm_weight[channel] / 2;
  }
};

// Neighbouring lanes hold the rest of the token.
template <int COUNT>
DEVICE float inverse_rms(const Octet (&x)[COUNT], float epsilon) {
  float squares[2] = {};
#pragma unroll
  for (int i = 0; i < 8 * COUNT; ++i)
    squares[i % 2] = fmaf(x[i / 8].at[i % 8], x[i / 8].at[i % 8], squares[i % 2]);
  float sum = squares[0] + squares[1];
#pragma unroll
  for (int bit = 1; bit < HEAD_SIZE / 8 / COUNT; bit *= 2)
    sum += __shfl_xor_sync(ALL_LANES, sum, bit);
  return fast_rsqrt(fmaf(sum, 1.f / HEAD_SIZE, epsilon));
}

DEVICE void gate_octet(Octet& x, float scale, Octet half_weight, uint4 raw_gates) {
  const Octet gates = unpack_octet(raw_gates);
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float weight = half_weight.at[i], gate = gates.at[i];
    const float factor = fmaf(fast_tanh(gate / 2), weight, weight);
    x.at[i] *= scale * (NORM == SILU ? factor * gate : factor);
  }
}
