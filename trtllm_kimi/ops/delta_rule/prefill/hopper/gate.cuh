// From `g` to each token's log2 decay, in the form that the matrix unit sums.
#pragma once
#include "stage.cuh"

// Log2 decays are fp16, times DECAY_UNIT: 11 bits from 2e-7 a token up. They are summed in fp32 by
// matrices of 1 / DECAY_UNIT. Where fp16 ends, at -256, a factor is zero in fp32 in any case.
constexpr float DECAY_UNIT = 256;
constexpr u32 F16_INVERSE_UNIT = 0x1c00;

constexpr bool GATE_IS_RAW = GATE == RAW_BOUNDED || GATE == RAW_SOFTPLUS;
// A pair of bf16 that give no decay: a raw gate of minus infinity, or a log decay of zero.
constexpr u32 NO_DECAY = GATE_IS_RAW ? 0xff80ff80 : 0;

DEVICE u32 pack_decays(float low, float high) {
  return ANY_DECAY ? pack_finite_f16(low, high) : pack_f16(low, high);
}

// Unlike fminf and fmaxf, this keeps a NaN.
DEVICE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

// Both raw gates start from 2^t, with t = slope * (g + dt_bias).
DEVICE float gate_slope(float rate) { return GATE == RAW_BOUNDED ? -LOG2E * rate : LOG2E; }

// By the 128 threads `channel`.
DEVICE void load_gate_constants(const Params& p, Shared& shared, int head, int channel) {
  if constexpr (!GATE_IS_RAW) return;
  // With a rate that is neither zero nor infinite and a finite bias, NO_DECAY holds for any head.
  const float rate = fast_exp2(clamp(LOG2E * p.a_log[head], -120, 116));
  const float bias =
      p.dt_bias.data ? p.dt_bias[GATE_PER_HEAD ? head : head * HEAD_SIZE + channel] : 0.f;
  float2& pair = shared.gate_bias[channel / 16][channel % 8];
  (channel & 8 ? pair.y : pair.x) = clamp(gate_slope(rate) * bias, -3e38f, 3e38f);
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
    // log2(1 + e) / e, within 6e-5 of itself on [0, 1]. A logarithm would lose a small e.
    const float e = fast_exp2(-fabsf(t));
    const float tail = fmaf(fmaf(0.05965523f, e, -0.22712877f), e, 0.44190662f);
    const float ratio = fmaf(fmaf(tail, e, -0.71698981f), e, 1.44261341f);
    return factor * fmaf(e, ratio, fmaxf(t, 0.f));
  }

  // Two tokens of one channel, as the GATES tile holds them.
  DEVICE u32 operator()(u32 pair, float bias) const {
    if constexpr (GATE == LOG_DECAY_FP32) return pair;
    const float2 raw = unpack_bf16(pair);
    return pack_decays(activate(raw.x, bias), activate(raw.y, bias));
  }
};
