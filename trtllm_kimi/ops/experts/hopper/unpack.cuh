// From a chunk's 4-bit weights to wgmma's register operands. layout.py explains the bits.
#pragma once

#include "pipeline.cuh"

constexpr int STEPS = CHUNK_ROW_BYTES / 32;  // the wgmmas along a chunk
using Batch = u32[2 * BATCH][4];             // the operands of both halves, for each step

// A thread's share of a chunk.
struct Packed {
  uint4 words[2];
  uint2 scales;

  DEVICE Packed(const Chunk& chunk, int thread)
      : words{chunk.words[0][thread], chunk.words[1][thread]}, scales(chunk.scales[thread / 4]) {}

  DEVICE void unpack(Batch& batch, int first_step) const {
#pragma unroll
    for (int i = 0; i < 2 * BATCH; ++i) {
      if constexpr (FP8) to_e4m3(batch[i], i % 2, first_step + i / 2);
      else to_bf16(batch[i], i % 2, first_step + i / 2);
      pin(batch[i]);
    }
  }

 private:
  DEVICE void to_bf16(u32 (&a)[4], int half, int index) const {
    constexpr u32 FIELDS = 0x81c081c0;
    const uint4& four = words[half];
    const u32 word = index == 0 ? four.x : index == 1 ? four.y : index == 2 ? four.z : four.w;
    const u32 bytes = half ? scales.y : scales.x;
    u32 factors = (index < 2 ? bytes << 7 : bytes >> 1) & 0x7f807f80;  // of h = 0 and 1
    if (FP8) factors = scale_bf16<0>(factors, (127 - 115) << 7);
    a[0] = scale_bf16<0>(word & FIELDS, factors);
    a[1] = scale_bf16<1>(word << 4 & FIELDS, factors);
    a[2] = scale_bf16<0>((word << 10 | word >> 22) & FIELDS, factors);
    a[3] = scale_bf16<1>((word << 6 & 0x80c080c0) | (word >> 2 & 0x01000100), factors);
  }

  // A bf16 that is 2^-120 times an E4M3 value holds it in its sign and bits 10 to 4. So the weights
  // come out 32 times as large as in bf16, and exact down to 2^-14 of their row's largest scale.
  DEVICE void to_e4m3(u32 (&a)[4], int half, int step) const {
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      u32 pairs[4];
      to_bf16(pairs, half, 2 * step + j);
#pragma unroll
      for (u32& pair : pairs) pair = pair << 4 | (pair & 0x80008000);
#pragma unroll
      for (int h = 0; h < 2; ++h) a[2 * j + h] = __byte_perm(pairs[h], pairs[2 + h], 0x7531);
    }
  }
};
