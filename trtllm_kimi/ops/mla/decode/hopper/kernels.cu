// MLA decode for Hopper: a persistent attention kernel, then a merge of the items that it cut.
// docs/mla-decode.md explains the design, and layout.cuh the terms.
#include "loader.cuh"
#include "merge.cuh"
#include "softmax.cuh"
#include "values.cuh"

// Four warpgroups share 512 registers a thread. Each role needs 26 beside its wgmma operands, which
// are up to 144 for the values and, with bf16 queries, 160 for the softmax.
constexpr int LOADER_REGISTERS = ROWS < 48 ? 32 : 24;
constexpr int VALUE_REGISTERS = ROWS < 48 ? 136 : !FP8 ? 144 : ROWS == 48 ? 160 : 176;
constexpr int SOFTMAX_REGISTERS = 512 - LOADER_REGISTERS - 2 * VALUE_REGISTERS;
constexpr int LOADER_WARP = SOFTMAX_WARPS + VALUE_WARPS;

static_assert(sizeof(Shared) <= SHARED_BYTES && sizeof(MergeShared) <= MERGE_SHARED_BYTES);
static_assert(2 * sizeof(Slot) <= CLUSTER * WORKSPACE_BYTES_PER_BLOCK);

struct Params {
  TensorMap cache, queries;
  Call call;
};

KERNEL(512, 1) mla_attend(PARAMS(Params) p) {
  // The shuffle stops ptxas from reading the base address from a special register in every loop.
  const u32 base = __shfl_sync(ALL_LANES, shared_address(&shared_storage<Shared>()), 0);
  Shared& shared = *static_cast<Shared*>(shared_pointer(base));
  const int warp = warp_index(), lane = lane_index();
  if (warp == 0 && lane < STAGES) {
    shared.filled[lane].init(1);
    // Every lane arrives. One a warp would be no faster, and racecheck could not follow it.
    shared.weighed[lane].init(32 * SOFTMAX_WARPS);
    shared.freed[lane].init(32 * VALUE_WARPS * CLUSTER);
    fence_barrier_init();
  }
  if (warp == 1 && lane == 0) prefetch_tensor_map(p.cache), prefetch_tensor_map(p.queries);
  if constexpr (CLUSTER > 1) cluster_arrive();
  wait_for_previous_kernel();
  if (warp == LOADER_WARP) find_share(p.call, shared.share);
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_wait();

  if (warp >= LOADER_WARP) {
    shrink_registers<LOADER_REGISTERS>();
    if (warp == LOADER_WARP) Loader{p.call, p.cache, p.queries, shared}.run();
    if (warp == LOADER_WARP + 1) publish_cuts(p.call, shared.share);
  } else if (warp >= VALUE_WARPS) {
    grow_registers<SOFTMAX_REGISTERS>();
    Softmax{p.call, shared, warp - VALUE_WARPS}.run();
  } else {
    grow_registers<VALUE_REGISTERS>();
    Values{p.call, shared, warp}.run();
  }
}

KERNEL(MERGE_THREADS, 1) mla_merge(PARAMS(Call) call) {
  let_next_kernel_start();
  Cut cut = published_cut(call, false), next = published_cut(call, true);
  if (!cut.exists()) cut = next, next = {};
#pragma unroll 1
  do {
    Merge merge(call, shared_storage<MergeShared>(), cut);
    wait_for_previous_kernel();
    merge.run();
    cut = next, next = {};
  } while (cut.exists());
}
