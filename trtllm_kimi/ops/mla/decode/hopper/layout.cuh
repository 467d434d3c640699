// Sizes, arguments and memory layouts. variants.py defines the macros that are not defined here.
//
// A "row" is one head of one query token, and a "token" one row of the cache. A block attends ROWS
// rows to a tile of tokens at a time. The CLUSTER blocks of a "worker" take different rows and
// share each tile. An "item" is up to WORKER_ROWS rows of one request.
#pragma once

#include "arithmetic.cuh"

constexpr int LATENT = 512, WORKER_ROWS = ROWS * CLUSTER;
constexpr int TILE = FP8 ? 64 : 32;
constexpr Operand CACHE_TYPE = FP8 ? E4M3 : BF16, WEIGHT_TYPE = FP8 ? F16 : BF16;

// A token is 9 chunks of 64 values, and the first 8 are also its value.
constexpr int CHUNKS = 9, CHUNK_WIDTH = FP8 ? 64 : 128;
constexpr int TOKEN_BYTES = CHUNKS * CHUNK_WIDTH, TILE_BYTES = TILE * TOKEN_BYTES;

// A tile is [TILE / 8 groups][panels][8 tokens][128 bytes], swizzled, so any pages stack into one
// wgmma operand. In E4M3 the last chunk is half a panel wide, and follows as [TILE][64 bytes].
constexpr int PANEL_WIDTH = 128, PANEL_BYTES = 8 * PANEL_WIDTH;
constexpr int PANELS = TOKEN_BYTES / PANEL_WIDTH, PANEL_CHUNKS = PANEL_WIDTH / CHUNK_WIDTH;
constexpr int GROUP_BYTES = PANELS * PANEL_BYTES, REST_OFFSET = TILE / 8 * GROUP_BYTES;

// Queries pass through the same ring, as [9 chunks][QUERY_ROWS][64 values]. They then stay in
// registers, except for the last SHARED_CHUNKS chunks.
constexpr int QUERY_ROWS = ROWS < TILE ? ROWS : TILE, QUERY_STAGES = (ROWS + TILE - 1) / TILE;

// Softmax weights are [ROWS][TILE] 16-bit values, swizzled at a row's width.
constexpr int WEIGHT_WIDTH = 2 * TILE;

constexpr int SOFTMAX_WARPS = 4, VALUE_WARPS = 8, WARPS = 16, THREADS = 32 * WARPS;
constexpr u32 SOFTMAX_BARRIER = 1, VALUE_BARRIERS = 2;  // the latter and the next

// Eight outputs of a row: vector v holds the pairs at 64 (v / 8) + 2 (v % 8) + {0, 16, 32, 48},
// which is how they fall in a thread's accumulators.
constexpr int ROW_VECTORS = LATENT / 8;
using Vector = float[8];

// A vector of a piece's normalised result. Averages of E4M3 values fit fp16, even at this gain.
#if FP8
constexpr float PARTIAL_GAIN = 64;
struct Partial {
  uint4 pairs;

  DEVICE void pack(const Vector& v) {
    pairs = make_uint4(pack_f16(v[0], v[1]), pack_f16(v[2], v[3]), pack_f16(v[4], v[5]),
                       pack_f16(v[6], v[7]));
  }
  DEVICE float2 pair(int i) const {
    return unpack_f16(i == 0 ? pairs.x : i == 1 ? pairs.y : i == 2 ? pairs.z : pairs.w);
  }
};
#else
constexpr float PARTIAL_GAIN = 1;
struct Partial {
  float4 halves[2];

  DEVICE void pack(const Vector& v) {
    halves[0] = make_float4(v[0], v[1], v[2], v[3]),
    halves[1] = make_float4(v[4], v[5], v[6], v[7]);
  }
  DEVICE float2 pair(int i) const {
    const float4 half = halves[i / 2];
    return i % 2 ? make_float2(half.z, half.w) : make_float2(half.x, half.y);
  }
};
#endif

// An item that is cut into pieces, taken by consecutive workers.
struct alignas(16) Cut {
  int first_row, rows, first_worker, pieces;

  DEVICE bool exists() const { return pieces > 1; }
};

// The workspace has two slots a worker: one for a piece that continues an item, and one for a piece
// that opens an item.
struct alignas(128) Slot {
  Partial partials[WORKER_ROWS * ROW_VECTORS];
  float log_sums[WORKER_ROWS];  // log2 of the piece's sum of exponentials
  Cut cut;
};

DEVICE int slot_index(int worker, bool opens_item) { return 2 * worker + opens_item; }

struct Scale {
  const float* pointer;
  float value;

  DEVICE float get() const { return pointer ? *pointer : value; }
};

// Bypasses L1, so that a read before the previous kernel has ended leaves nothing stale behind.
DEVICE int uncached(const volatile int* pointer) { return *pointer; }

struct Request {
  int first_row, rows, length;

  DEVICE int items() const { return ceil_div(rows, WORKER_ROWS); }
};

