// MLA decode for Hopper: a persistent attention kernel, then a merge of the items that it cut.
// docs/mla-decode.md explains the design, and layout.cuh the terms.
#include "loader.cuh"
#include "merge.cuh"
#include "softmax.cuh"
#include "values.cuh"

// Four warpgroups share 512 registers a thread. bf16 queries take 144 of the softmax's.
#ifndef X_SMALL
#define X_SMALL 0
#endif
constexpr int LOADER_REGISTERS = 32, VALUE_REGISTERS = X_SMALL ? 96 : FP8 ? 160 : 144;
constexpr int SOFTMAX_REGISTERS = (X_SMALL ? 384 : 512) - LOADER_REGISTERS - 2 * VALUE_REGISTERS;
constexpr int LOADER_WARP = SOFTMAX_WARPS + VALUE_WARPS;

static_assert(sizeof(Shared) <= SHARED_BYTES);
static_assert(2 * sizeof(Slot) <= CLUSTER * WORKSPACE_BYTES_PER_BLOCK);

struct Params {
  TensorMap cache, queries;
  Call call;
};

KERNEL(X_SMALL ? 640 : 512, 1) mla_attend(PARAMS(Params) p) {
  // The shuffle stops ptxas from reading the base address out of a special register in every loop.
  const u32 base = __shfl_sync(ALL_LANES, shared_address(&shared_storage<Shared>()), 0);
  Shared& shared = *static_cast<Shared*>(shared_pointer(base));
  const int warp = warp_index(), lane = lane_index();
  if (warp == 0 && lane < STAGES) {
    shared.filled[lane].init(1);
    shared.weighed[lane].init(SOFTMAX_WARPS);
    shared.freed[lane].init(VALUE_WARPS * CLUSTER);
    fence_barrier_init();
  }
  if (warp == 1 && lane == 0) prefetch_tensor_map(p.cache), prefetch_tensor_map(p.queries);
  if constexpr (CLUSTER > 1) cluster_arrive();
  STAMP(p.call, threadIdx.x == 0, 0);
  wait_for_previous_kernel();
  let_next_kernel_start();
  STAMP(p.call, threadIdx.x == 0, 1);
  if (warp == LOADER_WARP) find_share(p.call, shared.share);
  __syncthreads();
  if constexpr (CLUSTER > 1) cluster_wait();
  STAMP(p.call, threadIdx.x == 0, 2);

  if (warp >= LOADER_WARP) {
    shrink_registers<LOADER_REGISTERS>();
    if (warp == LOADER_WARP) Loader{p.call, p.cache, p.queries, shared}.run();
  } else if (warp >= VALUE_WARPS) {
    grow_registers<SOFTMAX_REGISTERS>();
    Softmax{p.call, shared, warp - VALUE_WARPS}.run();
  } else {
    grow_registers<VALUE_REGISTERS>();
    Values{p.call, shared, warp}.run();
  }
}

KERNEL(MERGE_THREADS, 4) mla_merge(PARAMS(Call) call) {
  let_next_kernel_start();
  STAMP(call, threadIdx.x == 0 && blockIdx.y == 0, 6);
  wait_for_previous_kernel();
  STAMP(call, threadIdx.x == 0 && blockIdx.y == 0, 7);
  merge_slot(call);
  STAMP(call, threadIdx.x == 0 && blockIdx.y == 0, 8);
}
