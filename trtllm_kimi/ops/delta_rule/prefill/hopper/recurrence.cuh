// The walk along a task's chunks, by two warpgroups that hold the fp32 state [V, K] in wgmma
// accumulators. Value channels are the rows of every product here, and tokens the columns.
#pragma once
#include "state.cuh"

DEVICE float4 own_factors(const float (&table)[4][4]) {
  return *reinterpret_cast<const float4*>(table[lane_index() % 4]);
}

// The chunk's decay for a thread's four columns among the 16 channels of `step`.
DEVICE float4 channel_decays(const Factors& factors, int step) {
  if constexpr (GATE_PER_HEAD)
    return {factors.head_decay, factors.head_decay, factors.head_decay, factors.head_decay};
  return own_factors(factors.decay[step]);
}

// A stage as this thread's instructions take it.
struct Operands {
  u64 readers, writers, mixers;
  u32 values;

  DEVICE Operands(const Shared& shared) {
    const u32 tiles = shared_address(shared.tiles[0]), lane = lane_index();
    readers = matrix_descriptor<128>(tiles);
    writers = matrix_descriptor<128>(tiles + WRITERS * TILE_PITCH, 1024, HALF_PITCH);
    mixers = matrix_descriptor<0>(shared_address(shared.sides[0].factors.solve), 256, 128);
    values =
        tiles + tile_offset(VALUES, lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 2 + lane / 8 % 2);
  }
  DEVICE Operands of_stage(u32 stage) const {
    Operands moved = *this;
    moved.readers += stage * (2 * HALF_PITCH / 16);
    moved.writers += stage * (2 * HALF_PITCH / 16);
    moved.mixers += stage * u32(sizeof(Side) / 16);
    moved.values += stage * 2 * HALF_PITCH;
    return moved;
  }
};

// With S the state:  [X | O] = S [keys | queries]^T;  [U | P] = (V - X) [solve | readout]^T;
// S += U writers;  the outputs are O + P. With any decay the writers are taken to the chunk's end,
// and the state decays before the update; with bounded decay they are taken back to its start, and
// it decays after.
DEVICE void advance_chunk(State& state, const Operands& operands, const Factors& factors,
                          Mbarrier& consumed) {
  u32 rounded[8][4];
#pragma unroll
  for (int i = 0; i < 32; ++i)
    rounded[i / 4][i % 4] = pack_bf16(state.at[2 * i], state.at[2 * i + 1]);
#pragma unroll
  for (int step = 0; step < 8; ++step) pin(rounded[step]);
  u32 residuals[4];
  ldmatrix_trans(residuals, operands.values);
  const float4 key_scale = own_factors(factors.key_scale);
  float read[16];
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 8; ++step)
    wgmma_rs<BF16>(read, rounded[step], operands.readers + at_step(0, step) / 16, step > 0);
  wgmma_commit();
  wgmma_wait<0>();
  pin(read);

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 v = unpack_bf16(residuals[i]);
    residuals[i] = pack_bf16(fmaf(-read[2 * i], factor_for(2 * i, key_scale), v.x),
                             fmaf(-read[2 * i + 1], factor_for(2 * i + 1, key_scale), v.y));
  }
  float solved[8], added[8];
  pin(residuals);
  wgmma_fence();
  const auto mixer = [&](int i) { return operands.mixers + i * sizeof factors.solve / 16; };
  wgmma_rs<BF16>(solved, residuals, mixer(0), false);
  wgmma_rs<BF16>(added, residuals, mixer(1), false);
  // Under a repeated key, `solve` has the same rounding errors in every column, and they add up.
  wgmma_rs<BF16>(solved, residuals, mixer(2));
  wgmma_commit();
  const float4 query_scale = own_factors(factors.query_scale);
  float4 decay[8];
#pragma unroll
  for (int step = 0; step < 8; ++step) decay[step] = channel_decays(factors, step);
  if constexpr (ANY_DECAY) state.decay(decay);
  wgmma_wait<0>();
  pin(solved), pin(added);

  u32 updates[4], outputs[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) updates[i] = pack_bf16(solved[2 * i], solved[2 * i + 1]);
  pin(updates), pin(state.at);
  wgmma_fence();
  wgmma_rs<BF16, MN_MAJOR>(state.at, updates, operands.writers);
  wgmma_commit();
  const auto output = [&](int i) {
    return fmaf(read[8 + i], factor_for(i, query_scale), added[i]);
  };
#pragma unroll
  for (int i = 0; i < 4; ++i) outputs[i] = pack_bf16(output(2 * i), output(2 * i + 1));
  stmatrix_trans(operands.values, outputs);
  wgmma_wait<0>();
  pin(state.at);
  consumed.arrive();
  if constexpr (!ANY_DECAY) state.decay(decay);
}

// The recurrence's place in the ring of stages.
struct Ring {
  u32 stage = 0, parity = 0;

  DEVICE void advance(State& state, Shared& shared, int tokens) {
    const Operands operands(shared);
    // The shuffle marks the count as uniform, which keeps the descriptors in uniform registers.
    int chunks = __shfl_sync(ALL_LANES, (tokens + CHUNK - 1) / CHUNK, 0);
#pragma unroll 1
    for (; chunks > 0; --chunks) {
      shared.prepared[stage].wait(parity);
      advance_chunk(state, operands.of_stage(stage), shared.sides[stage].factors,
                    shared.consumed[stage]);
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
  }
};

DEVICE void run_recurrence(const Params& p, Shared& shared) {
  const Task& task = shared.task;
  Ring ring;
#pragma unroll 1
  for (int piece = 0; piece < (task.second ? 2 : 1); ++piece) {
    State state;
    if (task.from)
      state.load(*task.from);
    else if (task.source.data)
      state.load(task.source, Relay(shared));
    else
      state.clear(task.job == MAP);

    const int end = piece || !task.second ? task.end : task.second;
    Stops stops;
    for (int position = piece ? task.second : task.begin;;) {
      const auto snapshot = [&](int slot) {
        // The piece before this one has taken those at their common boundary.
        if (position > task.begin || position == 0)
          state.store(p.state(slot, task.head), Relay(shared));
      };
      const int stop = min(stops.after(p, task, position, snapshot), end);
      if (position == end) break;
      ring.advance(state, shared, stop - position);
      position = stop;
    }

    if (task.job == MAP)
      state.store_as_map(task.to[piece * p.heads]);
    else if (task.to)
      state.store(task.to[piece * p.heads]);
    else if (task.target.data)
      state.store(task.target, Relay(shared));
  }
}
