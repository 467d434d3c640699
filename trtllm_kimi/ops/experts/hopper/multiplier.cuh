// A warpgroup unpacks its panel of weights into registers, and multiplies it by a tile's rows.
//
// The weights are wgmma's A operand and the rows its N axis, so one unpacking serves a whole tile.
// A thread's results sums[half][4j + 2h + e] are those of its weight row (half, h), for tile row
// 8j + 2 (lane % 4) + e. The layout makes its four weight rows neighbours in the output.
#pragma once

#include "pipeline.cuh"

using Batch = u32[2 * BATCH][4];  // the A operands of both halves, for each step

// A thread's share of a chunk.
struct Packed {
  uint4 words[2];
  uint2 scales;

  DEVICE Packed(const Chunk& chunk, int thread)
      : words{chunk.words[0][thread], chunk.words[1][thread]}, scales(chunk.scales[thread / 4]) {}

  DEVICE void unpack(Batch& batch, int first_step) const {
    constexpr u32 FIELDS = 0x81c081c0;  // a bf16 pair's signs, last two exponent bits and next bit
#pragma unroll
    for (int i = 0; i < 2 * BATCH; ++i) {
      const int step = first_step + i / 2, half = i % 2;
      const uint4& four = words[half];
      const u32 word = step == 0 ? four.x : step == 1 ? four.y : step == 2 ? four.z : four.w;
      const u32 bytes = half ? scales.y : scales.x;
      const u32 factors = (step < 2 ? bytes << 7 : bytes >> 1) & 0x7f807f80;  // of h = 0 and 1
      batch[i][0] = scale_bf16<0>(word & FIELDS, factors);
      batch[i][1] = scale_bf16<1>(word << 4 & FIELDS, factors);
      batch[i][2] = scale_bf16<0>((word << 10 | word >> 22) & FIELDS, factors);
      batch[i][3] = scale_bf16<1>((word << 6 & 0x80c080c0) | (word >> 2 & 0x01000100), factors);
      pin(batch[i]);
    }
  }
};

DEVICE float activate(const Params& p, float gate, float up) {
  const float sigmoid = fast_rcp(1 + fast_exp2(-1.442695041f * gate));
  if (EPILOGUE == SILU) return gate * sigmoid * up;
  return p.gain * fast_tanh(p.gate_factor * gate) * sigmoid * fast_tanh(p.up_factor * up);
}

// Where a panel's results go, and its rows' exponents.
struct Target {
  int first_row, rows, panel;
  u32 exponents;
};

struct Multiplier {
  const Params& p;
  Shared& shared;
  const int group, thread;
  Cursor at;

  DEVICE void run() {
    while (true) {
      shared.full[at.stage].wait(at.parity);
      const Work work = shared.work[at.stage];
      const int rows = work.rows, panel = work.panel + group;
      if (rows == 0) return;
      if (panel >= p.end_panel) {
        pass();
        continue;
      }
      const u32 exponents = __ldg(p.row_exponents + (work.expert * p.panels + panel) * 32 + thread / 4);
      follow_previous_group();
      multiply_rounded_up<1, TILE_ROWS / 8>({work.first_row, rows, panel - p.first_panel, exponents});
    }
  }

 private:
  DEVICE void release(u32 stage) {
    __syncwarp();
    if (lane_index() == 0) shared.empty[stage][group].arrive();
  }

  DEVICE void pass() {
#pragma unroll 1
    for (int chunk = 0; chunk < p.chunks; ++chunk, at.advance()) {
      shared.full[at.stage].wait(at.parity);
      release(at.stage);
    }
  }

  // Warpgroups in step would store at the same time, and leave the tensor cores idle meanwhile.
  DEVICE void follow_previous_group() {
    static_assert(LEAD + 1 < STAGES);
    if (LEAD == 0 || group == 0) return;
    Cursor ahead = at;
    ahead.advance(min(LEAD, p.chunks) - 1);
    shared.empty[ahead.stage][group - 1].wait(ahead.parity);
  }

  // wgmma's N is a constant, so each multiple of 8 has its own loop. Each has its own store too:
  // ptxas serialises the wgmmas of loops whose results meet.
  template <int LOW, int HIGH>
  DEVICE void multiply_rounded_up(const Target& target) {
    constexpr int MIDDLE = (LOW + HIGH) / 2;
    if constexpr (LOW == HIGH) {
      float sums[2][4 * LOW] = {};
      multiply(sums);
      store(sums, target);
      __syncwarp();  // or the compiler takes the loops for divergent, and uses no uniform registers
    } else if (target.rows <= 8 * MIDDLE) {
      multiply_rounded_up<LOW, MIDDLE>(target);
    } else {
      multiply_rounded_up<MIDDLE + 1, HIGH>(target);
    }
  }

  // One batch is unpacked while wgmma reads another. None is in flight from one pass of the loop to
  // the next: ptxas would reserve its registers throughout the kernel, for every size's loop.
  template <int COUNT>
  DEVICE void multiply(float (&sums)[2][COUNT]) {
    static_assert(BATCH <= 2);
    Batch batches[2];
    Packed packed(shared.weights[at.stage][group], thread);
    packed.unpack(batches[0], 0);
    int chunks_left = p.chunks;
    pin(sums[0]), pin(sums[1]);
#pragma unroll 1
    do {
#if FENCE
      fence_async_shared();
#endif
      const u32 stage = at.stage;
      const u64 rows = advance(matrix_descriptor<128>(shared_address(shared.rows)), stage * sizeof shared.rows[0]);
#pragma unroll
      for (int step = 0; step < 4; step += BATCH) {
        Batch& batch = batches[step / BATCH % 2];
        if (step) packed.unpack(batch, step);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * BATCH; ++i)
          wgmma_rs<BF16>(sums[i % 2], batch[i], advance(rows, 32 * (step + i / 2)));
        wgmma_commit();
        if (step) wgmma_wait<1>();
      }
      // The last pass reads its own stage again, in place of a branch.
      const Cursor now = at;
      at.advance();
      const Cursor next = --chunks_left ? at : now;
      shared.full[next.stage].wait(next.parity);
      packed = Packed(shared.weights[next.stage][group], thread);
      packed.unpack(batches[0], 0);
      wgmma_wait<0>();
      release(stage);
    } while (chunks_left);
    pin(sums[0]), pin(sums[1]);
  }

  template <int COUNT>
  DEVICE void store(const float (&sums)[2][COUNT], const Target& target) const {
    constexpr int BYTES = GATHERS ? 4 : 8;  // of a row, from one thread
    const int row = thread % 4 * 2;
    const u32 pitch = p.output_pitch;
    char* to = p.output + u64(target.first_row + row) * pitch + (target.panel * 32 + thread / 4) * BYTES;
#pragma unroll
    for (int j = 0; j < COUNT / 4; ++j)
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const auto result = [&](int half, int h) {
          const u32 exponent = target.exponents >> (16 * half + 8 * h) & 0xff;
          return sums[half][4 * j + 2 * h + e] * __uint_as_float(exponent << 23);
        };
        if (j == COUNT / 4 - 1 && 8 * j + row + e >= target.rows) continue;
        char* place = to + u64(8 * j + e) * pitch;
        if constexpr (GATHERS)
          *reinterpret_cast<u32*>(place) = pack_bf16(activate(p, result(0, 0), result(1, 0)),
                                                     activate(p, result(0, 1), result(1, 1)));
        else
          *reinterpret_cast<uint2*>(place) = {pack_bf16(result(0, 0), result(0, 1)),
                                              pack_bf16(result(1, 0), result(1, 1))};
      }
  }
};
