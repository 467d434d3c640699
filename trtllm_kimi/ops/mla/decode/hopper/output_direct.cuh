// O[rows, latent] += P V for 64 bf16 rows, which leave no registers for operands. wgmma reads both
// from shared memory. Each warpgroup owns half of the latent, and each warp 16 rows of that.
#pragma once

#include "layout.cuh"

struct Output {
  static constexpr int PARTS = 2, PART_CHUNKS = 2;  // a wgmma's columns

  Shared& shared;
  const int warp, lane = lane_index();
  float out[PARTS][PART_CHUNKS * 32];

  DEVICE int first_chunk() const { return warp / 4 * PARTS * PART_CHUNKS; }
  DEVICE int row(int half) const { return warp % 4 * 16 + 8 * half + lane / 4; }

  DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < PARTS * PART_CHUNKS * 32; ++i) out[i % PARTS][i / PARTS] = 0;
  }

  // Waits for the warps that wrote what this one will read of the tile.
  DEVICE void sync() const { named_barrier(VALUE_BARRIERS + warp / 4, 128); }

  DEVICE void scale_rows(const float* factors) {
    const float low = factors[row(0)], high = factors[row(1)];
#pragma unroll
    for (int i = 0; i < PARTS * PART_CHUNKS * 32; ++i)
      out[i % PARTS][i / PARTS] *= i / PARTS & 2 ? high : low;
  }

  DEVICE void add_tile(Ring ring) {
    const u32 tile = shared_address(shared.tiles[ring.stage]) + first_chunk() * PANEL_BYTES;
    const u64 values = opaque(matrix_descriptor<PANEL_WIDTH>(tile, GROUP_BYTES, PANEL_BYTES));
    const u64 weights =
        opaque(matrix_descriptor<WEIGHT_WIDTH>(shared_address(shared.weights[ring.stage])));
    shared.weighed[ring.stage].wait(ring.parity);
    if (shared.must_rescale[ring.stage] >> warp % 4 * 8 & 1)
      scale_rows(shared.rescales[ring.stage]);
#pragma unroll
    for (auto& part : out) pin(part);
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < TILE / 16 * PARTS; ++i) {
      const u32 offset = i / PARTS * 2 * GROUP_BYTES + i % PARTS * PART_CHUNKS * PANEL_BYTES;
      wgmma_ss<BF16, MN_MAJOR>(out[i % PARTS], advance(weights, i / PARTS * 32),
                               advance(values, offset));
    }
    wgmma_commit();
    wgmma_wait<0>();
#pragma unroll
    for (auto& part : out) pin(part);
  }

  // Calls write(row, vector's index, vector) for what this thread holds.
  template <class Write>
  DEVICE void for_each_vector(Write write) const {
#pragma unroll
    for (int i = 0; i < 4 * PARTS * PART_CHUNKS; ++i) {
      const int chunk = i / 4, odd = i / 2 % 2, half = i % 2;
      const float* from = out[chunk / PART_CHUNKS] + chunk % PART_CHUNKS * 32 + 4 * odd + 2 * half;
      Vector v;
#pragma unroll
      for (int j = 0; j < 8; ++j) v[j] = from[j / 2 * 8 + j % 2];
      write(row(half), 8 * (first_chunk() + chunk) + 4 * odd + lane % 4, v);
    }
  }
};
