// Sorts the token-expert pairs by expert, and cuts each expert's rows into tiles.
//
// The order of an expert's rows follows from atomics and varies. No result depends on it: a row is
// one column of a product, and the sum reads a token's rows in the order of its slots.
#include "tile.cuh"

constexpr int THREADS = 1024;

enum WeightType { FLOAT32, BFLOAT16, FLOAT16 };

struct Params {
  const void* ids;
  const void* weights;
  const int* expert_map;
  const float* token_scales;  // for FP8, or null
  float* row_scales;
  int* counts;      // [blocks, experts]
  int* row_tokens;  // [pairs]
  int2* pair_rows;  // [pairs]: the sorted row or -1, and the bits of the float weight
  Tile* tiles;
  int* counters;  // the number of tiles, then each product's next item
  i64 id_pitch, id_step, weight_pitch, weight_step;
  int pairs, pairs_per_block, top_k, experts, mapped_ids, tile_rows, counter_count;
  int wide_ids, weight_type;
};

// The local expert of a pair, or -1.
DEVICE int expert_of(const Params& p, int pair) {
  const i64 at = pair / p.top_k * p.id_pitch + pair % p.top_k * p.id_step;
  i64 id = p.wide_ids ? static_cast<const i64*>(p.ids)[at] : static_cast<const int*>(p.ids)[at];
  if (p.expert_map) id = u64(id) < p.mapped_ids ? p.expert_map[id] : -1;
  return u64(id) < p.experts ? int(id) : -1;
}

DEVICE float weight_of(const Params& p, int pair) {
  const i64 at = pair / p.top_k * p.weight_pitch + pair % p.top_k * p.weight_step;
  if (p.weight_type == FLOAT32) return static_cast<const float*>(p.weights)[at];
  const u32 bits = static_cast<const u16*>(p.weights)[at];
  return (p.weight_type == BFLOAT16 ? unpack_bf16(bits) : unpack_f16(bits)).x;
}

struct Shared {
  int2 warp_sums[THREADS / 32];
  int of_expert[1];  // as long as there are experts: first a count, then the next free row
};

// A block's pairs, with the first of each thread fetched once and early.
struct Pairs {
  int first, end, first_expert;

  DEVICE explicit Pairs(const Params& p) {
    first = blockIdx.x * p.pairs_per_block + threadIdx.x;
    end = min(i64(blockIdx.x + 1) * p.pairs_per_block, i64(p.pairs));
    first_expert = first < end ? expert_of(p, first) : -1;
  }

  template <class Visit>
  DEVICE void each(const Params& p, Visit visit) const {
    if (first < end) visit(first, first_expert);
#pragma unroll 4
    for (int pair = first + THREADS; pair < end; pair += THREADS) visit(pair, expert_of(p, pair));
  }

  DEVICE void count(const Params& p, int* counts) const {
    for (int e = threadIdx.x; e < p.experts; e += THREADS) counts[e] = 0;
    __syncthreads();
    each(p, [&](int, int expert) {
      if (expert >= 0) atomicAdd(counts + expert, 1);
    });
    __syncthreads();
  }
};

DEVICE int2 inclusive_warp_sum(int2 x) {
#pragma unroll
  for (int by = 1; by < 32; by *= 2) {
    const int2 below = {__shfl_up_sync(ALL_LANES, x.x, by), __shfl_up_sync(ALL_LANES, x.y, by)};
    if (lane_index() >= by) x.x += below.x, x.y += below.y;
  }
  return x;
}

// Returns `total` plus the values of the threads before this one, and adds all of them to `total`.
DEVICE int2 exclusive_block_sum(int2 mine, int2& total, int2* warp_sums) {
  const int2 in_warp = inclusive_warp_sum(mine);
  const int warp = threadIdx.x / 32;
  if (lane_index() == 31) warp_sums[warp] = in_warp;
  __syncthreads();
  const int2 sums = warp_sums[lane_index()];
  const bool earlier = lane_index() < warp;
  const int2 start = {
      total.x + __reduce_add_sync(ALL_LANES, earlier ? sums.x : 0) + in_warp.x - mine.x,
      total.y + __reduce_add_sync(ALL_LANES, earlier ? sums.y : 0) + in_warp.y - mine.y};
  total.x += __reduce_add_sync(ALL_LANES, sums.x), total.y += __reduce_add_sync(ALL_LANES, sums.y);
  return start;
}

// Runs only if there are several blocks.
KERNEL(THREADS, 1) experts_count(PARAMS(Params) p) {
  int* counts = shared_storage<Shared>().of_expert;
  wait_for_previous_kernel();
  let_next_kernel_start();
  Pairs(p).count(p, counts);
  for (int e = threadIdx.x; e < p.experts; e += THREADS)
    p.counts[blockIdx.x * p.experts + e] = counts[e];
}

KERNEL(THREADS, 1) experts_sort(PARAMS(Params) p) {
  Shared& shared = shared_storage<Shared>();
  int* of_expert = shared.of_expert;
  wait_for_previous_kernel();
  let_next_kernel_start();
  const Pairs pairs(p);
  const float first_weight = pairs.first < pairs.end ? weight_of(p, pairs.first) : 0;
  if (gridDim.x == 1) pairs.count(p, of_expert);

  int2 total = {0, 0};  // rows and tiles
  for (int e = threadIdx.x; e - int(threadIdx.x) < p.experts; e += THREADS) {
    int rows = 0, in_earlier_blocks = 0;
    if (e < p.experts && gridDim.x == 1) {
      rows = of_expert[e];
    } else if (e < p.experts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int count = __ldcg(p.counts + block * p.experts + e);
        rows += count, in_earlier_blocks += block < blockIdx.x ? count : 0;
      }
    }
    const int tiles = (rows + p.tile_rows - 1) / p.tile_rows;
    const int2 start = exclusive_block_sum({rows, tiles}, total, shared.warp_sums);
    if (e < p.experts) of_expert[e] = start.x + in_earlier_blocks;
    // Even tiles, in steps of wgmma's 8 columns. The last is never empty: tile_rows is such a step.
    const int size = tiles ? ((rows + tiles - 1) / tiles + 7) & -8 : 0;
    for (int i = blockIdx.x; i < tiles; i += gridDim.x)
      p.tiles[start.y + i] = {e, start.x + i * size, min(size, rows - i * size), tiles == 1};
    __syncthreads();
  }
  if (blockIdx.x == 0)
    for (int i = threadIdx.x; i < p.counter_count; i += THREADS) p.counters[i] = i ? 0 : total.y;

  pairs.each(p, [&](int pair, int expert) {
    const float weight = pair == pairs.first ? first_weight : weight_of(p, pair);
    const int row = expert < 0 ? -1 : atomicAdd(of_expert + expert, 1);
    if (row >= 0) p.row_tokens[row] = pair / p.top_k;
    if (row >= 0 && p.token_scales) p.row_scales[row] = p.token_scales[pair / p.top_k];
    p.pair_rows[pair] = {row, int(__float_as_uint(weight))};
  });
}
