// From raw projections to tokens that are ready for the recurrence.
// Thread c takes channel c of every vector.
#pragma once

#include <layout.cuh>

DEVICE float fast_exp(float x) { return fast_exp2(x * 1.44269504f); }
DEVICE float sigmoid(float x) { return fast_rcp(1.f + fast_exp(-x)); }

// The two series keep a slow channel's decay exact to the last place: errors in it compound.
DEVICE float softplus(float x) {
  const float e = fast_exp(-fabsf(x));
  const float series = e * (1.f - e * (0.5f - e * (1.f / 3.f - e * 0.25f)));
  return fmaxf(x, 0.f) + (e < 0.03f ? series : fast_log2(1.f + e) * 0.69314718f);
}
DEVICE float decay_of(const Step& p, float g, float rate) {
  if (p.A_log) g = p.bounded ? p.lower_bound * sigmoid(rate * g) : -rate * softplus(g);
  return fabsf(g) < 0.01f ? 1.f + g * (1.f + g * (0.5f + g * (1.f / 6.f))) : fast_exp(g);
}

// An infinite rate would make NaN of a gate of zero.
DEVICE float rate_of(float A_log) { return fast_exp(A_log > 88.f ? 88.f : A_log); }

DEVICE float inverse_norm(const Step& p, float squares) {
  const float factor = fast_rsqrt(squares + 1e-6f);
  return p.l2_norm ? factor : 1.f;
}

// Of a head's outputs, which a warp holds.
DEVICE float inverse_rms(const Step& p, float4 x) {
  return fast_rsqrt(sum_lanes<1, 32>(dot(x, x)) * (1.f / SIZE) + p.norm_eps);
}

// Reads a column of the request's tokens.
template <class T>
DEVICE void load_column(const Place& at, const Rows<T>& x, int column, T* to) {
  const T* from = x[at.token(0)] + column;
#pragma unroll
  for (int t = 0; t < TOKENS; ++t, from += x.pitch) to[t] = t < at.count ? *from : T();
}

DEVICE int conv_channels(const Step& p) { return (p.group + 2) * p.key_heads * SIZE; }

// One channel of q, k or v: its window after the accepted tokens, and then the new raw inputs.
struct Channel {
  u16 history[HISTORY + TOKENS];
  Taps taps;
  int index;  // among the convolution's channels

  DEVICE void load(const Step& p, const Place& at, const Rows<u16>& x, int column, int section) {
    index = section + column;
    load_column(at, x, column, history + HISTORY);
    if constexpr (CONV) taps = p.taps[index];
  }

  DEVICE float activated(int t) const {
    if constexpr (!CONV) return widen(history[HISTORY + t]);
    float sum = widen(history[t]) * widen(taps.by_age[0]);
#pragma unroll
    for (int age = 1; age <= HISTORY; ++age)
      sum = fmaf(widen(history[t + age]), widen(taps.by_age[age]), sum);
    return sum * sigmoid(sum);
  }

  // Decode shifts the window past its token. Verify only commits, and records its tokens.
  DEVICE void store(const Step& p, const Place& at) const {
    u16* const inputs = p.conv_inputs[at.record_row];
    if (!VERIFY || at.accepted) {
      // Spelled unlike the loads' addresses, or ptxas would keep all nine and spill.
      u16* to = p.windows[at.slot] + u64(index) * p.channel_pitch;
#pragma unroll
      for (int age = 0; age < HISTORY; ++age, to += p.age_pitch) *to = history[age + !VERIFY];
    }
#pragma unroll
    for (int t = 0; t < CAPACITY; ++t)
      if (t < at.count) inputs[u32(t * conv_channels(p) + index)] = history[HISTORY + t];
  }
};

// A channel of a token. q and k are not normalised.
struct Token {
  float q, k, v, decay, out_factor;
};

// Its steps are kept apart: the constructor's loads need no slot, all loads are in flight together,
// and no store precedes the cluster's barrier.
struct Preamble {
  Channel q, k, v;
  Float<G_TYPE> g[TOKENS];
  Float<OUTPUT_GATE_TYPE> output_gate[TOKENS];
  Float<BETA_TYPE> beta = {};
  Float<A_LOG_TYPE> A_log = {};
  Float<DT_BIAS_TYPE> dt_bias = {};
  Float<NORM_WEIGHT_TYPE> norm_weight;

  DEVICE Preamble(const Step& p, const Place& at) {
    const int c = threadIdx.x, keys = p.key_heads * SIZE;
    const int key = at.key_head * SIZE + c, value = at.head * SIZE + c;
    const int gate = p.gate_per_head ? at.head : value;
    q.load(p, at, p.q, key, 0);
    k.load(p, at, p.k, key, keys);
    v.load(p, at, p.v, value, 2 * keys);
    load_column(at, p.g, gate, g);
    if constexpr (NORM) load_column(at, p.output_gate, value, output_gate);
    if (at.count) beta = p.beta[at.token(min(c, at.count - 1))][at.head];
    if (p.A_log) A_log = p.A_log[at.head];
    if (p.dt_bias) dt_bias = p.dt_bias[gate];
    if constexpr (NORM) norm_weight = p.norm_weight[c];
  }

  // Each entry is a later one of the stored window, or an accepted token's input.
  DEVICE void load_windows(const Step& p, const Place& at) {
    if constexpr (!CONV) return;
    const u16 *windows = p.windows[at.slot], *inputs = p.conv_inputs[at.record_row];
#pragma unroll
    for (int age = 0; age < HISTORY; ++age) {
      const int i = at.accepted + age;
      const u16* from = i < HISTORY ? windows : inputs;
      const u32 start = i < HISTORY ? i * p.age_pitch : (i - HISTORY) * conv_channels(p);
      const u32 step = i < HISTORY ? p.channel_pitch : 1;
      q.history[age] = from[start + q.index * step];
      k.history[age] = from[start + k.index * step];
      v.history[age] = from[start + v.index * step];
    }
  }

  DEVICE Token token(const Step& p, int t) const {
    const float decay = decay_of(p, widen(g[t]) + widen(dt_bias), rate_of(widen(A_log)));
    Token x = {q.activated(t), k.activated(t), v.activated(t), decay};
    if constexpr (NORM) {
      const float gate = widen(output_gate[t]);
      x.out_factor = widen(norm_weight) * sigmoid(gate) * (p.silu_gate ? gate : 1.f);
    }
    return x;
  }

  // Thread t has that of token t.
  DEVICE float write_strength(const Step& p) const {
    return p.beta_sigmoid ? sigmoid(widen(beta)) : widen(beta);
  }

  DEVICE void store(const Step& p, const Place& at) const {
    if (!CONV || !at.owns(threadIdx.x)) return;
    v.store(p, at);
    if (at.member == 0 && !p.keys_apart) q.store(p, at), k.store(p, at);
  }
};

// Follows a step in which more heads read a key head than a cluster has blocks. A block is a key
// head, and stores what those heads could not while others were still reading it.
KERNEL(SIZE, 1) kda_store_keys(PARAMS(Step) p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Place at(p);
  Preamble preamble(p, at);
  if (!CONV || !at.find_rows(p)) return;
  preamble.load_windows(p, at);
  preamble.q.store(p, at), preamble.k.store(p, at);
}
