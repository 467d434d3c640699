// Merges the pieces of cut items. The workers that made an item's n pieces are matched by as many
// here, and each produces one n-th of its output. So each reads one slot's worth of partial
// results, however uneven the lengths are.
#pragma once

#include "schedule.cuh"

constexpr int MERGE_WARPS = MERGE_THREADS / 32, MAX_PIECES = MAX_BLOCKS / CLUSTER;
constexpr int MERGE_UNROLL = MERGE_REGISTERS > 32 ? 2 : 1;

struct MergeShared {
  // [pieces][pitch], where the pitch is the block's vectors rounded up to an odd number.
  Partial partials[ROWS * ROW_VECTORS + 3 * MAX_PIECES];
  float log_sums[ROWS + 3 * MAX_PIECES];  // [the rows that those vectors touch][pieces]
};

// One block's part in merging one item.
struct Merge {
  const Call& call;
  MergeShared& shared;
  const Cut cut;
  int begin = 0, count = 0, pitch;  // of the item's vectors

  DEVICE Merge(const Call& call, MergeShared& shared, Cut cut)
      : call(call), shared(shared), cut(cut) {
    if (!cut.exists()) return;
    const int vectors = cut.rows * ROW_VECTORS;
    const int quota = 2 * ceil_div(vectors, 2 * CLUSTER * cut.pieces);  // whole 32-byte sectors
    begin = (blockIdx.x - CLUSTER * cut.first_worker) * quota;
    count = min(quota, vectors - begin), pitch = quota + 1;
  }

  DEVICE int row_of(u32 local) const { return (begin + local) / ROW_VECTORS; }

  DEVICE const Slot& slot(int piece) const {
    return call.slots[slot_index(cut.first_worker + piece, piece == 0)];
  }

  // Puts every load in flight at once. `add` waits for them.
  DEVICE void fetch() {
    if (count <= 0) return;
    constexpr int WORDS = sizeof(Partial) / 16;
    const int rows = row_of(count - 1) - row_of(0) + 1, words = count * WORDS;
    const int shift = floor_log2(max(MERGE_THREADS >> ceil_log2(cut.pieces), 8)), step = 1 << shift;
    const int own = threadIdx.x & (step - 1);
#pragma unroll 1
    for (int piece = threadIdx.x >> shift; piece < cut.pieces; piece += MERGE_THREADS >> shift) {
      const Slot& source = slot(piece);
      const uint4* from = reinterpret_cast<const uint4*>(source.partials + begin);
      const u32 to = shared_address(shared.partials + piece * pitch);
#pragma unroll 1
      for (int i = own; i < words; i += step) cp_async<16>(to + 16 * i, from + i);
#pragma unroll 1
      for (int row = own; row < rows; row += step)
        cp_async<4>(shared_address(shared.log_sums + row * cut.pieces + piece),
                    source.log_sums + row_of(0) + row);
    }
  }

  // Where there are fewer vectors than threads, several lanes share each one's pieces, and a warp
  // takes `width` vectors. A row that saw no token has only log sums of -inf, and gets 0.
  DEVICE void add() {
    cp_async_commit();
    const float out_scale = call.bmm2.get() / PARTIAL_GAIN;
    cp_async_wait<0>();
    __syncthreads();
    const int shift = clamp(ceil_log2(ceil_div(count, MERGE_WARPS)), 0, 5), width = 1 << shift;
    const int lane = lane_index(), first_piece = lane >> shift, step = 32 >> shift;
#pragma unroll 1
    for (int base = warp_index() * width; base < count; base += MERGE_WARPS * width) {
      const int local = min(base + (lane & (width - 1)), count - 1);
      const float* log_sums = shared.log_sums + (row_of(local) - row_of(0)) * cut.pieces;
      float top = NO_SCORE, total = 0;
#pragma unroll MERGE_UNROLL
      for (int piece = first_piece; piece < cut.pieces; piece += 2 * step)
        top = fmaxf(fmaxf(top, log_sums[piece]), log_sums[min(piece + step, cut.pieces - 1)]);
#pragma unroll 1
      for (int bit = width; bit < 32; bit *= 2) top = fmaxf(top, __shfl_xor_sync(ALL_LANES, top, bit));
      Vector sum = {};
#pragma unroll MERGE_UNROLL
      for (int piece = first_piece; piece < cut.pieces; piece += step) {
        const Partial partial = shared.partials[piece * pitch + local];
        const float weight = fast_exp2(log_sums[piece] - top);
        total += weight;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const float2 pair = partial.pair(i);
          sum[2 * i] += weight * pair.x, sum[2 * i + 1] += weight * pair.y;
        }
      }
#pragma unroll 1
      for (int bit = width; bit < 32; bit *= 2) {
        total += __shfl_xor_sync(ALL_LANES, total, bit);
#pragma unroll
        for (float& value : sum) value += __shfl_xor_sync(ALL_LANES, value, bit);
      }
      if (lane >= width || base + lane >= count) continue;
      const float factor = normaliser(total, out_scale);
#pragma unroll
      for (float& value : sum) value *= factor;
      const int row = cut.first_row + row_of(local), vector = u32(begin + local) % ROW_VECTORS;
      store_output(call.output_of(row), 0, vector, sum);
      if (vector == 0) call.store_lse(row, top + fast_log2(total));
    }
  }
};

// The rows of packed query tokens that belong to no request.
DEVICE void clear_padding(const Call& call) {
  const int low = call.first_row_of(0), high = max(call.first_row_of(call.batch), low);
  const int count = call.all_queries * call.heads - (high - low);
#pragma unroll 1
  for (int i = blockIdx.x * MERGE_WARPS + warp_index(); i < count; i += gridDim.x * MERGE_WARPS) {
    const int row = i < low ? i : i - low + high;
    for (int pair = lane_index(); pair < LATENT / 2; pair += 32) call.output_of(row)[pair] = 0;
    if (lane_index() == 0) call.store_lse(row, minus_infinity());
  }
}
