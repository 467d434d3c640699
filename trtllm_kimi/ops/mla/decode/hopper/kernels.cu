// MLA decode for Hopper: a persistent attention kernel, then a merge of the items that it cut.
// docs/mla-decode.md explains the design, and layout.cuh the terms.
#include "loader.cuh"
#include "merge.cuh"
#include "softmax.cuh"
#include "values.cuh"

constexpr int LOADER_WARP = SOFTMAX_WARPS + VALUE_WARPS;
constexpr int REGISTERS = (LOADER_REGISTERS + SOFTMAX_REGISTERS + 2 * VALUE_REGISTERS) / 4;

static_assert(REGISTERS % 8 == 0);
static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(MERGE_BUFFERS * sizeof(MergeShared) <= MERGE_SHARED_BYTES);
static_assert(2 * sizeof(Slot) <= CLUSTER * WORKSPACE_BYTES_PER_BLOCK);

template <int COUNT>
DEVICE void set_registers() {
  if constexpr (COUNT < REGISTERS) shrink_registers<COUNT>();
  else grow_registers<COUNT>();
}

struct Params {
  TensorMap cache, queries;
  Call call;
  TensorMap rest;  // of the cache's last chunk, in E4M3
};

// The merge's blocks would crowd onto an SM that is empty when they are dealt, and keep the next
// kernel off it. So a block without a share stays for some tiles' time: in E4M3, a share's at most.
DEVICE void hold_sm(const Shared& shared) {
  constexpr u32 CYCLES_A_TILE = 1500;  // less than any Hopper's memory takes
  u32 tiles = 3;
  if constexpr (FP8) {
    const int lane = lane_index();
    const u32 cost = __reduce_add_sync(ALL_LANES, lane < WARPS ? shared.loads[1][lane] : 0);
    tiles = min(cost / gridDim.x, 16u);
  }
  for (const u32 start = clock64(); u32(clock64()) - start < tiles * CYCLES_A_TILE;) {}
}

KERNEL_WITH_REGISTERS(REGISTERS) mla_attend(PARAMS(Params) p) {
  // The shuffle stops ptxas from reading the base address from a special register in every loop.
  const u32 base = __shfl_sync(ALL_LANES, shared_address(&shared_storage<Shared>()), 0);
  Shared& shared = *static_cast<Shared*>(shared_pointer(base));
  const Call& call = p.call;
  const int warp = warp_index(), lane = lane_index();
  if (warp == WARPS - 1 && lane < STAGES) {
    shared.filled[lane].init(1);
    // Every lane arrives. One a warp would be no faster, and racecheck could not follow it.
    shared.weighed[lane].init(32 * SOFTMAX_WARPS);
    shared.freed[lane].init(32 * VALUE_WARPS * CLUSTER);
    fence_barrier_init();
  }
  if (warp == WARPS - 2 && lane == 0) prefetch_tensor_map(p.cache), prefetch_tensor_map(p.queries);
  if (FP8 && warp == WARPS - 3 && lane == 0) prefetch_tensor_map(p.rest);
  if constexpr (CLUSTER > 1) cluster_arrive();

  // The previous kernel may still be writing the lengths, though it seldom is. So the share is
  // found early as a guess, which starts the memory's work, and found again only if it was wrong.
  Schedule schedule{call, shared};
  Box box;
#pragma unroll 1
  for (bool is_guess = true; schedule.has_changed(); is_guess = false) {
    schedule.find_share();
    if (warp == WARPS - 1 && is_guess && shared.share.exists()) {
      const Piece piece = shared.share.first_piece();
      prefetch_queries(call, piece), prefetch_tiles(call, piece);
    }
    if (warp == LOADER_WARP && lane == 0) shared.pieces[0] = shared.share.first_piece();
    __syncwarp();
    wait_for_previous_kernel();
    if (warp == LOADER_WARP) box.look_up(call, shared.pieces[0], 0);
    if (!is_guess) break;
  }
  if constexpr (CLUSTER > 1) cluster_wait();

  const bool has_share = shared.share.exists();
  if (warp >= LOADER_WARP) {
    set_registers<LOADER_REGISTERS>();
    if (warp == LOADER_WARP && has_share)
      Loader{call, p.cache, p.rest, p.queries, shared, box}.run();
    if (warp == LOADER_WARP + 1) publish_cuts(call, shared.share);
    if (warp == LOADER_WARP + 1 && !has_share && REGISTERS < 128) hold_sm(shared);
  } else if (warp >= VALUE_WARPS) {
    set_registers<SOFTMAX_REGISTERS>();
    if (has_share) Softmax{call, shared, warp - VALUE_WARPS}.run();
  } else {
    set_registers<VALUE_REGISTERS>();
    if (has_share) Values{call, shared, warp}.run();
  }
}

KERNEL(MERGE_THREADS, 65536 / MERGE_THREADS / MERGE_REGISTERS) mla_merge(PARAMS(Call) call) {
  let_next_kernel_start();
  clear_padding(call);
  Cut cut = published_cut(call, false), next = published_cut(call, true);
  if (!cut.exists()) cut = next, next = {};
  MergeShared* buffer = &shared_storage<MergeShared>();
#pragma unroll 1
  for (bool is_fetched = false;; is_fetched = MERGE_BUFFERS > 1, buffer += is_fetched) {
    Merge merge(call, *buffer, cut);
    wait_for_previous_kernel();
    if (!is_fetched) merge.fetch();
    // With a buffer of its own, the second item shares the first's trip to memory.
    if (MERGE_BUFFERS > 1 && next.exists()) Merge(call, buffer[1], next).fetch();
    merge.add();
    if (!next.exists()) break;
    cut = next, next = {};
    if (MERGE_BUFFERS == 1) __syncthreads();
  }
}
