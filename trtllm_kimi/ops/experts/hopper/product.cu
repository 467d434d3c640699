// Either product of the experts, as a persistent grid: gate and up with the activation, or down.
#include "loader.cuh"
#include "multiplier.cuh"

KERNEL(THREADS, BLOCKS) experts_product(PARAMS(Params) p) {
  Shared& shared = shared_storage<Shared>();
  if (threadIdx.x < STAGES) {
    shared.full[threadIdx.x].init(LOADERS + 1);
    for (Mbarrier& empty : shared.empty[threadIdx.x]) empty.init(4);
    fence_barrier_init();
  }
  __syncthreads();

  // A whole warpgroup of loaders can hand its registers over.
  constexpr int FEW = 40, POOL = 65536 / BLOCKS / THREADS / 8 * 8 * THREADS;
  const int group = warp_index() / 4;
  if (group < GROUPS) {
    if constexpr (LOADERS == 128) grow_registers<(POOL / 128 - FEW) / GROUPS / 8 * 8>();
    Multiplier{p, shared, group, int(threadIdx.x % 128)}.run();
  } else {
    if constexpr (LOADERS == 128) shrink_registers<FEW>();
    Loader{p, shared, int(threadIdx.x) - 128 * GROUPS}.run();
  }
}
