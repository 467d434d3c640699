// The loading threads claim items, and fill a ring with weights and gathered rows.
#pragma once

#include "pipeline.cuh"

constexpr int PREFETCHED_CHUNKS = 12;  // by every loader of the grid, which L2 must hold

struct Loader {
  const Params& p;
  const Slice slice;
  const bool leads;  // this warp also loads the weights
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
      if (blockIdx.x < items && thread < min(PREFETCHED_CHUNKS, slice.chunks))
        bulk_prefetch(weights_of(tile.expert, first_panel(blockIdx.x)) + thread, sizeof(Chunk));
      wait_for_previous_kernel();
    }
    let_next_kernel_start();

    for (int item = blockIdx.x, turn = 0; item < items; turn ^= 1) {
      load_item(tile, first_panel(item));
      item = SLICES > 1 || items <= gridDim.x ? item + gridDim.x : claim(turn);
      if (item < items) tile = fetch_tile(item);
    }
    Ring& ring = slice.ring;
    ring.empty[at.stage].wait(at.parity ^ 1);
    if (thread == 0) ring.work[at.stage].rows = 0, ring.full[at.stage].arrive();
    cp_async_arrive(ring.full[at.stage]);
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  // An item is claimed only when needed, so that blocks end together. The ring covers the wait.
  DEVICE int claim(int turn) const {
    if (thread == 0) slice.ring.claimed[turn] = gridDim.x + atomicAdd(p.next_item, 1);
    named_barrier(CLAIM_BARRIER, LOADERS);
    return slice.ring.claimed[turn];
  }

  DEVICE Tile fetch_tile(int item) const {
    const int4 tile = __ldcg(reinterpret_cast<const int4*>(p.tiles + item / p.items_per_tile));
    return {tile.x, tile.y, tile.z, tile.w};
  }

  DEVICE int first_panel(int item) const {
    return p.first_panel + item % p.items_per_tile * p.item_panels;
  }

  DEVICE const Chunk* weights_of(int expert, int panel) const {
    return p.weights + (i64(expert) * p.panels + panel) * p.chunks + slice.first_chunk;
  }

  DEVICE void load_item(const Tile& tile, int panel) {
    Ring& ring = slice.ring;
    const int row = thread / ROW_PIECES, piece = thread % ROW_PIECES;
    u32 sources[COPIES];  // in pieces
#pragma unroll
    for (int i = 0; i < COPIES; ++i) {
      const int sorted = tile.first_row + min(row + i * ROWS_AT_ONCE, tile.rows - 1);
      if (GATHERS) sources[i] = __ldcg(p.row_tokens + sorted) * p.input_pitch;
    }
    const CachePolicy policy = tile.alone ? EVICT_FIRST : EVICT_NORMAL;
    for (const int end = min(panel + p.item_panels, p.end_panel); panel < end; panel += GROUPS) {
      const int live = min(GROUPS, end - panel);
      const Chunk* weights = weights_of(tile.expert, panel);
#pragma unroll 1
      for (int chunk = 0; chunk < slice.chunks; ++chunk, ++weights, at.advance()) {
        Mbarrier& full = ring.full[at.stage];
        ring.empty[at.stage].wait(at.parity ^ 1);
        if (leads && elect_one()) {
          if (chunk == 0) ring.work[at.stage] = {tile.expert, tile.first_row, tile.rows, panel};
          full.arrive_expecting(live * sizeof(Chunk));
#pragma unroll
          for (int group = 0; group < GROUPS; ++group)
            if (group < live)
              bulk_load(shared_address(&ring.weights[at.stage][group]), weights + group * p.chunks,
                        sizeof(Chunk), full, policy);
        }
        // Columns past the width become zeros. Rows past the tile's may keep junk, which reaches
        // only columns of the product that are not stored.
        const int column = (slice.first_chunk + chunk) * ROW_PIECES + piece;
        u32 rows_left[1] = {u32(GATHERS && column >= p.input_pieces ? 0 : tile.rows - row)};
        u32 own[1] = {(tile.first_row + row) * p.input_pitch + column};
        pin(rows_left), pin(own);  // or the compiler keeps them for each copy, and spills
        const u32 to = shared_address(ring.rows[at.stage]);
#pragma unroll
        for (int i = 0; i < COPIES; ++i) {
          const int first = i * ROWS_AT_ONCE;
          if (i % 2 && first >= tile.rows) break;
          const u32 place = swizzle<CHUNK_ROW_BYTES>(16 * thread + first % 8 * CHUNK_ROW_BYTES);
          const u32 source = GATHERS ? sources[i] + column : own[0] + first * p.input_pitch;
          cp_async<16>(to + place + first / 8 * 8 * CHUNK_ROW_BYTES, p.input + source,
                       first < int(rows_left[0]));
        }
        cp_async_arrive(full);
      }
    }
  }
};
