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
    const int row = threadIdx.x / 32 * 16 + lane_index() / 4;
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

  DEVICE void decay(const float4 (&by)[8]) {
#pragma unroll
    for (int i = 0; i < 64; ++i) at[i] *= factor_for(i, by[i / 8]);
  }
};

DEVICE void load_decay(float4 (&to)[8], const Factors& factors) {
#pragma unroll
  for (int i = 0; i < 8; ++i)
    to[i] = reinterpret_cast<const float4*>(factors.decay[lane_index() % 4])[i];
}

DEVICE float4 token_factors(const float (&table)[4][4]) {
  return *reinterpret_cast<const float4*>(table[lane_index() % 4]);
}

DEVICE u64 small_operand(const u16* matrix) {
  return matrix_descriptor<0>(shared_address(matrix), 128, 256);
}

// With S the state:  [X | O] = S [keys | queries]^T;  U = (V - X) solve^T;  O += U readout^T;
// S += U writers. With bounded decay the writers are taken back to the chunk's start, so the state
// decays after the update; otherwise they are taken to its end, and it decays before.
DEVICE void advance_chunk(State& state, u32 tiles, const Factors& factors, Mbarrier& consumed) {
  const int lane = lane_index();
  const u32 values_at =
      tiles + tile_offset(VALUES, lane / 16 * 8 + lane % 8, threadIdx.x / 32 * 2 + lane / 8 % 2);
  const u64 readers = matrix_descriptor<128>(tiles);
  const u64 writers = matrix_descriptor<128>(tiles + GATES * TILE_PITCH, 1024, HALF_PITCH);

  u32 rounded[8][4];
#pragma unroll
  for (int i = 0; i < 32; ++i) rounded[i / 4][i % 4] = pack_bf16(state.at[2 * i], state.at[2 * i + 1]);
  float read[16];
#pragma unroll
  for (int step = 0; step < 8; ++step) pin(rounded[step]);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 8; ++step)
    wgmma_rs<BF16>(read, rounded[step], advance(readers, at_step(0, step)), step > 0);
  wgmma_commit();
  u32 residuals[4];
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
  float solved[8];
  pin(residuals);
  wgmma_fence();
  wgmma_rs<BF16>(solved, residuals, small_operand(factors.solve), false);
  wgmma_commit();
  float outputs[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) outputs[i] = read[8 + i] * factor_for(i, query_scale);
  float4 decay[8];
  if constexpr (ANY_DECAY) {
    load_decay(decay, factors);
    state.decay(decay);
  }
  wgmma_wait<0>();
  pin(solved);

  u32 updates[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) updates[i] = pack_bf16(solved[2 * i], solved[2 * i + 1]);
  pin(updates), pin(outputs), pin(state.at);
  wgmma_fence();
  wgmma_rs<BF16>(outputs, updates, small_operand(factors.readout));
  wgmma_commit();
  wgmma_rs<BF16, MN_MAJOR>(state.at, updates, writers);
  wgmma_commit();
  if constexpr (!ANY_DECAY) load_decay(decay, factors);
  wgmma_wait<1>();
  pin(outputs);

  u32 results[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) results[i] = pack_bf16(outputs[2 * i], outputs[2 * i + 1]);
  stmatrix_trans(values_at, results);
  wgmma_wait<0>();
  pin(state.at);
  __syncwarp();
  if (lane == 0) consumed.arrive();
  if constexpr (!ANY_DECAY) state.decay(decay);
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
  int stage = 0, parity = 0;
  for (int position = task.begin;;) {
    save_state(p, task, state, position);
    if (position == task.end) return;
    const int stop = next_stop(p, task, position);
    // The shuffle marks the count as uniform, which keeps the descriptors in uniform registers.
    int chunks = __shfl_sync(ALL_LANES, (stop - position + CHUNK - 1) / CHUNK, 0);
#pragma unroll 1
    for (; chunks > 0; --chunks) {
      shared.prepared[stage].wait(parity);
      advance_chunk(state, shared_address(shared.tiles[stage]), shared.factors[stage],
                    shared.consumed[stage]);
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
    position = stop;
  }
}
