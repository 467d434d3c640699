// The walk along a task's chunks, by two warpgroups that hold the fp32 state [V, K] in wgmma
// accumulators. Value channels are the rows of every product here, and tokens the columns.
#pragma once
#include "stage.cuh"

// Of the factors for a thread's four columns among 16, the one for accumulator entry `i`.
DEVICE float factor_for(int i, float4 four) {
  return i & 4 ? (i & 1 ? four.w : four.z) : (i & 1 ? four.y : four.x);
}

struct State {
  float at[64];  // [4j + 2h + e]: row 16 * warp + 8h + g, column 8j + 2c + e

  // The first of the two elements in at[2 * pair] and the next, within a [V, K] matrix.
  static DEVICE int element(int pair) {
    const int row = threadIdx.x / 32 % 8 * 16 + lane_index() / 4;
    return row * HEAD_SIZE + lane_index() % 4 * 2 + (pair % 2 * 8 * HEAD_SIZE + pair / 2 * 8);
  }

  template <class Reader>
  DEVICE void fill(Reader read) {
#pragma unroll
    for (int pair = 0; pair < 32; ++pair) {
      const float2 x = read(element(pair));
      at[2 * pair] = x.x / FRAME_SCALE;
      at[2 * pair + 1] = x.y / FRAME_SCALE;
    }
  }

  DEVICE void load(const Task& task) {
    const void* from = task.source.data;
    const float diagonal = task.job == MAP;
    if (!from)
      fill([&](int i) {
        const int above = i % HEAD_SIZE - i / HEAD_SIZE;
        return make_float2(above == 0 ? diagonal : 0.f, above == -1 ? diagonal : 0.f);
      });
    else if (task.source.is_bf16())
      fill([&](int i) { return unpack_bf16(static_cast<const u32*>(from)[i / 2]); });
    else
      fill([&](int i) { return static_cast<const float2*>(from)[i / 2]; });
  }

  template <class Writer>
  DEVICE void drain(Writer write) const {
#pragma unroll
    for (int pair = 0; pair < 32; ++pair)
      write(element(pair), at[2 * pair] * FRAME_SCALE, at[2 * pair + 1] * FRAME_SCALE);
  }

  DEVICE void store(Reals to) const {
    if (to.is_bf16())
      drain([&](int i, float x, float y) { static_cast<u32*>(to.data)[i / 2] = pack_bf16(x, y); });
    else
      drain([&](int i, float x, float y) { __stwb(static_cast<float2*>(to.data) + i / 2, {x, y}); });
  }

  // The 16 channels of `step`.
  DEVICE void decay(int step, float4 by) {
#pragma unroll
    for (int i = 8 * step; i < 8 * step + 8; ++i) at[i] *= factor_for(i, by);
  }
};

// A chunk's decay, for the channels that a thread holds.
struct Decay {
  float4 by_step[8];

  DEVICE void load(const Factors& factors) {
#pragma unroll
    for (int step = 0; step < 8; ++step)
      by_step[step] = reinterpret_cast<const float4*>(factors.decay[lane_index() % 4])[step];
  }
  DEVICE void clear() {
#pragma unroll
    for (int step = 0; step < 8; ++step) by_step[step] = {1, 1, 1, 1};
  }
  DEVICE void apply(State& state) const {
#pragma unroll
    for (int step = 0; step < 8; ++step) state.decay(step, by_step[step]);
  }
};

DEVICE float4 token_factors(const float (&table)[4][4]) {
  return *reinterpret_cast<const float4*>(table[lane_index() % 4]);
}

// A stage's wgmma operands.
struct Operands {
  u64 readers, writers, solve, readout;

  DEVICE Operands(const Shared& shared) {
    const u32 tiles = shared_address(shared.tiles[0]);
    readers = matrix_descriptor<128>(tiles);
    writers = matrix_descriptor<128>(tiles + GATES * TILE_PITCH, 1024, HALF_PITCH);
    solve = matrix_descriptor<0>(shared_address(shared.factors[0].solve), 128, 256);
    readout = matrix_descriptor<0>(shared_address(shared.factors[0].readout), 128, 256);
  }
  DEVICE Operands of_stage(u32 stage) const {
    const u32 tiles = stage * (2 * HALF_PITCH / 16), factors = stage * u32(sizeof(Factors) / 16);
    Operands moved = *this;
    moved.readers += tiles, moved.writers += tiles, moved.solve += factors, moved.readout += factors;
    return moved;
  }
};

