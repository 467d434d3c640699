// O^T[latent, rows] += V^T P^T. Rows lie on wgmma's N axis, so few heads cost little. V passes
// through registers, where ldmatrix transposes it and E4M3 widens to fp16.
//
// Each warp owns one chunk of the latent, as four 16-value slices of four different wgmmas.
#pragma once

#include "layout.cuh"

// A tile takes PRODUCTS wgmmas, in batches of BATCH. Their A operands go round a ring in registers,
// where a batch's places are refilled once LAG later batches have been issued. 64 rows are short of
// registers, and with SCORE_AHEAD longer batches lose less to the scores' wgmmas between them.
constexpr int SLICES = 4, PRODUCTS = TILE / 16 * SLICES;
constexpr int BATCH = ROWS == 64 ? 1 : SCORE_AHEAD ? 4 : 2, LAG = ROWS == 64 ? 2 : 1;

struct Output {
  Shared& shared;
  const int chunk, lane = lane_index();
  // This lane's line in a load of two groups of tokens by 32 bytes.
  const u32 lane_offset =
      kept(lane / 16 * GROUP_BYTES + chunk / PANEL_CHUNKS * PANEL_BYTES +
           swizzle<PANEL_WIDTH>(lane % 8 * PANEL_WIDTH + chunk % PANEL_CHUNKS * CHUNK_WIDTH +
                                lane / 8 % 2 * 16));
  float out[SLICES][ROWS / 2];
  u32 operands[OPERANDS][4], bytes[2][4];

  DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < SLICES * ROWS / 2; ++i) out[i % SLICES][i / SLICES] = 0;
  }

  // Waits for the warps that wrote what this one will read of the tile.
  DEVICE void sync() const { __syncwarp(); }

  DEVICE void scale_rows(const float* factors) {
#pragma unroll
    for (int j = 0; j < ROWS / 8; ++j) {
      const float2 factor = reinterpret_cast<const float2*>(factors)[4 * j + lane % 4];
#pragma unroll
      for (int i = 0; i < 4 * SLICES; ++i) out[i / 4][4 * j + i % 4] *= i % 2 ? factor.y : factor.x;
    }
  }

  // Reads 32 bytes of 16 tokens, transposed, from the start of a product's slice.
  DEVICE void read(u32 (&words)[4], u32 tile, int product) const {
    const u32 groups = tile + product / SLICES * 2 * GROUP_BYTES;
    ldmatrix_trans(words, groups + (lane_offset ^ product % SLICES * (CHUNK_WIDTH / SLICES)));
  }

  // In E4M3 a read serves two products, and is made one turn ahead. It moves values in pairs, so an
  // operand's rows g and g + 8 stand for values 2g and 2g + 1.
  DEVICE void make_operand(u32 tile, int product) {
    u32(&a)[4] = operands[product % OPERANDS];
    if constexpr (FP8) {
      if (product == 0) read(bytes[0], tile, 0);
      if (product % 2 == 0 && product + 2 < PRODUCTS)
        read(bytes[(product / 2 + 1) % 2], tile, product + 2);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const u32 word = bytes[product / 2 % 2][2 * half + product % 2];
        e4m3_to_f16(__byte_perm(word, 0, 0x3120), a[2 * half], a[2 * half + 1]);
      }
    } else {
      read(a, tile, product);
    }
    pin(a);
  }

  DEVICE void add_tile(Ring ring) {
    const u32 tile = shared_address(shared.tiles[ring.stage]);
    const u64 weights =
        opaque(matrix_descriptor<WEIGHT_WIDTH>(shared_address(shared.weights[ring.stage])));
#pragma unroll
    for (int product = 0; product < OPERANDS; ++product) make_operand(tile, product);
    shared.weighed[ring.stage].wait(ring.parity);
    // The shift drops the bytes of softmax warps that have no rows.
    if (shared.must_rescale[ring.stage] << (32 - ROWS / 2)) scale_rows(shared.rescales[ring.stage]);
#pragma unroll
    for (auto& slice : out) pin(slice);
#pragma unroll
    for (int first = 0; first < PRODUCTS; first += BATCH) {
      wgmma_fence();
#pragma unroll
      for (int i = first; i < first + BATCH; ++i)
        wgmma_rs<WEIGHT_TYPE>(out[i % SLICES], operands[i % OPERANDS],
                              advance(weights, i / SLICES * 32));
      wgmma_commit();
      const int refill = first - LAG * BATCH + OPERANDS;
      if (refill < OPERANDS || refill >= PRODUCTS) continue;
      wgmma_wait<LAG>();
#pragma unroll
      for (int i = refill; i < refill + BATCH; ++i) make_operand(tile, i);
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

  // Calls write(row, vector's index, vector) for what this thread holds.
  template <class Write>
  DEVICE void for_each_vector(Write write) const {
    const int g = lane / 4, vector = 8 * chunk + (FP8 ? g : g / 2 + g % 2 * 4);
#pragma unroll
    for (int j = 0; j < ROWS / 4; ++j) {
      Vector v;
      gather(v, j / 2 * 4 + j % 2);
      write(lane % 4 * 2 + j / 2 * 8 + j % 2, vector, v);
    }
  }
};
