// Merges the pieces of cut items. The workers that made an item's n pieces are matched by as many
// here, and each produces one n-th of its output. So each reads one slot's worth of partial
// results, however uneven the lengths are.
#pragma once

#include "schedule.cuh"

constexpr int MERGE_THREADS = 512;

struct MergeShared {
  // [pieces][pitch], where the pitch is the block's vectors rounded up to an odd number.
  Partial partials[ROWS * ROW_VECTORS + 3 * MAX_WORKERS];
  float weights[ROWS + 3 * MAX_WORKERS];  // [the rows that those vectors touch][pieces]
};

// One block's part in merging one item.
struct Merge {
  const Call& call;
  MergeShared& shared;
  const Cut cut;
  int begin = 0, count = 0, pitch, first_row, rows;  // of the item's vectors and rows

  DEVICE Merge(const Call& call, MergeShared& shared, Cut cut)
      : call(call), shared(shared), cut(cut) {
    if (!cut.exists()) return;
    const int vectors = call.rows_of(cut.item) * ROW_VECTORS;
    const int quota = 2 * ceil_div(vectors, 2 * CLUSTER * cut.pieces);  // whole 32-byte sectors
    begin = (blockIdx.x - CLUSTER * cut.first_worker) * quota;
    count = min(quota, vectors - begin), pitch = quota + 1;
    first_row = begin / ROW_VECTORS, rows = (begin + count - 1) / ROW_VECTORS - first_row + 1;
  }

  DEVICE void run() {
    if (count <= 0) return;
    const float out_scale = call.bmm2.get() / PARTIAL_GAIN;
    fetch();
    cp_async_wait<1>();
    __syncthreads();
    for (int row = warp_index(); row < rows; row += MERGE_THREADS / 32) weigh(row, out_scale);
    cp_async_wait<0>();
    __syncthreads();
    add();
    __syncthreads();
  }

  DEVICE const Slot& slot(int piece) const {
    return call.slots[slot_index(cut.first_worker + piece, piece == 0)];
  }

  // Puts every load in flight at once: first the log sums, then the partial results.
  DEVICE void fetch() {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < rows * cut.pieces; i += MERGE_THREADS)
      cp_async<4>(shared_address(shared.weights + i),
                  slot(i % cut.pieces).log_sums + first_row + i / cut.pieces);
    cp_async_commit();
    constexpr int WORDS = sizeof(Partial) / 16;
    const int words = count * WORDS, shift = min(ceil_log2(words), ceil_log2(MERGE_THREADS));
#pragma unroll 1
    for (int piece = threadIdx.x >> shift; piece < cut.pieces; piece += MERGE_THREADS >> shift) {
      const uint4* from = reinterpret_cast<const uint4*>(slot(piece).partials + begin);
      const u32 to = shared_address(shared.partials + piece * pitch);
#pragma unroll 1
      for (int i = threadIdx.x & ((1 << shift) - 1); i < words; i += MERGE_THREADS)
        cp_async<16>(to + 16 * i, from + i);
    }
    cp_async_commit();
  }

  // A warp turns a row's log sums into weights. A row that saw no token has only -inf, and gets 0.
  DEVICE void weigh(int row, float out_scale) {
    float* weights = shared.weights + row * cut.pieces;
    const int lane = lane_index();
    float own[MAX_WORKERS / 32], top = NO_SCORE, total = 0;
#pragma unroll
    for (int i = 0; i < MAX_WORKERS / 32; ++i) {
      own[i] = 32 * i + lane < cut.pieces ? weights[32 * i + lane] : minus_infinity();
      top = fmaxf(top, own[i]);
    }
    top = lanes_max<32>(top);
#pragma unroll
    for (float& weight : own) weight = fast_exp2(weight - top), total += weight;
    const float factor = normaliser(lanes_sum<32>(total), out_scale);
#pragma unroll
    for (int i = 0; i < MAX_WORKERS / 32; ++i)
      if (32 * i + lane < cut.pieces) weights[32 * i + lane] = own[i] * factor;
  }

  // Where there are few vectors, several lanes share each one's pieces; a warp takes `width`
  // vectors.
  DEVICE void add() {
    constexpr int WARPS = MERGE_THREADS / 32;
    const int shift = max(5 - ceil_log2(ceil_div(cut.pieces, 8)), 0), width = 1 << shift,
              lane = lane_index();
    u32* output = call.output_of(cut.item);
#pragma unroll 1
    for (int base = warp_index() * width; base < count; base += WARPS * width) {
      const u32 local = min(base + (lane & (width - 1)), count - 1),
                row = (begin + local) / ROW_VECTORS;
      const float* weights = shared.weights + (row - first_row) * cut.pieces;
      Vector sum = {};
#pragma unroll 2
      for (int piece = lane >> shift; piece < cut.pieces; piece += 32 >> shift) {
        const Partial partial = shared.partials[piece * pitch + local];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = partial.pair(i);
          sum[2 * i] += weights[piece] * pair.x, sum[2 * i + 1] += weights[piece] * pair.y;
        }
      }
#pragma unroll 1
      for (int bit = width; bit < 32; bit *= 2)
#pragma unroll
        for (float& value : sum) value += __shfl_xor_sync(ALL_LANES, value, bit);
      if (lane < width && base + lane < count)
        store_output(output, row, (begin + local) % ROW_VECTORS, sum);
    }
  }
};