struct Call {
  const u8 *q, *cache;
  const int *block_table, *seq_lens;
  const int* cu_seqlens;  // null if every request has `queries` query tokens
  u32* out;               // bf16 pairs
  float* lse;             // may be null
  Slot* slots;
  i64 page_bytes, table_stride;
  Scale bmm1, bmm2;
  int batch, queries, all_queries, heads;
  int pages, page_size, box_shift, capacity;

  DEVICE int first_row_of(int request) const {
    return heads * (cu_seqlens ? clamp(uncached(cu_seqlens + request), 0, all_queries) : request * queries);
  }
  DEVICE Request request(int index) const {
    if (index >= batch) return {};
    const int length = clamp(uncached(seq_lens + index), 0, capacity);
    const int first_row = first_row_of(index), rows = first_row_of(index + 1) - first_row;
    return {first_row, max(rows, 0), length};
  }
  DEVICE const int* table_of(int request) const { return block_table + request * table_stride; }
  DEVICE u32* output_of(int row) const { return out + i64(row) * (LATENT / 2); }
  DEVICE void store_lse(int row, float log2_sum) const {
    if (lse) lse[row] = log2_sum * (1 / LOG2_E);
  }
};

DEVICE void store_output(u32* item_output, int row, int vector, const Vector& v) {
  u32* pairs = item_output + row * (LATENT / 2) + vector / 8 * 32 + vector % 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[8 * i] = pack_bf16(v[2 * i], v[2 * i + 1]);
}

// A request with no tokens gets one wholly masked tile, which yields its zeros.
DEVICE int tiles_of(int length) { return max(ceil_div(length, TILE), 1); }

// The tiles of one item that a worker takes. They are taken downwards, in a circle.
struct alignas(16) Piece {
  int length, begin, tiles, first_tile;
  int rows_left;  // from the item's first to the request's last
  int request, first_row;
  bool is_last, has_siblings;  // of the worker's pieces; among the request's items

  DEVICE int tile(int step) const {
    return first_tile - step + (first_tile - step < begin ? tiles : 0);
  }
  DEVICE int rows() const { return min(rows_left, WORKER_ROWS); }
  DEVICE bool is_whole() const { return tiles == tiles_of(length); }
  DEVICE CachePolicy policy() const { return has_siblings ? EVICT_NORMAL : EVICT_FIRST; }
  DEVICE Slot& slot(const Call& call) const {
    return call.slots[slot_index(blockIdx.x / CLUSTER, begin == 0)];
  }
};

// A worker's share: from a tile of its first item to a tile of its last.
struct Share {
  Cut cuts[2];    // for its two slots
  Request first;  // from the first item's rows on
  int first_request, begin_tile, first_continues;
  int last_request, last_item_row, end_tile;
  int low, high;  // its ends on the line of costs, for inspection: the kernels do not read them
  int spent;      // the cost of the pieces before the loader's

  DEVICE bool exists() const { return end_tile > 0; }
  DEVICE Piece first_piece() const {
    return piece(first_request, first, first_continues, begin_tile, 0);
  }

  // A request's items read the same tiles on different workers. So that they meet in L2, each
  // starts where a walk down from the request's last tile, begun with the kernel, would be by now.
  // Pieces that end a share with an item's first tiles are already in step with one another.
  DEVICE Piece piece(int index, const Request& rest, bool continues, int begin, int elapsed) const {
    const bool is_last = index == last_request && rest.first_row == last_item_row;
    const bool has_siblings = continues || rest.rows > WORKER_ROWS;
    const int all = tiles_of(rest.length), end = is_last ? end_tile : all, tiles = end - begin;
    int turn = 0;
    if (has_siblings && (end == all || elapsed == 0))
      turn = end == all ? u32(elapsed) % tiles : tiles - 1 - u32(all - end - 1) % tiles;
    return {rest.length, begin, tiles, end - 1 - turn, rest.rows,
            index, rest.first_row, is_last, has_siblings};
  }
};

// A piece takes two stages or more, so the loader is at most three pieces ahead of the values.
constexpr int PIECES = 4;
static_assert(STAGES < 2 * (PIECES - 1));

struct Shared {
  u8 tiles[STAGES][TILE_BYTES];
#if SHARED_CHUNKS
  u8 queries[SHARED_CHUNKS][ROWS * CHUNK_WIDTH];
#endif
  u8 weights[STAGES][(SCORE_AHEAD ? 64 : ROWS) * WEIGHT_WIDTH];
  union {
    int loads[3][WARPS];           // for finding the share
    float rescales[STAGES][ROWS];  // what to multiply the output by before adding this tile
  };
  float normalisers[STAGES][ROWS];  // likewise after it, in a piece's last stage
  Piece pieces[PIECES];             // a ring, handed on with each piece's queries
  Share share;
  u32 must_rescale[STAGES];  // a byte for each softmax warp
  // A stage goes round: the loader fills it, the softmax warps weigh it, the value warps free it.
  Mbarrier filled[STAGES], weighed[STAGES], freed[STAGES];
};

// A role's place in the ring of stages.
struct Ring {
  u32 stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == STAGES) stage = 0, parity ^= 1;
  }
};
