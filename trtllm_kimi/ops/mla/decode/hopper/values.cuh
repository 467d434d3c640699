// The two value warpgroups: they add each tile's values, by its weights, to the output.
#pragma once

#if SHARED_CHUNKS
#include "output_direct.cuh"
#else
#include "output_transposed.cuh"
#endif

struct Values {
  const Call& call;
  Shared& shared;
  const int warp, lane = lane_index();
  Ring ring;
  Output output{shared, warp};

  DEVICE void run() {
    for (u32 count = 0, is_last = false; !is_last; ++count) {
      for (int i = 0; i < QUERY_STAGES; ++i)
        shared.weighed[ring.stage].wait(ring.parity), free_stage();
      const Piece& piece = shared.pieces[count % PIECES];
      sum(piece);
      is_last = piece.is_last;
    }
  }

  DEVICE void free_stage() {
    __syncwarp();
    Mbarrier& freed = shared.freed[ring.stage];
    for (int rank = 0; rank < CLUSTER; ++rank)
      CLUSTER == 1 ? freed.arrive() : freed.arrive_at(rank);
    ring.advance();
  }

  DEVICE void sum(const Piece& piece) {
    output.clear();
    // Only the request's last tile can be partly filled.
    const int last_tile = tiles_of(piece.length) - 1, tiles = piece.tiles;
    const bool has_gap = piece.begin + tiles > last_tile && piece.length < (last_tile + 1) * TILE;
    const int above = last_tile - piece.first_tile;
    const int gap_step = !has_gap ? -1 : above ? tiles - above : 0;
    for (int step = 0; step < tiles; ++step) {
      shared.filled[ring.stage].wait(ring.parity);
      if (step == gap_step) clear_from(piece.length % TILE);
      output.add_tile(ring);
      if (step + 1 == tiles) output.scale_rows(shared.normalisers[ring.stage]);
      free_stage();
    }
    store(piece);
  }

  // A zero weight would not remove a NaN that lies past the end. Each warp clears one chunk. The
  // softmax warps may be scoring these tokens meanwhile, but they mask the result.
  DEVICE void clear_from(int first_token) const {
    const u32 base = shared_address(shared.tiles[ring.stage]) + warp / PANEL_CHUNKS * PANEL_BYTES;
#pragma unroll 1
    for (u32 at = first_token * CHUNK_WIDTH + 16 * lane; at < TILE * CHUNK_WIDTH; at += 16 * 32) {
      // The swizzle matters only where a chunk is part of a panel's width.
      const u32 line = at / CHUNK_WIDTH % 8 * PANEL_WIDTH + warp % PANEL_CHUNKS * CHUNK_WIDTH;
      const u32 within = FP8 ? swizzle<PANEL_WIDTH>(line + at % CHUNK_WIDTH) : at % PANEL_BYTES;
      store_shared(base + at / (8 * CHUNK_WIDTH) * GROUP_BYTES + within, uint4{});
    }
    fence_async_shared();
    output.sync();
  }

  DEVICE void store(const Piece& piece) const {
    const int first_row = cluster_rank() * ROWS, rows = piece.rows() - first_row;
    if (piece.is_whole()) {
      u32* to = call.output_of(piece.first_row + first_row);
      output.for_each_vector([&](int row, int vector, const Vector& v) {
        if (row < rows) store_output(to, row, vector, v);
      });
    } else {
      Partial* to = piece.slot(call).partials + first_row * ROW_VECTORS;
      output.for_each_vector([&](int row, int vector, const Vector& v) {
        if (row < rows) to[row * ROW_VECTORS + vector].pack(v);
      });
    }
  }
};
