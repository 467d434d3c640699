// The two value warpgroups: O^T[latent, rows] += V^T P^T. Rows lie on wgmma's N axis, so few heads
// cost little. V passes through registers, where ldmatrix transposes it and E4M3 widens to fp16.
//
// Each warp owns one chunk of the latent, as four 16-value slices of four different wgmmas.
#pragma once

#include "schedule.cuh"

#ifndef X_BATCH
#define X_BATCH (FP8 ? 4 : 2)
#endif
constexpr int SLICES = 4, BATCH_SLICES = X_BATCH;  // bf16 has no registers for more
constexpr int BATCHES = X_SKIP & 2 ? SLICES / BATCH_SLICES : TILE / 16 * SLICES / BATCH_SLICES;

struct Values {
  const Call& call;
  Shared& shared;
  const int chunk, lane = lane_index();
  // This lane's line in a load of two groups of tokens by 32 bytes.
  const u32 lane_offset = lane / 16 * GROUP_BYTES + chunk * CHUNK_BYTES +
                          swizzle<CHUNK_WIDTH>(lane % 8 * CHUNK_WIDTH + lane / 8 % 2 * 16);
  Ring ring;
  float out[SLICES][ROWS / 2];

  DEVICE void run() {
    const Share share = shared.share;
    for (int item = share.first_item; item <= share.last_item; ++item) sum({call, share, item});
  }

  DEVICE void await_weights() { shared.weighed[ring.stage].wait(ring.parity); }

  DEVICE void free_stage() {
    __syncwarp();
    if (CLUSTER == 1 && lane == 0) shared.freed[ring.stage].arrive();
    if (CLUSTER > 1 && lane < CLUSTER) shared.freed[ring.stage].arrive_at(lane);
    ring.advance();
  }

  DEVICE void sum(const Piece& piece) {
#pragma unroll
    for (int i = 0; i < SLICES * ROWS / 2; ++i) out[i % SLICES][i / SLICES] = 0;
    for (int i = 0; i < QUERY_STAGES; ++i) await_weights(), free_stage();
    for (int left = piece.end - piece.begin; left > 0; --left) {
      await_weights();
      TICK(call, piece.end - piece.begin - left, 4 + threadIdx.x / 128 * 2);
      add_tile();
      TICK(call, piece.end - piece.begin - left, 5 + threadIdx.x / 128 * 2);
      if (left == 1) scale_rows(shared.normalisers[ring.stage]);
      free_stage();
    }
    STAMP(call, threadIdx.x == 0, 4);
    store(piece);
    STAMP(call, threadIdx.x == 0, 5);
  }

  DEVICE void scale_rows(const float* factors) {
#pragma unroll
    for (int j = 0; j < ROWS / 8; ++j) {
      const float2 factor = reinterpret_cast<const float2*>(factors)[4 * j + lane % 4];
#pragma unroll
      for (int i = 0; i < 4 * SLICES; ++i) out[i / 4][4 * j + i % 4] *= i % 2 ? factor.y : factor.x;
    }
  }

  // Reads a batch's A operands: 16 tokens of BATCH_SLICES slices. A transposed E4M3 load moves pairs
  // of values, so there an operand's rows g and g + 8 stand for values 2g and 2g + 1.
  DEVICE void load_values(u32 (&a)[BATCH_SLICES][4], int batch) const {
    const int step = batch * BATCH_SLICES / SLICES, first = batch * BATCH_SLICES % SLICES;
    const u32 base = shared_address(shared.tiles[ring.stage]) + 2 * step * GROUP_BYTES;
#pragma unroll
    for (int i = 0; i < BATCH_SLICES; i += FP8 ? 2 : 1) {
      const u32 address = base + (lane_offset ^ (first + i) * (CHUNK_WIDTH / SLICES));
      if constexpr (FP8) {
        u32 bytes[4];
        ldmatrix_trans(bytes, address);
#pragma unroll
        for (int m = 0; m < 4; ++m) {
          u32* pair = a[i + m % 2] + m / 2 * 2;
          e4m3_to_f16(__byte_perm(bytes[m], 0, 0x3120), pair[0], pair[1]);
        }
      } else {
        ldmatrix_trans(a[i], address);
      }
    }
  }

  // One batch of wgmmas runs while the next one's operands are read.
  DEVICE void add_tile() {
    const u64 weights = matrix_descriptor<WEIGHT_WIDTH>(shared_address(shared.weights[ring.stage]));
    const bool must_rescale = shared.must_rescale[ring.stage] << (32 - ROWS / 2);
    u32 a[2][BATCH_SLICES][4];
    load_values(a[0], 0);
    if (must_rescale) scale_rows(shared.rescales[ring.stage]);
#pragma unroll
    for (auto& slice : out) pin(slice);
#pragma unroll
    for (int batch = 0; batch < BATCHES; ++batch) {
      const int step = batch * BATCH_SLICES / SLICES, first = batch * BATCH_SLICES % SLICES;
#pragma unroll
      for (auto& operand : a[batch % 2]) pin(operand);
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < BATCH_SLICES; ++i)
        wgmma_rs<WEIGHT_TYPE>(out[first + i], a[batch % 2][i], advance(weights, 32 * step));
      wgmma_commit();
      if (batch + 1 == BATCHES) break;
      wgmma_wait<1>();
      load_values(a[(batch + 1) % 2], batch + 1);
    }
    wgmma_wait<0>();
#pragma unroll
    for (auto& slice : out) pin(slice);
  }

  // Collects the vector of the row in accumulators i and i + 2. In bf16 those are 8 values apart,
  // so neighbouring lanes trade one for the other's.
  DEVICE void gather(Vector& v, int i) const {
#pragma unroll
    for (int slice = 0; slice < SLICES; ++slice) {
      float low = out[slice][i], high = out[slice][i + 2];
      if constexpr (!FP8) {
        const float traded = __shfl_xor_sync(ALL_LANES, lane & 4 ? low : high, 4);
        low = lane & 4 ? traded : low, high = lane & 4 ? high : traded;
      }
      v[2 * slice] = low, v[2 * slice + 1] = high;
    }
  }

  DEVICE void store(const Piece& piece) const {
    const int g = lane / 4, vector = 8 * chunk + (FP8 ? g : g / 2 + g % 2 * 4);
    const int first_row = cluster_rank() * ROWS + lane % 4 * 2, rows = call.rows_of(piece.item);
    const auto for_each_row = [&](auto write) {
#pragma unroll
      for (int j = 0; j < ROWS / 4; ++j) {
        Vector v;
        gather(v, j / 2 * 4 + j % 2);
        if (const int row = first_row + j / 2 * 8 + j % 2; row < rows) write(row, v);
      }
    };
    if (piece.is_whole()) {
      u32* output = call.output_of(piece.item);
      for_each_row([&](int row, const Vector& v) { store_output(output, row, vector, v); });
    } else {
      Slot& slot = piece.slot(call);
      for_each_row([&](int row, const Vector& v) { slot.partials[row][vector].pack(v); });
    }
  }
};
