// KDA and GDN prefill: a block takes one head of one sequence, or of one piece of it. Eight warps
// prepare chunks side by side, and eight walk the recurrence. docs/kda-prefill.md has the method.
#include "conv.cuh"
#include "recurrence.cuh"
#include "solve.cuh"

// The two roles share 256 registers for each pair of threads.
constexpr int RECURRENCE_REGISTERS = NORM && !ANY_DECAY ? 152 : 144;

// Chunk n goes through stage n % STAGES and warp n % PREPARATION_WARPS. Towards its end, the warp
// turns to the stage of its next chunk: it stores any outputs left there, and starts the load.
DEVICE void run_preparation(const Params& p, Shared& shared, int warp) {
  const Task task = shared.task;
  const bool is_normed = NORM && task.job == OUTPUTS;  // then the recurrence's warps store
  const GateFunction gate(p, GATE_IS_RAW ? shared.gate_rate : 0.f);
  Mbarrier &inputs_landed = shared.inputs_landed[warp], &values_landed = shared.values_landed[warp];
  const auto request_inputs = [&](u32 stage, Cursor at) {
    const u32 tiles = shared_address(shared.tiles[stage]);
    if (elect_one()) request_tiles<KEYS, LAST_COPIED_INPUT>(p, task, tiles, at, inputs_landed);
    if constexpr (CONV) request_history(p, shared, task, shared.sides[stage], at, inputs_landed);
  };
  Cursor now(p, task, warp), leaving(p, task, (warp - STAGES) & (PREPARATION_WARPS - 1));
  if (now.count() > 0) {
    const u32 tiles = shared_address(shared.tiles[warp]);
    request_inputs(warp, now);
    if (elect_one()) request_tiles<VALUES, VALUES>(p, task, tiles, now, values_landed);
  }
#pragma unroll 1
  for (u32 chunk = warp; now.count() > 0 || leaving.count() > 0; chunk += PREPARATION_WARPS) {
    const u32 stage = chunk % STAGES, parity = chunk / PREPARATION_WARPS % 2;
    const u32 tiles = shared_address(shared.tiles[stage]);
    Factors& factors = shared.sides[stage].factors;
    Cursor next = now;
    next.skip(p, task, PREPARATION_WARPS);
    if constexpr (GATE == LOG_DECAY_FP32) prefetch_fp32_gates(p, task, next);

    u32 beta;
    Pairs pairs;
    TokenDecays token_decays;
    if (now.count() > 0) {
      beta = load_beta(p, task, now);
      if constexpr (GATE == LOG_DECAY_FP32) load_fp32_gates(p, task, tiles, now);
      const float head_gate = GATE_PER_HEAD ? load_head_gate(p, task, now) : 0.f;
      inputs_landed.wait(parity);
      if constexpr (CONV) convolve(shared, task, shared.sides[stage], tiles, values_landed, parity);
      blank_tail(tiles, KEYS, LAST_COPIED_INPUT, now.count());
      if constexpr (GATE_PER_HEAD) {
        const HeadDecays decays(shared, gate, head_gate, now.count());
        pairs = decayed_products(decays, tiles);
        token_decays = decays.of_tokens();
      } else {
        pairs = apply_decays(shared, gate, tiles, dither_of(chunk), factors);
      }
      if (is_normed) prefetch_output_gates(p, task, now);
    }

    const u32 next_chunk = chunk + PREPARATION_WARPS, next_stage = next_chunk % STAGES;
    const u32 next_tiles = shared_address(shared.tiles[next_stage]);
    const bool leaves = next_chunk >= STAGES && leaving.count() > 0;
    const auto turn_to_next_stage = [&] {
      if (leaves) shared.consumed[next_stage].wait((next_chunk / STAGES - 1) % 2);
      if (leaves && !is_normed) store_outputs(p, task, next_tiles, leaving);
      if (next.count() > 0) request_inputs(next_stage, next);
    };
    // Solving hides the load's latency, but with a convolution the recurrence awaits this chunk.
    if constexpr (!CONV) turn_to_next_stage();
    if (now.count() > 0) {
      solve_chunk(p, pairs, token_decays, beta, factors);
      if constexpr (GATE_PER_HEAD) decay_factors(token_decays, factors);
      if constexpr (!CONV) values_landed.wait(parity);
      blank_tail(tiles, VALUES, VALUES, now.count());
      fence_async_shared();
      shared.prepared[stage].arrive();
    }
    if constexpr (CONV) turn_to_next_stage();
    if (leaves) leaving.skip(p, task, PREPARATION_WARPS);
    __syncwarp();
    if (elect_one()) {
      store_wait_read<0>();
      if (next.count() > 0) request_tiles<VALUES, VALUES>(p, task, next_tiles, next, values_landed);
    }
    now = next;
  }
}

// Heads vary fastest in the grid, so that blocks that run together read neighbouring memory.
KERNEL(32 * (RECURRENCE_WARPS + PREPARATION_WARPS), 1) kda_prefill_chunks(PARAMS(Params) p) {
  const int head = blockIdx.x % p.heads, warp = warp_index(), lane = lane_index();
  // The shuffle hides that the address is a constant, which the loops would rebuild every time.
  const u32 base = __shfl_sync(ALL_LANES, shared_address(&shared_storage<Shared>()), 0);
  Shared& shared = *static_cast<Shared*>(shared_pointer(base));
  if (warp == 1) shared.init_barriers(lane);
  if (warp == 2 && lane < 5 && p.tokens)
    prefetch_tensor_map(lane < 4 ? p.inputs[lane] : p.outputs[0]);
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (warp == 0) {
    const Task task = find_task(p, blockIdx.x / p.heads, head);
    if (lane == 0) shared.task = task;
  } else if (warp == 3) {
    store_summing_matrices(shared);
  } else if (warp >= 4) {
    const int channel = threadIdx.x % HEAD_SIZE;
    if constexpr (CONV) load_taps(p, shared, head, threadIdx.x - HEAD_SIZE);
    if (warp / 4 == 1) load_gate_constants(p, shared, head, channel);
    if (NORM && warp / 4 == 2) shared.norm_weight.load(p, channel);
  }
  __syncthreads();

  const Task& task = shared.task;
  if (task.job == ZERO_ROW) zero_outputs(p, head, task.origin, task.origin + task.end);
  if (task.job == ZERO_GAPS) {
    zero_outputs(p, head, 0, task.begin);
    zero_outputs(p, head, task.end, p.tokens);
  }
  if (task.job < OUTPUTS) return;
  if (warp < RECURRENCE_WARPS) {
    grow_registers<RECURRENCE_REGISTERS>();
    if constexpr (CONV) load_window(p, shared);
    run_recurrence(p, shared);
  } else {
    shrink_registers<256 - RECURRENCE_REGISTERS>();
    run_preparation(p, shared, warp - RECURRENCE_WARPS);
  }
}
