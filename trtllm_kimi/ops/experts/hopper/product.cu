// Either product of the experts, as a persistent grid: gate and up with the activation, or down.
#include "loader.cuh"
#include "multiplier.cuh"

static_assert(SLICES == 1 || (GROUPS == 1 && LOADERS == 32));

KERNEL(THREADS, BLOCKS) experts_product(PARAMS(Params) p) {
  if (threadIdx.x < SLICES * STAGES) {
    Ring& ring = shared_storage<Shared>().rings[threadIdx.x / STAGES];
    ring.full[threadIdx.x % STAGES].init(LOADERS + 1);
    // Every lane arrives, since racecheck cannot follow one that arrives for its warp.
    ring.empty[threadIdx.x % STAGES].init(128 * GROUPS);
    fence_barrier_init();
  }
  __syncthreads();

  // A whole warpgroup of loaders can hand its registers over.
  constexpr int FEW = 40, POOL = 65536 / BLOCKS / THREADS / 8 * 8 * THREADS;
  const int warp = warp_index();
  if (warp < MULTIPLIERS / 32) {
    if constexpr (LOADERS == 128) grow_registers<(POOL / 128 - FEW) / GROUPS / 8 * 8>();
    const int group = SLICES == 1 ? warp / 4 : 0;
    Multiplier{p, Slice(p, SLICES == 1 ? 0 : warp / 4), group, int(threadIdx.x % 128)}.run();
  } else {
    if constexpr (LOADERS == 128) shrink_registers<FEW>();
    const int loader = warp - MULTIPLIERS / 32;
    const bool leads = SLICES > 1 || loader == 0;
    Loader{p, Slice(p, SLICES == 1 ? 0 : loader), leads, int(threadIdx.x % LOADERS)}.run();
  }
}