#ifndef X_BATCH
#define X_BATCH 2
#endif
// S [keys | queries]^T. Each batch of wgmmas runs while the next part of the state is rounded.
DEVICE void read_state(float (&read)[16], u32 (&rounded)[8][4], State& state, const Decay& owed,
                       u64 readers) {
#pragma unroll
  for (int first = 0; first < 8; first += X_BATCH) {
#pragma unroll
    for (int step = first; step < first + X_BATCH; ++step) {
      if constexpr (!ANY_DECAY) state.decay(step, owed.by_step[step]);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        rounded[step][i] = pack_bf16(state.at[8 * step + 2 * i], state.at[8 * step + 2 * i + 1]);
      pin(rounded[step]);
    }
    wgmma_fence();
#pragma unroll
    for (int step = first; step < first + X_BATCH; ++step)
      wgmma_rs<BF16>(read, rounded[step], readers + at_step(0, step) / 16, step > 0);
    wgmma_commit();
    wgmma_wait<1>();  // without this, ptxas waits for the whole batch at the next fence
  }
}

// With S the state:  [X | O] = S [keys | queries]^T;  U = (V - X) solve^T;  O += U readout^T;
// S += U writers. With any decay the writers are taken to the chunk's end, and the state decays
// before the update. With bounded decay they are taken back to its start, and the state still owes
// `decay` on return.
DEVICE void advance_chunk(State& state, Decay& decay, const Operands& operands, u32 values_at,
                          const Factors& factors) {
  u32 residuals[4], rounded[8][4];
  float read[16];
  read_state(read, rounded, state, decay, operands.readers);
  ldmatrix_trans(residuals, values_at);
  const float4 key_scale = token_factors(factors.key_scale);
  const float4 query_scale = token_factors(factors.query_scale);
  wgmma_wait<0>();
  pin(read);

#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 v = unpack_bf16(residuals[i]);
    residuals[i] = pack_bf16(fmaf(-read[2 * i], factor_for(2 * i, key_scale), v.x),
                             fmaf(-read[2 * i + 1], factor_for(2 * i + 1, key_scale), v.y));
  }
  float solved[8], outputs[8];
  pin(residuals);
  wgmma_fence();
  wgmma_rs<BF16>(solved, residuals, operands.solve, false);
  wgmma_commit();
  decay.load(factors);
#pragma unroll
  for (int i = 0; i < 8; ++i) outputs[i] = read[8 + i] * factor_for(i, query_scale);
  if constexpr (ANY_DECAY) decay.apply(state);
  wgmma_wait<0>();
  pin(solved);

  u32 updates[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) updates[i] = pack_bf16(solved[2 * i], solved[2 * i + 1]);
  pin(updates), pin(outputs), pin(state.at);
  wgmma_fence();
  wgmma_rs<BF16>(outputs, updates, operands.readout);
  wgmma_commit();
  wgmma_rs<BF16, MN_MAJOR>(state.at, updates, operands.writers);
  wgmma_commit();
  wgmma_wait<1>();
  pin(outputs);

  u32 results[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) results[i] = pack_bf16(outputs[2 * i], outputs[2 * i + 1]);
  stmatrix_trans(values_at, results);
  wgmma_wait<0>();
  pin(state.at);
}

// Writes the state wherever it is due after `position` tokens of the row.
DEVICE void save_state(const Params& p, const Task& task, const State& state, int position) {
  // The piece before this one has taken the snapshots at their common boundary.
  const int snapshots = position > task.begin || position == 0 ? task.snapshots : 0;
#pragma unroll 1
  for (int entry = 0; entry <= snapshots; ++entry) {
    Reals to = {};
    if (entry == snapshots) {
      if (position == task.end) to = task.target;
    } else if (const Snapshot s = snapshot_of(p, task, entry); s.position == position) {
      to = p.state(s.slot, task.head);
    }
    if (to.data) state.store(to);
  }
}

DEVICE void run_recurrence(const Params& p, Shared& shared) {
  const Task& task = shared.task;
  State state;
  state.load(task);
  const Operands operands(shared);
  const int lane = lane_index();
  const u32 values_at = shared_address(shared.tiles[0]) +
      tile_offset(VALUES, lane / 16 * 8 + lane % 8, threadIdx.x / 32 % 8 * 2 + lane / 8 % 2);
  u32 stage = 0, parity = 0;
  for (int position = task.begin;;) {
    save_state(p, task, state, position);
    if (position == task.end) return;
    const int stop = next_stop(p, task, position);
    // The shuffle marks the count as uniform, which keeps the descriptors in uniform registers.
    int chunks = __shfl_sync(ALL_LANES, (stop - position + CHUNK - 1) / CHUNK, 0);
    Decay decay;
    decay.clear();
#pragma unroll 1
    for (; chunks > 0; --chunks) {
      shared.prepared[stage].wait(parity);
      advance_chunk(state, decay, operands.of_stage(stage), values_at + stage * 2 * HALF_PITCH,
                    shared.factors[stage]);
      __syncwarp();
      if (elect_one()) shared.consumed[stage].arrive();
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    if constexpr (!ANY_DECAY) decay.apply(state);
    position = stop;
  }
}
