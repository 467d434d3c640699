// The arguments and shared memory of a product, and the ring of stages between its two roles.
//
// The variant's macros:
//   EPILOGUE   what follows the product
//   FP8        the input is E4M3, from quantize.cu, and the weights are unpacked to E4M3
//   GROUPS     the warpgroups that multiply from one ring; each takes one panel at a time
//   LOADERS    the threads that fill one ring
//   SLICES     the rings of a block, each for its own part of K
//   TILE_ROWS  the most rows of a tile, which is wgmma's N
//   STAGES     a ring's length
//   BLOCKS     the blocks that share an SM
//   BATCH      the steps along K that are unpacked, then multiplied, together
#pragma once

#include "tile.cuh"

enum Epilogue { DOWN, SITU, SILU };
constexpr bool GATHERS = EPILOGUE != DOWN;

constexpr int MULTIPLIERS = 128 * GROUPS * SLICES, THREADS = MULTIPLIERS + LOADERS * SLICES;
constexpr int CHUNK_ROW_BYTES = FP8 ? 64 : 128;  // 64 values of K
constexpr int ROW_PIECES = CHUNK_ROW_BYTES / 16, ROWS_AT_ONCE = LOADERS / ROW_PIECES;
constexpr int COPIES = (TILE_ROWS + ROWS_AT_ONCE - 1) / ROWS_AT_ONCE;  // by a loader, for a stage

enum NamedBarrier { CLAIM_BARRIER = 1, SLICE_BARRIER };

// 128 rows by 64 columns of weights, as two wgmma operands of 64 rows: see layout.py.
struct Chunk {
  uint4 words[2][128];
  uint2 scales[32];
};

struct Params {
  const Chunk* weights;      // [experts, panels, chunks]
  const u32* row_exponents;  // [experts, panels, 32]
  const uint4* input;        // the tokens if it gathers, else the sorted rows
  char* output;              // bf16 [sorted rows, the panels of this launch]
  const int* row_tokens;
  const float* row_scales;  // for FP8
  const Tile* tiles;
  const int* tile_count;
  int* next_item;
  u32 input_pitch, output_pitch;  // in pieces of 16 bytes; in bytes
  int input_pieces, chunks, panels;
  int first_panel, end_panel;
  int item_panels, items_per_tile;  // an item, the unit of scheduling, is some panels of one tile
  float gate_factor, up_factor, gain;  // SiTU's 1 / beta, 1 / linear beta, and their product
};

// What the warpgroups multiply next: a tile by the GROUPS panels from `panel` on. No rows: the end.
struct alignas(16) Work {
  int expert, first_row, rows, panel;
};

struct alignas(1024) Ring {
  u8 rows[STAGES][COPIES * ROWS_AT_ONCE * CHUNK_ROW_BYTES];  // swizzled
  Chunk weights[STAGES][GROUPS];
  Work work[STAGES];  // set in the first stage of each
  Mbarrier full[STAGES], empty[STAGES];
  int claimed[2];
};

struct Shared {
  Ring rings[SLICES];

  // After the rings: [SLICES - 1, TILE_ROWS, 128] sums on their way to the first slice.
  DEVICE float* handed_sums() { return reinterpret_cast<float*>(this + 1); }
};

struct Cursor {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};

// A ring and its chunks of every panel, of which there is at least one.
struct Slice {
  Ring& ring;
  int index, first_chunk, chunks;

  DEVICE Slice(const Params& p, int index)
      : ring(shared_storage<Shared>().rings[index]),
        index(index),
        first_chunk(index * p.chunks / SLICES),
        chunks((index + 1) * p.chunks / SLICES - first_chunk) {}
};
