// The arguments and shared memory of a product, and the ring of stages between its two roles.
//
// The variant's macros:
//   EPILOGUE      what follows the product
//   GROUPS        the warpgroups that multiply; each takes one panel of weights at a time
//   LOADERS       the threads that load, after those
//   TILE_ROWS     the most rows of a tile, which is wgmma's N
//   STAGES        the ring's length
//   BLOCKS        the blocks that share an SM
//   BATCH         the steps of 16 along K that are unpacked, then multiplied, together
//   LEAD          the stages by which a warpgroup runs ahead of the next
#pragma once

#include "tile.cuh"

enum Epilogue { DOWN, SITU, SILU };
constexpr bool GATHERS = EPILOGUE != DOWN;

constexpr int THREADS = 128 * GROUPS + LOADERS;
constexpr int CHUNK_ROW_BYTES = 128;  // 64 values of K

// 128 rows by 64 columns of weights, as two wgmma operands of 64 rows: see layout.py.
struct Chunk {
  uint4 words[2][128];
  uint2 scales[32];
};

struct Params {
  const Chunk* weights;      // [experts, panels, chunks]
  const u32* row_exponents;  // [experts, panels, 32]
  const uint4* input;        // bf16: the tokens if it gathers, else the sorted rows
  char* output;              // bf16 [sorted rows, the panels of this launch]
  const int* row_tokens;
  const Tile* tiles;
  const int* tile_count;
  int* next_item;
  u32 input_pitch, output_pitch;  // in pieces of 16 bytes; in bytes
  int input_pieces, chunks, panels;
  int first_panel, end_panel;
  int item_panels, items_per_tile;  // an item, the unit of scheduling, is some panels of one tile
  int prefetched_chunks;
  float gate_factor, up_factor, gain;  // SiTU's 1 / beta, 1 / linear beta, and their product
};

// What the warpgroups multiply next: a tile by the GROUPS panels from `panel` on. No rows: the end.
struct alignas(16) Work {
  int expert, first_row, rows, panel;
};

struct Shared {
  u8 rows[STAGES][TILE_ROWS * CHUNK_ROW_BYTES];  // swizzled
  Chunk weights[STAGES][GROUPS];
  Work work[STAGES];  // set in the first stage of each
  Mbarrier full[STAGES], empty[STAGES][GROUPS];
  int claimed[2];
};

struct Cursor {
  u32 stage = 0, parity = 0;

  DEVICE void advance(u32 by = 1) {
    stage += by;
    if (stage >= STAGES) stage -= STAGES, parity ^= 1;
  }
};
