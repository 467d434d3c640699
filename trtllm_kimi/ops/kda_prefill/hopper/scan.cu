// Carries the state across the pieces of cut sequences: states[i] += states[i - 1] maps[i], in
// order, wherever place i holds a map. A block takes 16 value rows of one head, a warp 16 columns.
#include "params.cuh"

constexpr int ROWS = 16;

// The 4 spare columns keep an A operand's reads in different banks.
struct Carried {
  float at[ROWS][HEAD_SIZE + 4];
};

// A TF32 head and what it leaves. Three products of such parts are good to about 21 bits.
struct Split {
  u32 head, rest;
};
DEVICE Split split(float x) {
  const u32 head = __float_as_uint(x) & 0xffffe000;
  return {head, __float_as_uint(x - __uint_as_float(head))};
}

// A thread's share of one place. The warp's two 8-column operands take the even and the odd
// columns, so that a thread reads pairs and ends up with four neighbours.
struct Share {
  float2 map[32];    // rows 4i + c, columns 16 * warp + 2g and the next
  float4 offset[2];  // rows g and g + 8, from column 16 * warp + 4c
};

DEVICE int my_row(int half) { return 8 * half + lane_index() / 4; }
DEVICE int my_column() { return threadIdx.x / 32 * 16 + lane_index() % 4 * 4; }

DEVICE float4& my_state(const Pieces& p, int place, int half) {
  const int element = (blockIdx.y * ROWS + my_row(half)) * HEAD_SIZE + my_column();
  return *reinterpret_cast<float4*>(p.states + p.offset(place, blockIdx.x) + element);
}

DEVICE void load_share(const Pieces& p, int place, Share& share) {
  const int element = lane_index() % 4 * HEAD_SIZE + threadIdx.x / 32 * 16 + lane_index() / 4 * 2;
  const float* map = p.maps + p.offset(place, blockIdx.x) + element;
#pragma unroll
  for (int i = 0; i < 32; ++i) share.map[i] = *reinterpret_cast<const float2*>(map + 4 * i * HEAD_SIZE);
#pragma unroll
  for (int half = 0; half < 2; ++half) share.offset[half] = my_state(p, place, half);
}

DEVICE void apply_share(const Share& share, const Carried& carried, float4 (&state)[2]) {
  float sums[2][3][4] = {};  // [column parity][product]: six independent chains
#pragma unroll
  for (int step = 0; step < 16; ++step) {
    u32 heads[4], rests[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Split x = split(carried.at[my_row(i % 2)][8 * step + i / 2 * 4 + lane_index() % 4]);
      heads[i] = x.head, rests[i] = x.rest;
    }
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const float2 upper = share.map[2 * step], lower = share.map[2 * step + 1];
      const Split b0 = split(odd ? upper.y : upper.x), b1 = split(odd ? lower.y : lower.x);
      mma<TF32>(sums[odd][0], heads, b0.head, b1.head);
      mma<TF32>(sums[odd][1], heads, b0.rest, b1.rest);
      mma<TF32>(sums[odd][2], rests, b0.head, b1.head);
    }
  }
  const auto total = [&](int odd, int i) { return sums[odd][0][i] + (sums[odd][1][i] + sums[odd][2][i]); };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float4 b = share.offset[half];
    state[half] = {b.x + total(0, 2 * half), b.y + total(1, 2 * half), b.z + total(0, 2 * half + 1),
                   b.w + total(1, 2 * half + 1)};
  }
}

KERNEL(256, 1) kda_prefill_scan(PARAMS(Pieces) p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  u32 left = __ballot_sync(ALL_LANES, lane_index() < p.places && p.mapped[lane_index()]);
  if (!left) return;
  const u32 mapped = left;
  float4 state[2];
  // Shares and buffers take turns: the next place loads meanwhile, and one barrier a step is enough.
  const auto step = [&](const Share& share, Share& next, Carried& carried) {
    const int place = __ffs(left) - 1;
    left &= left - 1;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!(mapped >> (place - 1) & 1)) state[half] = my_state(p, place - 1, half);
      *reinterpret_cast<float4*>(&carried.at[my_row(half)][my_column()]) = state[half];
    }
    if (left) load_share(p, __ffs(left) - 1, next);
    __syncthreads();
    apply_share(share, carried, state);
#pragma unroll
    for (int half = 0; half < 2; ++half) my_state(p, place, half) = state[half];
  };
  Carried(&carried)[2] = shared_storage<Carried[2]>();
  Share even, odd;
  load_share(p, __ffs(left) - 1, even);
  while (left) {
    step(even, odd, carried[0]);
    if (left) step(odd, even, carried[1]);
  }
}
