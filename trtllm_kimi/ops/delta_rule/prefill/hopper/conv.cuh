// The causal convolution and SiLU of k, q and v, in place in a stage's tiles. One warp, in which a
// lane takes four channels of every token.
#pragma once
#include "transfer.cuh"

// The tile of `Params::raw[input]`.
DEVICE constexpr int tile_of(int input) { return input < 2 ? input : VALUES; }

// By 384 threads. The taps are halved for silu(2h) = h + h tanh(h), and a short kernel gets zeros.
DEVICE void load_taps(const Params& p, Shared& shared, int head, int thread) {
  const int input = thread / HEAD_SIZE, channel = thread % HEAD_SIZE, length = p.windows.length;
  const int row = p.first_conv_channel(input) + first_channel(p, head, tile_of(input));
  const Reals newest = p.conv_weight + ((row + channel) * (length + 1) + length);
  const auto tap = [&](int age) { return age <= length ? newest[-age] / 2 : 0.f; };
  shared.half_taps[input][channel % 4][channel / 4] = {tap(3), tap(2), tap(1), tap(0)};
}

// By the recurrence's warps, which have time until the first chunk is prepared.
DEVICE void load_window(const Params& p, Shared& shared) {
  const Task& task = shared.task;
  if (task.begin > 0) return;
  const i64 slot = p.source_slot(task.row);
#pragma unroll
  for (int i = threadIdx.x; i < 3 * HEAD_SIZE; i += 32 * RECURRENCE_WARPS) {
    const int input = i / HEAD_SIZE, channel = i % HEAD_SIZE;
    const int first = p.first_conv_channel(input) + first_channel(p, task.head, tile_of(input));
    u16 values[HISTORY];
#pragma unroll
    for (int t = 0; t < HISTORY; ++t)
      values[t] = p.windows.read(slot, first + channel, t - HISTORY);
#pragma unroll
    for (int t = 0; t < HISTORY; ++t) shared.window[input][t][channel] = values[t];
  }
  shared.window_landed.arrive();
}

// Starts to fetch the tokens before a chunk. Those before the row's first come from its window.
DEVICE void request_history(const Params& p, Shared& shared, const Task& task, Side& side,
                            Cursor at, Mbarrier& landed) {
  constexpr u32 BYTES = sizeof side.history[0][0];
  const int first = at.position - HISTORY, from_window = max(-first, 0);
  if (elect_one()) {
    landed.arrive_expecting(3 * (HISTORY - from_window) * BYTES);
#pragma unroll
    for (int input = 0; input < 3; ++input) {
      const u16* from =
          p.raw[input].at(task.origin + at.position, first_channel(p, task.head, tile_of(input)));
#pragma unroll
      for (int i = HISTORY - 1; i >= 0; --i) {
        from -= p.raw[input].pitch;
        if (i < from_window) continue;
        bulk_load(shared_address(side.history[input][i]), from, BYTES, landed);
      }
    }
  }
  if (from_window > 0) shared.window_landed.wait(0);
#pragma unroll 1
  for (int i = 0; i < from_window; ++i) {
#pragma unroll
    for (int input = 0; input < 3; ++input)
      side.history[input][i][lane_index()] =
          reinterpret_cast<const uint2*>(shared.window[input][at.position + i])[lane_index()];
  }
}

DEVICE void convolve_tile(const Shared& shared, const Side& side, u32 tiles, int input) {
  const int lane = lane_index();
  const u32 first = tiles + tile_offset(tile_of(input), 0, lane / 2) + lane % 2 * 8;
  const auto address = [&](int token) { return (first ^ token % 8 * 16) + token * 128; };
  float4 taps[4];
  uint2 raw[HISTORY + CHUNK];
#pragma unroll
  for (int i = 0; i < 4; ++i) taps[i] = shared.half_taps[input][i][lane];
#pragma unroll
  for (int i = 0; i < HISTORY + CHUNK; ++i)
    raw[i] = i < HISTORY ? side.history[input][i][lane] : load_shared<uint2>(address(i - HISTORY));
#pragma unroll
  for (int token = 0; token < CHUNK; ++token) {
    const auto output = [&](int channel) {
      const auto x = [&](int tap) {
        const float2 pair = unpack_bf16(channel < 2 ? raw[token + tap].x : raw[token + tap].y);
        return channel % 2 ? pair.y : pair.x;
      };
      const float4 w = taps[channel];
      const float half = fmaf(x(3), w.w, fmaf(x(2), w.z, fmaf(x(1), w.y, x(0) * w.x)));
      return fmaf(half, fast_tanh(half), half);
    };
    store_shared(address(token),
                 uint2{pack_bf16(output(0), output(1)), pack_bf16(output(2), output(3))});
  }
}

// k, q and the history have landed. v was requested later, and is waited for here.
DEVICE void convolve(const Shared& shared, const Task& task, const Side& side, u32 tiles,
                     Mbarrier& values_landed, u32 parity) {
#pragma unroll 1
  for (int input = 0; input < 3; ++input) {
    if (tile_of(input) == VALUES) {
      values_landed.wait(parity);
      if (task.job == MAP) break;
    }
    convolve_tile(shared, side, tiles, input);
  }
  __syncwarp();
}
