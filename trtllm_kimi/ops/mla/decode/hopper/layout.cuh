// Sizes, arguments and memory layouts. The launcher defines FP8, ROWS, CLUSTER and MAX_WORKERS.
//
// A "row" is one head of one query token, and a "token" one row of the cache. A block attends ROWS
// rows to a tile of tokens at a time. The CLUSTER blocks of a "worker" take different rows and
// share each tile. An "item" is up to WORKER_ROWS rows of one request.
#pragma once

#include "arithmetic.cuh"

constexpr int LATENT = 512, WORKER_ROWS = ROWS * CLUSTER;
constexpr int TILE = FP8 ? 64 : 32;
constexpr Operand CACHE_TYPE = FP8 ? E4M3 : BF16, WEIGHT_TYPE = FP8 ? F16 : BF16;

// A tile is [TILE / 8 groups][9 chunks][8 tokens][64 values], swizzled at a chunk's width. So pages
// of any size stack into one wgmma operand. The first 8 chunks are also the value.
constexpr int CHUNKS = 9, CHUNK_WIDTH = FP8 ? 64 : 128;
constexpr int CHUNK_BYTES = 8 * CHUNK_WIDTH, GROUP_BYTES = CHUNKS * CHUNK_BYTES;
constexpr int TILE_BYTES = TILE / 8 * GROUP_BYTES;

// Queries pass through the same ring, as [9 chunks][QUERY_ROWS][64 values].
constexpr int QUERY_ROWS = ROWS < TILE ? ROWS : TILE, QUERY_STAGES = (ROWS + TILE - 1) / TILE;

// Softmax weights are [64 rows][TILE] 16-bit values, swizzled at a row's width. Those past ROWS
// are never read, but a branch around their stores would break up a batch of wgmmas.
constexpr int WEIGHT_WIDTH = 2 * TILE;

// Five stages fit. With few rows memory is the limit, and four are 1-2 us a call faster (H200).
constexpr int STAGES = FP8 && ROWS == 16 ? 4 : 5;
constexpr int SOFTMAX_WARPS = 4, VALUE_WARPS = 8;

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
  int item, first_worker, pieces;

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

struct Call {
  const int* block_table;
  const int* seq_lens;
  u32* out;  // bf16 pairs
  Slot* slots;
  i64 table_stride;
  Scale bmm1, bmm2;
  int items, items_per_request, queries, heads, page_shift, capacity;

  DEVICE int request_of(int item) const {
    return items_per_request == 1 ? item : item / items_per_request;
  }
  DEVICE int first_row_of(int item) const {
    return (item - request_of(item) * items_per_request) * WORKER_ROWS;
  }
  DEVICE int rows_of(int item) const {
    return min(WORKER_ROWS, queries * heads - first_row_of(item));
  }
  DEVICE int length_of(int item) const { return min(max(seq_lens[request_of(item)], 0), capacity); }

  DEVICE u32* output_of(int item) const {
    return out + (i64(request_of(item)) * queries * heads + first_row_of(item)) * (LATENT / 2);
  }
};

DEVICE void store_output(u32* item_output, int row, int vector, const Vector& v) {
  u32* pairs = item_output + row * (LATENT / 2) + vector / 8 * 32 + vector % 8;
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs[8 * i] = pack_bf16(v[2 * i], v[2 * i + 1]);
}

// A worker's share: from a tile of its first item to a tile of its last.
struct Share {
  int first_item, first_tile, last_item, end_tile;
  Cut cuts[2];  // for its two slots
};

struct Shared {
  u8 tiles[STAGES][TILE_BYTES];
  u8 weights[STAGES][64 * WEIGHT_WIDTH];
  float rescales[STAGES][64];       // what to multiply the output by before adding this tile
  float normalisers[STAGES][ROWS];  // likewise after it, in a piece's last stage
  u32 must_rescale[STAGES];         // a byte for each softmax warp
  Share share;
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
