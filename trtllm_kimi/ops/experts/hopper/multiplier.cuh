// A warpgroup unpacks its panel of weights into registers, and multiplies it by a tile's rows.
//
// The weights are wgmma's A operand and the rows its N axis, so one unpacking serves a whole tile.
// A thread's results sums[half][4j + 2h + e] are those of its weight row (half, h), for tile row
// 8j + 2 (lane % 4) + e. The layout makes its four weight rows neighbours in the output.
#pragma once

#include "unpack.cuh"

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
  const Slice slice;
  const int group, thread;
  Cursor at;

  DEVICE void run() {
    while (true) {
      slice.ring.full[at.stage].wait(at.parity);
      const Work work = slice.ring.work[at.stage];
      if (work.rows == 0) return;
      if (const int panel = work.panel + group; panel < p.end_panel) {
        const int index = work.expert * p.panels + panel;
        const u32 exponents = __ldg(p.row_exponents + index * 32 + thread / 4);
        take<1, TILE_ROWS / 8>({work.first_row, work.rows, panel - p.first_panel, exponents});
      } else {
        pass();
      }
    }
  }

 private:
  DEVICE void release(u32 stage) const {
    __syncwarp();
    slice.ring.empty[stage].arrive();
  }

  DEVICE void pass() {
#pragma unroll 1
    for (int chunk = 0; chunk < slice.chunks; ++chunk, at.advance()) {
      slice.ring.full[at.stage].wait(at.parity);
      release(at.stage);
    }
  }

  // wgmma's N is a constant, so each multiple of 8 rows, from LOW to HIGH eights, has its own code.
  template <int LOW, int HIGH>
  DEVICE void take(const Target& target) {
    constexpr int MIDDLE = (LOW + HIGH) / 2;
    if constexpr (LOW == HIGH) {
      float sums[2][4 * LOW] = {};
      multiply(sums);
      if constexpr (SLICES > 1) add_slices(sums);
      if (slice.index == 0) store(sums, target);
      __syncwarp();  // or the compiler takes the loops for divergent, and uses no uniform registers
    } else if (target.rows <= 8 * MIDDLE) {
      take<LOW, MIDDLE>(target);
    } else {
      take<MIDDLE + 1, HIGH>(target);
    }
  }

  // One batch is unpacked while wgmma reads another. None is in flight from one pass of the loop to
  // the next: ptxas would reserve its registers throughout the kernel, for every size's loop.
  template <int COUNT>
  DEVICE void multiply(float (&sums)[2][COUNT]) {
    static_assert(STEPS % (2 * BATCH) == 0);
    Ring& ring = slice.ring;
    Batch batches[2];
    Packed packed(ring.weights[at.stage][group], thread);
    packed.unpack(batches[0], 0);
    int chunks_left = slice.chunks;
    pin(sums[0]), pin(sums[1]);
#pragma unroll 1
    do {
      fence_async_shared();  // cp.async wrote the rows
      const Cursor now = at;
      const u64 rows = advance(matrix_descriptor<CHUNK_ROW_BYTES>(shared_address(ring.rows)),
                               now.stage * sizeof ring.rows[0]);
#pragma unroll
      for (int step = 0; step < STEPS; step += BATCH) {
        Batch& batch = batches[step / BATCH % 2];
        if (step) packed.unpack(batch, step);
        wgmma_fence();
#pragma unroll
        for (int i = 0; i < 2 * BATCH; ++i)
          wgmma_rs<FP8 ? E4M3 : BF16>(sums[i % 2], batch[i], advance(rows, 32 * (step + i / 2)));
        wgmma_commit();
        if (step) wgmma_wait<1>();
      }
      // The last pass reads its own stage again, in place of a branch.
      at.advance();
      const Cursor next = --chunks_left ? at : now;
      ring.full[next.stage].wait(next.parity);
      packed = Packed(ring.weights[next.stage][group], thread);
      packed.unpack(batches[0], 0);
      wgmma_wait<0>();
      release(now.stage);
    } while (chunks_left);
    pin(sums[0]), pin(sums[1]);
  }

  template <int COUNT>
  DEVICE void add_slices(float (&sums)[2][COUNT]) const {
    float* handed = shared_storage<Shared>().handed_sums() + thread;
    if (slice.index > 0)
#pragma unroll
      for (int i = 0; i < 2 * COUNT; ++i)
        handed[((slice.index - 1) * TILE_ROWS + i) * 128] = sums[i / COUNT][i % COUNT];
    named_barrier(SLICE_BARRIER, MULTIPLIERS);
    if (slice.index == 0)
#pragma unroll
      for (int other = 0; other < SLICES - 1; ++other)
#pragma unroll
        for (int i = 0; i < 2 * COUNT; ++i)
          sums[i / COUNT][i % COUNT] += handed[(other * TILE_ROWS + i) * 128];
    named_barrier(SLICE_BARRIER, MULTIPLIERS);
  }

  template <int COUNT>
  DEVICE void store(const float (&sums)[2][COUNT], const Target& target) const {
    constexpr int BYTES = GATHERS ? 4 : 8;  // of a row, from one thread
    const int row = thread % 4 * 2;
    const float* scales = p.row_scales + target.first_row + row;
    char* to = p.output + u64(target.first_row + row) * p.output_pitch +
               (target.panel * 32 + thread / 4) * BYTES;
#pragma unroll
    for (int j = 0; j < COUNT / 4; ++j)
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if (j == COUNT / 4 - 1 && 8 * j + row + e >= target.rows) continue;
        const float scale = FP8 ? __ldg(scales + 8 * j + e) : 1;
        const auto result = [&](int half, int h) {
          const u32 exponent = target.exponents >> (16 * half + 8 * h) & 0xff;
          return sums[half][4 * j + 2 * h + e] * scale * __uint_as_float(exponent << 23);
        };
        char* place = to + u64(8 * j + e) * p.output_pitch;
        if constexpr (GATHERS)
          *reinterpret_cast<u32*>(place) = pack_bf16(activate(p, result(0, 0), result(1, 0)),
                                                     activate(p, result(0, 1), result(1, 1)));
        else
          *reinterpret_cast<uint2*>(place) = {pack_bf16(result(0, 0), result(0, 1)),
                                              pack_bf16(result(1, 0), result(1, 1))};
      }
  }
};
