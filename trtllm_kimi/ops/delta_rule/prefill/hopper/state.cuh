// One head's fp32 state [V, K] in two warpgroups' accumulators, and its ways in and out.
#pragma once
#include "task.cuh"

// Hides where a value came from, so that the compiler computes it here: not earlier, and not again.
DEVICE u32 opaque(u32 x) { return __shfl_sync(ALL_LANES, x, lane_index()); }

// Where a token's or channel's factor lies for the thread whose accumulator has it as a column.
DEVICE constexpr int column_owner(int column) { return column % 8 / 2; }
DEVICE constexpr int column_rank(int column) { return column / 8 * 2 + column % 2; }

// Of the factors for a thread's four columns among 16, the one for accumulator entry `i`.
DEVICE float factor_for(int i, float4 four) {
  return i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
}

// An accumulator's row is spread over instructions in runs of 32 bytes, which memory takes slowly.
// So a warp passes its part through shared memory, in 8 patches of 8 rows by 32 columns.
struct Relay {
  static constexpr int BYTES = 1024;
  u32 base, warp, lane;

  // These addresses must not be formed early and held through the recurrence.
  DEVICE Relay(u8 (*room)[BYTES]) {
    const u32 thread = opaque(threadIdx.x);
    warp = thread / 32, lane = thread % 32, base = shared_address(room[warp]);
  }
  // With __syncwarp, the compiler stops treating the recurrence's loop as uniform.
  DEVICE void sync() const { warp_barrier(1 + warp); }
  // Where a thread's two accumulator entries for 8 of the columns lie.
  DEVICE u32 pair(int octet) const {
    return base + lane / 4 * 128 + (octet ^ lane / 4 % 4) * 32 + lane % 4 * 8;
  }
  // Where the four neighbours lie that it moves to or from the pool, for 4 of the rows.
  DEVICE u32 quad(int half) const { return base + half * 512 + (lane * 16 ^ lane / 8 * 32); }
  // The state's first element for quad 0 of patch 0, and the step from there to the others.
  DEVICE int first_element() const { return (warp * 16 + lane / 8) * HEAD_SIZE + lane % 8 * 4; }
  static DEVICE constexpr int element(int patch, int half) {
    return (patch % 2 * 8 + half * 4) * HEAD_SIZE + patch / 2 * 32;
  }
  static DEVICE constexpr int entry(int patch, int octet) {
    return patch / 2 * 16 + octet * 4 + patch % 2 * 2;
  }
};

// It is held at 2^-FRAME of its value.
template <int FRAME>
struct State {
  static constexpr float FRAME_SCALE = float(u64(1) << FRAME);
  float at[64];  // [4j + 2h + e]: row 16 * warp + 8h + g, column 8j + 2c + e

  DEVICE float get(int i) const { return at[i] * FRAME_SCALE; }
  DEVICE void set(int i, float x, float y) { at[i] = x / FRAME_SCALE, at[i + 1] = y / FRAME_SCALE; }

  DEVICE void decay(const float4 (&by)[8]) {
#pragma unroll
    for (int i = 0; i < 64; ++i) at[i] *= factor_for(i, by[i / 8]);
  }

  // As A operands.
  DEVICE void round(u32 (&to)[8][4]) const {
#pragma unroll
    for (int i = 0; i < 32; ++i) to[i / 4][i % 4] = pack_bf16(at[2 * i], at[2 * i + 1]);
#pragma unroll
    for (int step = 0; step < 8; ++step) pin(to[step]);
  }

  // A thread holds two entries of the diagonal, at[i] and at[i + 6], or none: then this is -1.
  static DEVICE int diagonal_entry() {
    const int g = lane_index() / 4;
    return lane_index() % 4 == column_owner(g) ? int(threadIdx.x / 32 * 8) + g % 2 : -1;
  }

  static DEVICE bool is_diagonal(int i, int entry) {
    return (i % 8 < 2 && i == entry) || (i % 8 >= 6 && i - 6 == entry);
  }

  DEVICE void clear(bool to_identity) {
    const int one = to_identity ? diagonal_entry() : -1;
#pragma unroll
    for (int i = 0; i < 64; ++i) at[i] = is_diagonal(i, one) ? 1 / FRAME_SCALE : 0.f;
  }

  DEVICE void load(Reals slot, Relay relay) {
    const void* first = (slot + relay.first_element()).data;
    float4 quads[16];
    if (slot.is_bf16()) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const uint2 x = __ldcg(static_cast<const uint2*>(first) + Relay::element(i / 2, i % 2) / 4);
        const float2 low = unpack_bf16(x.x), high = unpack_bf16(x.y);
        quads[i] = {low.x, low.y, high.x, high.y};
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i)
        quads[i] = __ldcg(static_cast<const float4*>(first) + Relay::element(i / 2, i % 2) / 4);
    }
#pragma unroll
    for (int patch = 0; patch < 8; ++patch) {
      store_shared(relay.quad(0), quads[2 * patch]);
      store_shared(relay.quad(1), quads[2 * patch + 1]);
      relay.sync();
#pragma unroll
      for (int octet = 0; octet < 4; ++octet) {
        const float2 x = load_shared<float2>(relay.pair(octet));
        set(Relay::entry(patch, octet), x.x, x.y);
      }
      relay.sync();
    }
  }

  DEVICE void store(Reals slot, Relay relay) const {
    void* first = (slot + relay.first_element()).data;
#pragma unroll
    for (int patch = 0; patch < 8; ++patch) {
#pragma unroll
      for (int octet = 0; octet < 4; ++octet) {
        const int i = Relay::entry(patch, octet);
        store_shared(relay.pair(octet), float2{get(i), get(i + 1)});
      }
      relay.sync();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float4 x = load_shared<float4>(relay.quad(half));
        const int quad = Relay::element(patch, half) / 4;
        if (slot.is_bf16())
          __stwb(static_cast<uint2*>(first) + quad, {pack_bf16(x.x, x.y), pack_bf16(x.z, x.w)});
        else
          __stwb(static_cast<float4*>(first) + quad, x);
      }
      relay.sync();
    }
  }

  DEVICE void load(const Piece& piece) {
    const float4* first = &piece.state[threadIdx.x / 32][0][lane_index()];
#pragma unroll
    for (int i = 0; i < 16; ++i) {
      const float4 x = __ldcg(first + 32 * i);
      set(4 * i, x.x, x.y), set(4 * i + 2, x.z, x.w);
    }
  }

  DEVICE void store(Piece& piece) const {
    float4* first = &piece.state[threadIdx.x / 32][0][lane_index()];
#pragma unroll
    for (int i = 0; i < 64; i += 4)
      __stwb(first + 8 * i, {get(i), get(i + 1), get(i + 2), get(i + 3)});
  }

  DEVICE void store_as_map(Piece& piece) const {
    u32* first = &piece.map[threadIdx.x / 32][0][lane_index()];
    const int entry = diagonal_entry();
    const auto off_diagonal = [&](int i) { return is_diagonal(i, entry) ? 0.f : get(i); };
#pragma unroll
    for (int i = 0; i < 64; i += 2)
      __stwb(first + 16 * i, pack_bf16(off_diagonal(i), off_diagonal(i + 1)));
    float* diagonal = piece.diagonal + (threadIdx.x / 32 * 16 + lane_index() / 4);
#pragma unroll
    for (int i = 0; i < 64; ++i)
      if (i % 8 < 2 && i == entry) __stwb(diagonal, get(i)), __stwb(diagonal + 8, get(i + 6));
  }
};
