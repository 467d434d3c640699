// The loader warp: streams each piece's queries, then its tiles, into the ring.
#pragma once

#include "schedule.cuh"

// Each block of a worker loads this many of a tile's tokens, for all of them.
constexpr int OWN_TOKENS = TILE / CLUSTER;

// These start data on its way to L2, with one warp. The piece and its pages may be stale or torn,
// so all is kept within the tensors, and nothing read here is used later.
DEVICE void prefetch_queries(const Call& call, const Piece& piece) {
  const u32 row = piece.first_row, rows = call.all_queries * call.heads;
  if (lane_index() + cluster_rank() == 0 && row < rows)
    bulk_prefetch(call.q + i64(row) * TOKEN_BYTES,
                  clamp(piece.rows(), 1, rows - row) * TOKEN_BYTES);
}

DEVICE void prefetch_tiles(const Call& call, const Piece& piece) {
  constexpr u32 TOKENS = 16, PARTS = TILE / TOKENS;  // every page holds a multiple of TOKENS
  const u32 part = lane_index() * CLUSTER + cluster_rank();
  const int step = part / PARTS;
  const u32 token = piece.tile(step) * TILE + part % PARTS * TOKENS;
  if (step >= min(PREFETCHED_TILES, piece.tiles) || token >= piece.length) return;
  const u32 page = uncached(call.table_of(piece.request) + token / call.page_size);
  if (page >= call.pages) return;
  const u8* from = call.cache + page * call.page_bytes + token % call.page_size * i64(TOKEN_BYTES);
  bulk_prefetch(from, TOKENS * TOKEN_BYTES, piece.policy());
}

// A tile is loaded as boxes that no page's end crosses. Each lane takes one of the next 32.
struct Box {
  int page, group;  // of 8 tokens

  static DEVICE u32 step(const Call& call) { return (lane_index() << call.box_shift) / OWN_TOKENS; }
  static DEVICE u32 offset(const Call& call) {
    return cluster_rank() * OWN_TOKENS + u32(lane_index() << call.box_shift) % OWN_TOKENS;
  }

  // Page -1 is out of bounds, so it loads zeros and reads nothing.
  DEVICE void look_up(const Call& call, const Piece& piece, int first_step) {
    const int own = first_step + step(call);
    const u32 token = piece.tile(own) * TILE + offset(call), entry = token / call.page_size;
    group = (token - entry * call.page_size) / 8;
    page = own < piece.tiles && token < piece.length ? call.table_of(piece.request)[entry] : -1;
  }
};

struct Loader {
  const Call& call;
  const TensorMap &cache, &rest, &queries;
  Shared& shared;
  Box box;  // already looked up for the first piece
  Ring ring;

  DEVICE void run() {
    for (u32 count = 0;;) {
      __syncwarp();
      const Piece& piece = shared.pieces[count % PIECES];
      load_queries(piece.first_row + cluster_rank() * ROWS);
      load_tiles(piece, count == 0);
      if (piece.is_last) break;
      find_next(piece, shared.pieces[++count % PIECES]);
    }
    // The other block arrives on this one's barriers, so they must outlive its last tile.
#pragma unroll 1
    for (int i = 0; CLUSTER > 1 && i < STAGES; ++i, ring.advance()) await_free_stage();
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
    shared.share.spent += SETUP_TILES + piece.tiles;
    next = shared.share.piece(index, request, index == piece.request, 0, shared.share.spent);
  }

  DEVICE void await_free_stage() { shared.freed[ring.stage].wait(ring.parity ^ 1); }

  // With more than two tiles a block in flight, requests only queue up on their way to L2, where
  // some SMs get more bandwidth than others. The kernel would end with too few blocks at work.
  DEVICE void await_turn() {
    const u32 has_wrapped = ring.stage < 2;
    shared.filled[ring.stage - 2 + has_wrapped * STAGES].wait(ring.parity ^ has_wrapped);
  }

  DEVICE void load_tiles(const Piece& piece, bool is_first) {
    for (int step = 0; step < piece.tiles;) {
      if (step > 0 || !is_first) box.look_up(call, piece, step);
      const int own = step + Box::step(call);
      const int stop = min(step + (32 << call.box_shift) / OWN_TOKENS, piece.tiles);
#pragma unroll 1
      for (; step < stop; ++step, ring.advance()) {
        if (PACED && step > 0 && !piece.has_siblings) await_turn();
        // Where the products bound the kernel, nothing may delay the tile that starts them.
        if (SCORE_AHEAD && is_first && step == PREFETCHED_TILES)
          shared.filled[QUERY_STAGES].wait(0);
        await_free_stage();
        if (elect_one()) shared.filled[ring.stage].arrive_expecting(TILE_BYTES);
        if (step == own) load_box(piece.policy());
        __syncwarp();
      }
    }
  }

  DEVICE void load_box(CachePolicy policy) {
    const u32 tile = shared_address(shared.tiles[ring.stage]), token = Box::offset(call);
    load_columns(tile + token / 8 * GROUP_BYTES, cache, 0, policy);
    if (FP8) load_columns(tile + REST_OFFSET + token * CHUNK_WIDTH, rest, CHUNKS - 1, policy);
  }

  DEVICE void load_columns(u32 to, const TensorMap& map, int first, CachePolicy policy) {
    const int corner[] = {0, 0, first, box.group, box.page};
    Mbarrier& filled = shared.filled[ring.stage];
    if constexpr (CLUSTER == 1) tma_load(to, map, corner, filled, policy);
    else tma_multicast(to, map, corner, filled, (1 << CLUSTER) - 1, policy);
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
