// Carries the state across the pieces of cut sequences: states[i] += states[i - 1] maps[i], in
// order, wherever place i holds a map. A block takes 16 value rows of one head, a warp 16 columns.
#include "params.cuh"

constexpr int ROWS = 16, WARPS = 8, BUFFERS = 3;

struct Shared {
  // A warp's columns of the maps on their way. Rows 2 and 3 of every 4 have their halves swapped,
  // and `carried` has 4 spare columns: both keep an operand's reads in different banks.
  float maps[BUFFERS][WARPS][HEAD_SIZE][16];
  float carried[2][ROWS][HEAD_SIZE + 4];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A TF32 head and what it leaves. Three products of such parts are good to about 21 bits.
struct Split {
  u32 head, rest;
};
DEVICE Split split(float x) {
  const u32 head = __float_as_uint(x) & 0xffffe000;
  return {head, __float_as_uint(x - __uint_as_float(head))};
}

// A warp's two 8-column operands take its even and its odd columns, so that a thread reads pairs
// and ends up with four neighbours, in each of two rows.
DEVICE int my_row(int half) { return 8 * half + lane_index() / 4; }
DEVICE int my_column() { return threadIdx.x / 32 * 16 + lane_index() % 4 * 4; }

DEVICE float4* my_state(const Pieces& p, int place, int half) {
  const int element = (blockIdx.y * ROWS + my_row(half)) * HEAD_SIZE + my_column();
  return reinterpret_cast<float4*>(p.states + p.offset(place, blockIdx.x) + element);
}

// Starts to load the first of the maps that `places` has a bit for, and takes that bit out.
DEVICE void request_map(const Pieces& p, u32& places, float (&to)[HEAD_SIZE][16]) {
  if (places) {
    const int row = lane_index() / 4, column = lane_index() % 4 * 4 ^ (row & 2) * 4;
    const float* from = p.maps + p.offset(__ffs(places) - 1, blockIdx.x) + my_column();
#pragma unroll
    for (int i = 0; i < HEAD_SIZE; i += 8)
      cp_async<16>(shared_address(&to[row + i][column]), from + (row + i) * HEAD_SIZE);
  }
  cp_async_commit();
  places &= places - 1;
}

// state += carried map
DEVICE void add_product(float4 (&state)[2], const float (&carried)[ROWS][HEAD_SIZE + 4],
                        const float (&map)[HEAD_SIZE][16]) {
  const int c = lane_index() % 4, column = lane_index() / 4 * 2 ^ (c & 2) * 4;
  float sums[2][3][4] = {};  // [column parity][product]: six independent chains
#pragma unroll
  for (int step = 0; step < HEAD_SIZE / 8; ++step) {
    const int k = 8 * step + c;
    u32 heads[4], rests[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Split x = split(carried[my_row(i % 2)][k + i / 2 * 4]);
      heads[i] = x.head, rests[i] = x.rest;
    }
    const float2 upper = reinterpret_cast<const float2&>(map[k][column]);
    const float2 lower = reinterpret_cast<const float2&>(map[k + 4][column]);
#pragma unroll
    for (int odd = 0; odd < 2; ++odd) {
      const Split b0 = split(odd ? upper.y : upper.x), b1 = split(odd ? lower.y : lower.x);
      mma<TF32>(sums[odd][0], heads, b0.head, b1.head);
      mma<TF32>(sums[odd][1], heads, b0.rest, b1.rest);
      mma<TF32>(sums[odd][2], rests, b0.head, b1.head);
    }
  }
  const auto total = [&](int odd, int i) {
    return sums[odd][0][i] + (sums[odd][1][i] + sums[odd][2][i]);
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    state[half].x += total(0, 2 * half), state[half].y += total(1, 2 * half);
    state[half].z += total(0, 2 * half + 1), state[half].w += total(1, 2 * half + 1);
  }
}

KERNEL(32 * WARPS, 1) kda_prefill_scan(PARAMS(Pieces) p) {
  Shared& shared = shared_storage<Shared>();
  const int warp = warp_index();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const u32 mapped = __ballot_sync(ALL_LANES, lane_index() < p.places && p.mapped[lane_index()]);
  u32 unrequested = mapped;
  for (int i = 0; i < BUFFERS - 1; ++i) request_map(p, unrequested, shared.maps[i][warp]);

  float4 state[2];
  // The two `carried` buffers take turns, so one barrier a step is enough.
  for (u32 left = mapped, step = 0; left; left &= left - 1, ++step) {
    const int place = __ffs(left) - 1;
    auto& carried = shared.carried[step % 2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (!(mapped >> (place - 1) & 1)) state[half] = *my_state(p, place - 1, half);
      reinterpret_cast<float4&>(carried[my_row(half)][my_column()]) = state[half];
      state[half] = *my_state(p, place, half);
    }
    cp_async_wait<BUFFERS - 2>();
    __syncthreads();
    request_map(p, unrequested, shared.maps[(step + BUFFERS - 1) % BUFFERS][warp]);
    add_product(state, carried, shared.maps[step % BUFFERS][warp]);
#pragma unroll
    for (int half = 0; half < 2; ++half) __stwb(my_state(p, place, half), state[half]);
  }
}
