// The loading threads claim items, and fill the ring with weights and gathered rows.
#pragma once

#include "pipeline.cuh"

constexpr int ROWS_AT_ONCE = LOADERS / 8;  // 8 threads copy the 128 bytes of a row
constexpr int COPIES = TILE_ROWS / ROWS_AT_ONCE;
static_assert(TILE_ROWS % ROWS_AT_ONCE == 0);
constexpr u32 LOADER_BARRIER = 1;

struct Loader {
  const Params& p;
  Shared& shared;
  const int thread;
  Cursor at;

  DEVICE void run() {
    // The down projection starts only once gate and up has seen the sort end, so it may read the
    // tiles, and fetch weights, before its own input is ready.
    if (GATHERS) wait_for_previous_kernel();
    // The table has room for the grid's first items, but holds junk past the count.
    Tile tile = fetch_tile(blockIdx.x);
    const int items = __ldcg(p.tile_count) * p.items_per_tile;
    if (!GATHERS) {
      if (blockIdx.x < items) prefetch(tile, first_panel(blockIdx.x));
      wait_for_previous_kernel();
    }
    let_next_kernel_start();

    for (int item = blockIdx.x, turn = 0; item < items; turn ^= 1) {
      load_item(tile, first_panel(item));
      if (items <= gridDim.x) break;
      // Claimed this late so that blocks end together. The ring covers the wait.
      if (thread == 0) shared.claimed[turn] = gridDim.x + atomicAdd(p.next_item, 1);
      named_barrier(LOADER_BARRIER, LOADERS);
      item = shared.claimed[turn];
      if (item < items) tile = fetch_tile(item);
    }
    wait_for_room();
    if (thread == 0) shared.work[at.stage].rows = 0, shared.full[at.stage].arrive();
    cp_async_arrive(shared.full[at.stage]);
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  DEVICE Tile fetch_tile(int item) const {
    const int4 tile = __ldcg(reinterpret_cast<const int4*>(p.tiles + item / p.items_per_tile));
    return {tile.x, tile.y, tile.z, tile.w};
  }

  DEVICE int first_panel(int item) const {
    return p.first_panel + item % p.items_per_tile * p.item_panels;
  }

  DEVICE const Chunk* weights_of(int expert, int panel) const {
    return p.weights + (i64(expert) * p.panels + panel) * p.chunks;
  }

  DEVICE void prefetch(const Tile& tile, int panel) const {
    const int chunks = min(p.prefetched_chunks, min(p.item_panels, p.end_panel - panel) * p.chunks);
    if (thread < chunks) bulk_prefetch(weights_of(tile.expert, panel) + thread, sizeof(Chunk));
  }

  DEVICE void wait_for_room() {
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) shared.empty[at.stage][group].wait(at.parity ^ 1);
  }

  DEVICE void load_item(const Tile& tile, int panel) {
    const int row = thread / 8, piece = thread % 8;
    u32 sources[COPIES];  // in pieces of 16 bytes
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int sorted = tile.first_row + min(row + i * ROWS_AT_ONCE, tile.rows - 1);
      if (GATHERS) sources[i] = __ldcg(p.row_tokens + sorted) * p.input_pitch;
    }
    const bool loads_weights = warp_index() == 4 * GROUPS;
    const CachePolicy policy = tile.alone ? EVICT_FIRST : EVICT_NORMAL;
    for (const int end = min(panel + p.item_panels, p.end_panel); panel < end; panel += GROUPS) {
      const int live = min(GROUPS, end - panel);
      const Chunk* weights = weights_of(tile.expert, panel);
#pragma unroll 1
      for (int chunk = 0; chunk < p.chunks; ++chunk, ++weights, at.advance()) {
        Mbarrier& full = shared.full[at.stage];
        wait_for_room();
        if (loads_weights && elect_one()) {
          if (chunk == 0) shared.work[at.stage] = {tile.expert, tile.first_row, tile.rows, panel};
          full.arrive_expecting(live * sizeof(Chunk));
#pragma unroll
          for (int group = 0; group < GROUPS; ++group)
            if (group < live)
              bulk_load(shared_address(&shared.weights[at.stage][group]), weights + group * p.chunks,
                        sizeof(Chunk), full, policy);
        }
        // Columns past the width become zeros. Rows past the tile's may keep junk, which reaches
        // only columns of the product that are not stored.
        const int column = 8 * chunk + piece;
        u32 rows_left[1] = {u32(GATHERS && column >= p.input_pieces ? 0 : tile.rows - row)};
        u32 own[1] = {(tile.first_row + row) * p.input_pitch + column};
        pin(rows_left), pin(own);  // or the compiler keeps them for each copy, and spills
        const u32 to = shared_address(shared.rows[at.stage]);
#pragma unroll
        for (int i = 0; i < COPIES; ++i) {
          if (i % 2 && i * ROWS_AT_ONCE >= tile.rows) break;
          const int first = i * ROWS_AT_ONCE;
          const u32 place = swizzle<128>((row + first % 8) * CHUNK_ROW_BYTES + 16 * piece);
          const u32 source = GATHERS ? sources[i] + column : own[0] + first * p.input_pitch;
          cp_async<16>(to + place + first / 8 * 8 * CHUNK_ROW_BYTES, p.input + source,
                       first < int(rows_left[0]));
        }
        cp_async_arrive(full);
      }
    }
  }
};
