// A chunk's way between global memory and its stage, by one warp.
#pragma once
#include "gate.cuh"

// Where lanes move data themselves, each takes 16 bytes of every second token.
DEVICE int my_token(int pair) { return 2 * pair + lane_index() / 16; }
DEVICE u32 my_spot(u32 tiles, int tile, int pair) {
  return tiles + tile_offset(tile, my_token(pair), lane_index() % 16);
}
DEVICE i64 my_element(i64 pitch, int token, int head) {
  return (token + my_token(0)) * pitch + (head * HEAD_SIZE + lane_index() % 16 * 8);
}

DEVICE uint4* my_output(Rows rows, int token, int head) {
  return reinterpret_cast<uint4*>(rows.data + my_element(rows.pitch, token, head));
}

// A map's values are zero, so they are loaded from past the tensor's end.
DEVICE int first_token(const Params& p, const Task& task, int tile, Cursor at) {
  return tile == VALUES && task.job == MAP ? p.tokens : task.origin + at.position;
}

DEVICE int first_channel(const Params& p, int head, int tile) {
  return (GATE_PER_HEAD && tile <= QUERIES ? head / p.group : head) * HEAD_SIZE;
}

// The copy engine leaves out fp32 gates, which would not fit their tile, and a gate a head.
constexpr int LAST_COPIED_INPUT = GATE == LOG_DECAY_FP32 || GATE_PER_HEAD ? QUERIES : GATES;
DEVICE const float* fp32_gates(const Params& p) { return static_cast<float*>(p.g.data); }

// By one lane.
template <int FIRST, int LAST>
DEVICE void request_tiles(const Params& p, const Task& task, u32 tiles, Cursor at,
                          Mbarrier& landed) {
  landed.arrive_expecting((LAST - FIRST + 1) * 2 * TILE_PITCH);
#pragma unroll
  for (int i = 2 * FIRST; i < 2 * LAST + 2; ++i)
    tma_load(tiles + tile_offset(i / 2, 0, i % 2 * 8), p.inputs[i / 2],
             {first_channel(p, task.head, i / 2) + i % 2 * 64, first_token(p, task, i / 2, at)},
             landed);
}

// Into L2, since the warp will wait for them.
DEVICE void prefetch_fp32_gates(const Params& p, const Task& task, Cursor at) {
  const i64 token = task.origin + at.position + lane_index();
  if (lane_index() < at.count())
    bulk_prefetch(fp32_gates(p) + (token * p.g_pitch + task.head * HEAD_SIZE), HEAD_SIZE * 4);
}

DEVICE void load_fp32_gates(const Params& p, const Task& task, u32 tiles, Cursor at) {
  const float* from = fp32_gates(p) + my_element(p.g_pitch, task.origin + at.position, task.head);
  float4 gates[CHUNK / 2][2] = {};
#pragma unroll
  for (int i = 0; i < CHUNK; ++i)
    if (my_token(i / 2) < at.count())
      gates[i / 2][i % 2] =
          __ldg(reinterpret_cast<const float4*>(from + i / 2 * 2 * p.g_pitch) + i % 2);
  const auto convert = [](float low, float high) {
    return pack_decays(low * (LOG2E * DECAY_UNIT), high * (LOG2E * DECAY_UNIT));
  };
#pragma unroll
  for (int pair = 0; pair < CHUNK / 2; ++pair) {
    const float4 a = gates[pair][0], b = gates[pair][1];
    store_shared(my_spot(tiles, GATES, pair),
                 uint4{convert(a.x, a.y), convert(a.z, a.w), convert(b.x, b.y), convert(b.z, b.w)});
  }
  __syncwarp();
}

// Of a value for each token and head, lane i takes token i's, or the chunk's last.
DEVICE i64 lane_token(const Task& task, Cursor at) {
  return task.origin + at.position + min(lane_index(), at.count() - 1);
}

DEVICE float load_head_gate(const Params& p, const Task& task, Cursor at) {
  return p.g[lane_token(task, at) * p.g_pitch + task.head];
}

// The bits are not looked at here, so that nothing waits for them yet.
DEVICE u32 load_beta(const Params& p, const Task& task, Cursor at) {
  const i64 token = lane_token(task, at);
  const void* from = (p.beta + (token * p.beta_pitch + task.head)).data;
  return p.beta.is_bf16() ? *static_cast<const u16*>(from) : *static_cast<const u32*>(from);
}

// Boxes are whole, so a short chunk ends in other rows' tokens, or in garbage. They are replaced
// by tokens that leave the state alone.
DEVICE void blank_tail(u32 tiles, int first_tile, int last_tile, int count) {
  if (count == CHUNK) return;
#pragma unroll 1
  for (int tile = first_tile; tile <= last_tile; ++tile) {
    const u32 blank = tile == GATES ? NO_DECAY : 0;
#pragma unroll 1
    for (int pair = count / 2; pair < CHUNK / 2; ++pair)
      if (my_token(pair) >= count)
        store_shared(my_spot(tiles, tile, pair), uint4{blank, blank, blank, blank});
  }
  __syncwarp();
}

// The elected lane must wait for its stores before the VALUES tile is loaded again.
DEVICE void store_outputs(const Params& p, const Task& task, u32 tiles, Cursor at) {
  const bool is_final = !NORM && task.job == OUTPUTS;
  const int token = task.origin + at.position, head = is_final ? task.head : 0;
  const int row = is_final ? token : p.partial_row(task.job, task.head, token);
  if (at.count() < CHUNK) {
#pragma unroll 1
    for (int pair = 0; my_token(pair) < at.count(); ++pair)
      __stwb(my_output(is_final ? p.out : p.partials, row + 2 * pair, head),
             load_shared<uint4>(my_spot(tiles, VALUES, pair)));
    __syncwarp();
  } else if (elect_one()) {
    fence_async_shared();  // on behalf of the warps that wrote the tile
#pragma unroll
    for (int half = 0; half < 2; ++half)
      tma_store(p.outputs[!is_final], {head * HEAD_SIZE + 64 * half, row},
                tiles + tile_offset(VALUES, 0, 8 * half));
    store_commit();
  }
}

// Into L2, for the norm in recurrence.cuh. A lane takes half a token.
DEVICE void prefetch_output_gates(const Params& p, const Task& task, Cursor at) {
  const int token = task.origin + at.position + min(lane_index() / 2, at.count() - 1);
  prefetch_line(p.output_gate.at(token, task.head * HEAD_SIZE + lane_index() % 2 * 64));
}

// By the whole block.
DEVICE void zero_outputs(const Params& p, int head, int begin, int end) {
  for (int token = begin + threadIdx.x / 32 * 2; token + my_token(0) < end;
       token += blockDim.x / 16)
    *my_output(p.out, token, head) = uint4{};
}
