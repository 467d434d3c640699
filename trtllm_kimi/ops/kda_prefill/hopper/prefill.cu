// KDA prefill: a block takes one head of one sequence, or of one piece of it. Eight warps prepare
// chunks side by side, and eight walk the recurrence. docs/kda-prefill.md derives the method.
#include "recurrence.cuh"
#include "solve.cuh"
#include "transfer.cuh"

#ifndef RECURRENCE_REGISTERS
#define RECURRENCE_REGISTERS 144
#endif

// Chunk n goes through stage n % STAGES and warp n % PREPARATION_WARPS, which first stores the
// outputs that chunk n - STAGES left there.
DEVICE void run_preparation(const Params& p, Shared& shared, int warp) {
  const Task& task = shared.task;
  const GateFunction gate(p, GATE == LOG_DECAY ? 0.f : shared.gate_rate);
  Cursor coming(p, task, warp), leaving(p, task, (warp - STAGES) & (PREPARATION_WARPS - 1));
#pragma unroll 1
  for (int chunk = warp;; chunk += PREPARATION_WARPS) {
    const int stage = chunk % STAGES;
    const u32 tiles = shared_address(shared.tiles[stage]);
    Factors& factors = shared.factors[stage];
    if (chunk >= STAGES) {
      if (leaving.count() <= 0) return;
      shared.consumed[stage].wait((chunk / STAGES - 1) & 1);
      if (task.job == OUTPUTS) store_outputs(p, task, tiles, leaving);
      leaving.skip(p, task, PREPARATION_WARPS);
    }
    if (coming.count() <= 0) continue;
    load_chunk(p, task, tiles, factors, coming);
    solve_chunk(p, apply_decays(shared, gate, tiles, factors, coming.count()), factors);
    fence_async_shared();
    __syncwarp();
    if (lane_index() == 0) shared.prepared[stage].arrive();
    coming.skip(p, task, PREPARATION_WARPS);
  }
}

KERNEL(32 * (RECURRENCE_WARPS + PREPARATION_WARPS), 1) kda_prefill_chunks(PARAMS(Params) p) {
  Shared& shared = shared_storage<Shared>();
  const int warp = warp_index();
  if (warp == 1 && lane_index() < STAGES) {
    shared.prepared[lane_index()].init(1);
    shared.consumed[lane_index()].init(RECURRENCE_WARPS);
    fence_barrier_init();
  }
  wait_for_previous_kernel();
  let_next_kernel_start();
  if (warp == 0) {
    const Task task = find_task(p);
    if (lane_index() == 0) shared.task = task;
  } else if (warp / 4 == 1) {
    load_gate_constants(p, shared, blockIdx.x % p.pieces.heads, threadIdx.x % HEAD_SIZE);
  }
  __syncthreads();

  const Task& task = shared.task;
  if (task.job == ZERO_ROW) zero_outputs(p, task.head, task.origin, task.origin + task.end);
  if (task.job == ZERO_GAPS) {
    zero_outputs(p, task.head, 0, task.begin);
    zero_outputs(p, task.head, task.end, p.tokens);
  }
  if (task.job < OUTPUTS) return;
  if (warp < RECURRENCE_WARPS) {
    if constexpr (RECURRENCE_REGISTERS > 128) grow_registers<RECURRENCE_REGISTERS>();
    run_recurrence(p, shared);
  } else {
    if constexpr (RECURRENCE_REGISTERS > 128) shrink_registers<256 - RECURRENCE_REGISTERS>();
    run_preparation(p, shared, warp - RECURRENCE_WARPS);
  }
}
