// Merges the pieces of cut items. An item in n pieces has n slots, and the blocks of each slot
// produce one n-th of its output. So each reads one slot's worth, however uneven the lengths are.
#pragma once

#include "softmax.cuh"

constexpr int MERGE_THREADS = 256, LOADS_IN_FLIGHT = FP8 ? 6 : 3;

// A weighted mean of vectors, with weights given by their log2.
struct Mean {
  Vector sum = {};
  float reference = -3e38f, weight = 0;

  DEVICE void raise_reference(float to) {
    const float rescale = fast_exp2(reference - to);
    reference = to, weight *= rescale;
#pragma unroll
    for (float& value : sum) value *= rescale;
  }

  // Adds pieces first, first + step and so on, up to LOADS_IN_FLIGHT of them.
  DEVICE void add(const Call& call, const Cut& cut, int row, int vector, int first, int step) {
    Partial partials[LOADS_IN_FLIGHT] = {};
    float log_sums[LOADS_IN_FLIGHT], top = reference;
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const int piece = first + i * step;
      const Slot& slot = call.slots[slot_index(cut.first_worker + piece, piece == 0)];
      log_sums[i] = minus_infinity();
      if (piece < cut.pieces) partials[i] = slot.partials[row][vector], log_sums[i] = slot.log_sums[row];
    }
#pragma unroll
    for (float log_sum : log_sums) top = fmaxf(top, log_sum);
    raise_reference(top);
#pragma unroll
    for (int i = 0; i < LOADS_IN_FLIGHT; ++i) {
      const float share = fast_exp2(log_sums[i] - top);
      weight += share;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = partials[i].pair(j);
        sum[2 * j] += share * pair.x, sum[2 * j + 1] += share * pair.y;
      }
    }
  }

  // Pools the means of lanes that are a multiple of `apart` from each other.
  DEVICE void pool(int apart) {
    float top = reference;
    for (int bit = apart; bit < 32; bit *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, bit));
    raise_reference(top);
    for (int bit = apart; bit < 32; bit *= 2) {
      weight += __shfl_xor_sync(ALL_LANES, weight, bit);
#pragma unroll
      for (float& value : sum) value += __shfl_xor_sync(ALL_LANES, value, bit);
    }
  }
};

// blockIdx.x is the slot, and its blocks lie along y.
DEVICE void merge_slot(const Call& call) {
  const Cut cut = call.slots[blockIdx.x].cut;
  const float out_scale = call.bmm2.get() / PARTIAL_GAIN;
  if (cut.pieces < 2) return;
  const int vectors = call.rows_of(cut.item) * ROW_VECTORS, quota = ceil_div(vectors, cut.pieces);
  const int begin = (blockIdx.x / 2 - cut.first_worker) * quota, end = min(begin + quota, vectors);

  // As many lanes share a vector's pieces as there are to spare; a warp takes `width` vectors.
  const int warps = gridDim.y * (MERGE_THREADS / 32), lane = lane_index();
  const int width_shift = min(32 - __clz(ceil_div(quota, warps) - 1), 5), width = 1 << width_shift;
  const int step = 32 >> width_shift, warp = warp_index() * gridDim.y + blockIdx.y;
  for (int base = begin + warp * width; base < end; base += warps * width) {
    const u32 index = base + (lane & (width - 1)), row = index / ROW_VECTORS, vector = index % ROW_VECTORS;
    Mean mean;
    for (int piece = lane >> width_shift; piece < cut.pieces && index < end; piece += LOADS_IN_FLIGHT * step)
      mean.add(call, cut, row, vector, piece, step);
    mean.pool(width);
    const float normaliser = mean.weight > 0 ? out_scale * fast_rcp(mean.weight) : 0;
#pragma unroll
    for (float& value : mean.sum) value *= normaliser;
    if (lane < width && index < end) store_output(call.output_of(cut.item), row, vector, mean.sum);
  }
}
