// A chunk's way between global memory and its stage, by one warp: two tokens an instruction.
#pragma once
#include "gate.cuh"

DEVICE int first_token() { return lane_index() / 16; }
DEVICE int my_octet() { return lane_index() % 16; }

DEVICE u32 my_spot(u32 tiles, Tile tile, int pair) {
  return (tiles + tile_offset(tile, first_token(), my_octet()) ^ pair % 4 * 32) + pair * 256;
}

DEVICE i64 my_element(i64 pitch, int token, int head) {
  return (token + first_token()) * pitch + (head * HEAD_SIZE + my_octet() * 8);
}

// Tokens from `count` on become zeros.
DEVICE void load_tile(u32 tiles, Tile tile, Rows rows, int token, int head, int count) {
  const u16* from = rows.data + my_element(rows.pitch, token, head);
#pragma unroll
  for (int pair = 0; pair < CHUNK / 2; ++pair, from += 2 * rows.pitch)
    cp_async<16>(my_spot(tiles, tile, pair), from, first_token() + 2 * pair < count);
}

// Activated gates may be fp32, which would not fit the tile: they are converted on the way.
template <bool IS_BF16>
DEVICE void load_log_decays(const Params& p, u32 tiles, int token, int head, int count) {
  constexpr int WORDS = IS_BF16 ? 1 : 2;
  uint4 words[CHUNK / 2][WORDS] = {};
#pragma unroll
  for (int pair = 0; pair < CHUNK / 2; ++pair) {
    const void* from = (p.g + my_element(p.g_pitch, token + 2 * pair, head)).data;
#pragma unroll
    for (int i = 0; i < WORDS; ++i)
      if (first_token() + 2 * pair < count) words[pair][i] = static_cast<const uint4*>(from)[i];
  }
  const auto convert = [](u32 low, u32 high) {
    constexpr float unit = LOG2E * DECAY_UNIT;
    return pack_decays(__uint_as_float(low) * unit, __uint_as_float(high) * unit);
  };
  const auto widen = [&](u32 both) { return convert(both << 16, both & 0xffff0000); };
#pragma unroll
  for (int pair = 0; pair < CHUNK / 2; ++pair) {
    const uint4 a = words[pair][0], b = words[pair][WORDS - 1];
    store_shared(
        my_spot(tiles, GATES, pair),
        IS_BF16 ? uint4{widen(a.x), widen(a.y), widen(a.z), widen(a.w)}
                : uint4{convert(a.x, a.y), convert(a.z, a.w), convert(b.x, b.y), convert(b.z, b.w)});
  }
}

// Returns once the chunk has landed. Past `count`, a key and a beta of zero leave the state alone.
DEVICE void load_chunk(const Params& p, const Task& task, u32 tiles, Factors& factors, Cursor at) {
  const int token = task.origin + at.position, count = at.count(), head = task.head;
  load_tile(tiles, KEYS, p.k, token, head, count);
  load_tile(tiles, QUERIES, p.q, token, head, task.job == OUTPUTS ? count : 0);
  load_tile(tiles, VALUES, p.v, token, head, task.job == MAP ? 0 : count);
  if constexpr (GATE != LOG_DECAY)
    load_tile(tiles, GATES, {static_cast<u16*>(p.g.data), p.g_pitch}, token, head, count);
  else if (p.g.is_bf16())
    load_log_decays<true>(p, tiles, token, head, count);
  else
    load_log_decays<false>(p, tiles, token, head, count);
  cp_async_commit();

  const int lane = lane_index();
  float beta = 0;
  if (lane < count) {
    beta = p.beta[(token + lane) * p.beta_pitch + head];
    if (p.beta_is_raw) beta = fast_rcp(1 + fast_exp2(-LOG2E * beta));
  }
  if (lane < CHUNK) factors.beta[column_owner(lane)][column_rank(lane)] = beta;
  cp_async_wait<0>();
  __syncwarp();
}

// A lane reads just the bytes that its own next load overwrites, so no barrier lies between.
DEVICE void store_outputs(const Params& p, const Task& task, u32 tiles, Cursor at) {
  u16* to = p.out.data + my_element(p.out.pitch, task.origin + at.position, task.head);
  uint4 words[CHUNK / 2];
#pragma unroll
  for (int pair = 0; pair < CHUNK / 2; ++pair)
    words[pair] = load_shared<uint4>(my_spot(tiles, VALUES, pair));
#pragma unroll
  for (int pair = 0; pair < CHUNK / 2; ++pair, to += 2 * p.out.pitch)
    if (first_token() + 2 * pair < at.count()) __stwb(reinterpret_cast<uint4*>(to), words[pair]);
}

// By the whole block.
DEVICE void zero_outputs(const Params& p, int head, int begin, int end) {
  for (int token = begin + threadIdx.x / 32 * 2; token + first_token() < end;
       token += blockDim.x / 16)
    *reinterpret_cast<uint4*>(p.out.data + my_element(p.out.pitch, token, head)) = uint4{};
}
