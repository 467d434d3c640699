// The loader warp: streams each piece's queries, then its tiles, into the ring.
#pragma once

#include "layout.cuh"

// Each block of a worker loads this many of a tile's tokens, for all of them.
constexpr int OWN_TOKENS = TILE / CLUSTER;
constexpr int PREFETCH_TILES = 3;

// One warp starts the first piece's queries and tiles on their way to L2. The piece and its pages
// may be stale or torn, so all is kept within the tensors, and nothing read here is used later.
DEVICE void prefetch_first_piece(const Call& call, const Piece& piece) {
  constexpr u32 TOKENS = 16;  // of which every page holds a multiple
  const u32 lane = lane_index() * CLUSTER + cluster_rank();
  if (const u32 row = piece.first_row; lane == 0 && row < call.all_queries * call.heads)
    bulk_prefetch(call.q + i64(row) * TOKEN_BYTES,
                  min(u32(piece.rows()), call.all_queries * call.heads - row) * TOKEN_BYTES);
  const u32 token = piece.begin * TILE + lane * TOKENS;
  if (lane >= PREFETCH_TILES * TILE / TOKENS || token >= piece.length) return;
  const u32 page = uncached(call.table_of(piece.request) + token / call.page_size);
  if (page >= call.pages) return;
  const u8* rows = call.cache + page * call.page_bytes + token % call.page_size * i64(TOKEN_BYTES);
  bulk_prefetch(rows, TOKENS * TOKEN_BYTES, EVICT_FIRST);
}

struct Loader {
  const Call& call;
  const TensorMap &cache, &queries;
  Shared& shared;
  Ring ring;

  DEVICE void run() {
    if (elect_one()) find_end(shared.pieces[0]);
    for (u32 count = 0;; ++count) {
      __syncwarp();
      const Piece& piece = shared.pieces[count % PIECES];
      load_queries(piece.first_row + cluster_rank() * ROWS);
      load_tiles(piece);
      if (piece.is_last) break;
      find_next(piece, shared.pieces[(count + 1) % PIECES]);
    }
    // The other block arrives on this one's barriers, so they must outlive its last tile.
#pragma unroll 1
    for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, ring.advance()) await_free_stage();
  }

  DEVICE void find_end(Piece& piece) const {
    const Share& share = shared.share;
    piece.is_last = piece.request == share.last_request && piece.first_row == share.last_item_row;
    piece.end = piece.is_last ? share.end_tile : tiles_of(piece.length);
  }

  // The request's next item, or else the first of the next request that has rows.
  DEVICE void find_next(const Piece& piece, Piece& next) const {
    int index = piece.request;
    Request request = {piece.first_row + WORKER_ROWS, piece.rows_left - WORKER_ROWS, piece.length};
    u32 found = request.rows > 0;
    if (!found) {
      for (index += 1 + lane_index();; index += 32) {
        request = call.request(index);
        if ((found = __ballot_sync(ALL_LANES, request.rows))) break;
      }
    }
    if (lane_index() != __ffs(found) - 1) return;
    next = {request.length, 0, 0, request.rows, index, request.first_row};
    find_end(next);
  }

  DEVICE void await_free_stage() { shared.freed[ring.stage].wait(ring.parity ^ 1); }

  // A tile is loaded as boxes that no page's end crosses. Each lane takes one of the next 32.
  DEVICE void load_tiles(const Piece& piece) {
    for (int tile = piece.begin; tile < piece.end;) {
      const u32 own = lane_index() << call.box_shift;
      const u32 token = (tile + own / OWN_TOKENS) * TILE + cluster_rank() * OWN_TOKENS + own % OWN_TOKENS;
      const u32 entry = token / call.page_size, group = (token - entry * call.page_size) / 8;
      // Page -1 is out of bounds, so it loads zeros and reads nothing.
      const int page = token < piece.length ? call.table_of(piece.request)[entry] : -1;
      const int stop = min(tile + (32 << call.box_shift) / OWN_TOKENS, piece.end);
#pragma unroll 1
      for (; tile < stop; ++tile, ring.advance()) {
        await_free_stage();
        if (elect_one()) shared.filled[ring.stage].arrive_expecting(TILE_BYTES);
        if (token / TILE == tile) load_box(token % TILE, page, group);
        __syncwarp();
      }
    }
  }

  // To token `offset` of the tile, from a group of 8 tokens of a page on.
  DEVICE void load_box(u32 offset, int page, int group) {
    const u32 to = shared_address(shared.tiles[ring.stage]) + offset / 8 * GROUP_BYTES;
    const int corner[] = {0, 0, 0, group, page};
    Mbarrier& filled = shared.filled[ring.stage];
    if constexpr (CLUSTER == 1) tma_load(to, cache, corner, filled, EVICT_FIRST);
    else tma_multicast(to, cache, corner, filled, (1 << CLUSTER) - 1, EVICT_FIRST);
  }

  DEVICE void load_queries(int first_row) {
    for (int i = 0; i < QUERY_STAGES; ++i, ring.advance()) {
      await_free_stage();
      if (elect_one()) {
        Mbarrier& filled = shared.filled[ring.stage];
        filled.arrive_expecting(QUERY_ROWS * TOKEN_BYTES);
        tma_load(shared_address(shared.tiles[ring.stage]), queries,
                 {0, first_row + i * QUERY_ROWS, 0}, filled);
      }
    }
  }
};
