// From `g` to each token's log2 decay, in the form that the matrix unit sums.
#pragma once
#include "stage.cuh"

// Log2 decays are fp16, times DECAY_UNIT: 11 bits from 2e-7 a token up. They are summed in fp32 by
// matrices of 1 / DECAY_UNIT. Below LEAST_DECAY a factor is zero in fp32 in any case.
constexpr float DECAY_UNIT = 256, LEAST_DECAY = -160;
constexpr u32 F16_INVERSE_UNIT = 0x1c00;

constexpr bool GATE_IS_RAW = GATE == RAW_BOUNDED || GATE == RAW_SOFTPLUS;
// A pair of bf16 that give no decay: the lowest finite raw gate, or a log decay of zero.
constexpr u32 NO_DECAY = GATE_IS_RAW ? 0xff7fff7f : 0;

DEVICE u32 pack_decays(float low, float high) {
  constexpr float least = LEAST_DECAY * DECAY_UNIT;
  if constexpr (ANY_DECAY) return pack_f16(fmaxf(low, least), fmaxf(high, least));
  return pack_f16(low, high);
}

// Both raw gates start from 2^t, with t = slope * (g + dt_bias).
DEVICE float gate_slope(float rate) { return GATE == RAW_BOUNDED ? -LOG2E * rate : LOG2E; }

// By the 128 threads `channel`.
DEVICE void load_gate_constants(const Params& p, Shared& shared, int head, int channel) {
  if constexpr (!GATE_IS_RAW) return;
  const float rate = fast_exp2(LOG2E * p.a_log[head]);
  const float bias =
      p.dt_bias.data ? p.dt_bias[GATE_PER_HEAD ? head : head * HEAD_SIZE + channel] : 0.f;
  float2& pair = shared.gate_bias[channel / 16][channel % 8];
  (channel & 8 ? pair.y : pair.x) = gate_slope(rate) * bias;
  if (channel == 0) shared.gate_rate = rate;
}

struct GateFunction {
  float slope, factor;

  // A bound of 0 is moved just below it, because 0 * infinity must not arise in activate().
  DEVICE GateFunction(const Params& p, float rate)
      : slope(gate_slope(rate)),
        factor(GATE == RAW_BOUNDED ? 1 / fminf(p.lower_bound * LOG2E * DECAY_UNIT, -1e-30f)
                                   : -rate * DECAY_UNIT) {}

  // tanh.approx would save an instruction, but its absolute error exceeds a slow channel's decay.
  DEVICE float activate(float raw, float bias) const {
    if constexpr (GATE == LOG_DECAY) return raw * (LOG2E * DECAY_UNIT);
    const float t = fmaf(raw, slope, bias);
    if constexpr (GATE == RAW_BOUNDED) return fast_rcp(fmaf(fast_exp2(t), factor, factor));
    const float e = fast_exp2(-fabsf(t));
    const float log1p = e < 1.f / 64 ? e * fmaf(e, -LOG2E / 2, LOG2E) : fast_log2(1 + e);
    return factor * (fmaxf(t, 0.f) + log1p);
  }

  // Two tokens of one channel, as the GATES tile holds them.
  DEVICE u32 operator()(u32 pair, float bias) const {
    if constexpr (GATE == LOG_DECAY_FP32) return pair;
    const float2 raw = unpack_bf16(pair);
    return pack_decays(activate(raw.x, bias), activate(raw.y, bias));
  }
};
