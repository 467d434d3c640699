// The walk along a task's chunks, by two warpgroups that hold the fp32 state [V, K] in wgmma
// accumulators. Value channels are the rows of every product here, and tokens the columns.
#pragma once
#include "stage.cuh"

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
    const u32 token = lane / 16 * 8 + lane % 8, octet = threadIdx.x / 32 * 2 + lane / 8 % 2;
    values = opaque(tiles + tile_offset(VALUES, token, octet));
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
DEVICE void advance_chunk(State<FRAME>& state, const Operands& operands, const Factors& factors,
                          Mbarrier& consumed, bool is_normed) {
  u32 rounded[8][4];
  state.round(rounded);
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
  if (!is_normed) consumed.arrive();  // or the norm is yet to read the outputs
  if constexpr (!ANY_DECAY) state.decay(decay);
}

// The gated norm of a stretch of chunks. Of each, a thread takes eight channels of one token. In
// the preparing warps it takes five times the code, and the loops outgrow the instruction cache.
struct NormedOutputs {
  static constexpr u32 BARRIER = 1 + RECURRENCE_WARPS;  // after those of `Relay`
  const uint4* from;
  uint4* to;
  int left;  // the stretch's tokens, from this thread's on
  u32 spot;  // in a stage's tiles

  static DEVICE int token() { return threadIdx.x / 16; }
  static DEVICE int octet() { return threadIdx.x % 16; }

  DEVICE NormedOutputs(const Params& p, const Task& task, int begin, int end)
      : left(end - begin - token()), spot(opaque(tile_offset(VALUES, token(), octet()))) {
    const int first = task.origin + begin + token(), channel = task.head * HEAD_SIZE + 8 * octet();
    from = reinterpret_cast<uint4*>(p.output_gate.at(first, channel));
    to = reinterpret_cast<uint4*>(p.out.at(first, channel));
  }

  DEVICE uint4 load_gates() const { return left > 0 ? __ldcg(from) : uint4{}; }

  DEVICE void store(const Params& p, Shared& shared, u32 stage, uint4 gates) {
    named_barrier(BARRIER, 32 * RECURRENCE_WARPS);  // a token's channels come from every warp
    const u32 tiles = shared_address(shared.tiles[stage]);
    Octet x[] = {unpack_octet(load_shared<uint4>(tiles + spot))};
    gate_octet(x[0], inverse_rms(x, p.norm_eps), shared.norm_weight.at[octet()], gates);
    shared.consumed[stage].arrive();
    store_global_if(left > 0, to, pack_octet(x[0]));
    from += CHUNK / 8 * p.output_gate.pitch, to += CHUNK / 8 * p.out.pitch, left -= CHUNK;
  }
};

// The recurrence's place in the ring of stages.
struct Ring {
  u32 stage = 0, parity = 0;

  DEVICE void advance(const Params& p, State<FRAME>& state, Shared& shared, int begin, int end) {
    const bool is_normed = NORM && __shfl_sync(ALL_LANES, shared.task.job == OUTPUTS, 0);
    NormedOutputs outputs(p, shared.task, begin, end);
    const Operands operands(shared);
    // The shuffle marks the count as uniform, which keeps the descriptors in uniform registers.
    int chunks = __shfl_sync(ALL_LANES, (end - begin + CHUNK - 1) / CHUNK, 0);
#pragma unroll 1
    for (; chunks > 0; --chunks) {
      shared.prepared[stage].wait(parity);
      const uint4 gates = is_normed ? outputs.load_gates() : uint4{};
      advance_chunk(state, operands.of_stage(stage), shared.sides[stage].factors,
                    shared.consumed[stage], is_normed);
      if (is_normed) outputs.store(p, shared, stage, gates);
      if (++stage == STAGES) stage = 0, parity ^= 1;
    }
  }
};

DEVICE void run_recurrence(const Params& p, Shared& shared) {
  const Task& task = shared.task;
  State<FRAME> state;
  if (task.source.data)
    state.load(task.source, Relay(shared.relay));
  else
    state.clear(task.job == MAP);
  const auto save = [&](Reals slot, Piece* piece) {
    pin(state.at);  // or its scaled copy would be held through the loop over snapshots
    if (task.job == MAP)
      state.store_as_map(*piece);
    else if (piece)
      state.store(*piece);
    else if (slot.data)
      state.store(slot, Relay(shared.relay));
  };

  Ring ring;
  Stops stops;
  for (int position = task.begin;;) {
    const int stop = stops.after(p, task, position, [&](int slot, int entry) {
      // The piece before this one has taken the snapshots at their common boundary.
      if (position == task.begin && position > 0) return;
      save(p.state(slot, task.head),
           task.job == OUTPUTS ? nullptr : &p.snapshot_piece(task.row, entry, task.head));
    });
    if (position == task.end) break;
    ring.advance(p, state, shared, position, stop);
    position = stop;
  }
  save(task.target, task.to);
}
