// The loader warp: streams each piece's queries, then its tiles, into the ring.
#pragma once

#include "schedule.cuh"

// Each block of a worker loads this many of a tile's tokens, for all of them.
constexpr int OWN_TOKENS = TILE / CLUSTER;

struct Loader {
  const Call& call;
  const TensorMap &cache, &queries;
  Shared& shared;
  Ring ring;

  DEVICE void run() {
    const Share share = shared.share;
    for (int item = share.first_item; item <= share.last_item; ++item) load({call, share, item});
    // The other block arrives on this one's barriers, so they must outlive its last tile.
#pragma unroll 1
    for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, ring.advance()) await_free_stage();
  }

  DEVICE void await_free_stage() { shared.freed[ring.stage].wait(ring.parity ^ 1); }

  // A tile takes one box for each page that it touches. The lanes look up 32 boxes' pages at once.
  DEVICE void load(const Piece& piece) {
    const int box_shift = min(call.page_shift, 31 - __clz(OWN_TOKENS)),
              boxes = OWN_TOKENS >> box_shift;
    const int* table = call.block_table + call.request_of(piece.item) * call.table_stride;
    const auto token_of = [&](int tile, int box) {
      return tile * TILE + cluster_rank() * OWN_TOKENS + (box << box_shift);
    };
    const int lane = lane_index(), lane_tile = (lane << box_shift) / OWN_TOKENS;
    const int batch = (32 << box_shift) / OWN_TOKENS;
    for (int first = piece.begin; first < piece.end; first += batch) {
      // Page -1 is out of bounds, so it loads zeros and reads nothing.
      const int token = token_of(first + lane_tile, lane & (boxes - 1));
      const int pages = token < piece.length ? table[token >> call.page_shift] : -1;
      if (first == piece.begin) load_queries(piece.item);
#pragma unroll 1
      for (int tile = first; tile < min(first + batch, piece.end); ++tile, ring.advance()) {
        await_free_stage();
        if (elect_one()) shared.filled[ring.stage].arrive_expecting(TILE_BYTES);
#pragma unroll 1
        for (int box = 0; box < boxes; ++box) {
          const int page = __shfl_sync(ALL_LANES, pages, (tile - first) * boxes + box);
          if (elect_one()) load_box(token_of(tile, box), page);
        }
      }
    }
  }

  DEVICE void load_box(u32 token, int page) {
    const u32 to = shared_address(shared.tiles[ring.stage]) + token % TILE / 8 * GROUP_BYTES;
    const int corner[] = {0, 0, 0, int(token & ((1 << call.page_shift) - 1)) / 8, page};
    Mbarrier& filled = shared.filled[ring.stage];
    if constexpr (CLUSTER == 1) tma_load(to, cache, corner, filled, EVICT_FIRST);
    else tma_multicast(to, cache, corner, filled, (1 << CLUSTER) - 1, EVICT_FIRST);
  }

  DEVICE void load_queries(int item) {
    const int first_row = call.first_row_of(item) + cluster_rank() * ROWS;
    for (int i = 0; i < QUERY_STAGES; ++i, ring.advance()) {
      await_free_stage();
      if (elect_one()) {
        Mbarrier& filled = shared.filled[ring.stage];
        filled.arrive_expecting(CHUNKS * QUERY_ROWS * CHUNK_WIDTH);
        tma_load(shared_address(shared.tiles[ring.stage]), queries,
                 {0, first_row + i * QUERY_ROWS, 0, call.request_of(item)}, filled);
      }
    }
  }
};
