// Each worker finds its own share of the tiles from the live lengths, so nothing is planned on the
// host and a captured launch serves any lengths.
#pragma once

#include "layout.cuh"

// Loading an item's queries and storing its result cost about this many tiles.
constexpr int SETUP_TILES = ROWS <= 16 ? 1 : 2;

// An empty request gets one wholly masked tile, which yields its zeros.
DEVICE int tiles_of(int length) { return max(ceil_div(length, TILE), 1); }

// The part of one item that a worker takes.
struct Piece {
  int item, length, begin, end;

  DEVICE Piece(const Call& call, const Share& share, int item) : item(item) {
    length = call.length_of(item);
    begin = item == share.first_item ? share.first_tile : 0;
    end = item == share.last_item ? share.end_tile : tiles_of(length);
  }
  DEVICE bool is_whole() const { return begin == 0 && end == tiles_of(length); }
  DEVICE Slot& slot(const Call& call) const {
    return call.slots[slot_index(blockIdx.x / CLUSTER, begin == 0)];
  }
};

// Gives each item the same number of workers.
DEVICE void share_by_item(const Call& call, int worker, int workers_per_item, Share& share) {
  const int item = worker / workers_per_item, piece = worker % workers_per_item;
  if (item >= call.items) return;
  const int tiles = tiles_of(call.length_of(item));
  const int quota = ceil_div(tiles, workers_per_item);
  if (piece * quota >= tiles) return;
  share = {item, piece * quota, item, min((piece + 1) * quota, tiles)};
  share.cuts[piece == 0] = {item, worker - piece, ceil_div(tiles, quota)};
}

// Lays all items end to end, each as its setup and then its tiles, and takes [low, high) of that
// line. This lane looks for the two ends among its own items, which start at `position`.
DEVICE void share_by_cost(const Call& call, int worker, int quota, int total, int first, int last,
                          int position, Share& share) {
  const int low = worker * quota, high = min(low + quota, total);
  if (low >= total) return;
  for (int item = first; item < last && position < high; ++item) {
    const int start = position + SETUP_TILES, end = start + tiles_of(call.length_of(item));
    const bool is_first = position <= low && low < end;
    const bool is_last = start < high && high <= end + SETUP_TILES;
    if (is_first) share.first_item = item, share.first_tile = max(low - start, 0);
    if (is_last) share.last_item = item, share.end_tile = min(high, end) - start;
    if ((is_first && start < low) || (is_last && high < end))
      share.cuts[start >= low] = {item, start / quota, (end - 1) / quota - start / quota + 1};
    position = end;
  }
}

// One warp fills in `share`.
DEVICE void find_share(const Call& call, Share& share) {
  const int lane = lane_index(), worker = blockIdx.x / CLUSTER, workers = gridDim.x / CLUSTER;
  const int run = ceil_div(call.items, 32), first = lane * run, last = min(first + run, call.items);
  if (lane == 0) share = {0, 0, -1, 0};
  const int workers_per_item = workers / call.items;

  int cost = 0, longest = 0;
#pragma unroll 4
  for (int item = first; item < last; ++item) {
    const int tiles = tiles_of(call.length_of(item));
    cost += SETUP_TILES + tiles, longest = max(longest, tiles);
  }
  __syncwarp();
  longest = __reduce_max_sync(ALL_LANES, longest);
  const int total = __reduce_add_sync(ALL_LANES, cost);
  const int quota = max(ceil_div(total, workers), SETUP_TILES + 1);

  // Sharing by item makes fewer pieces, which is worth a slightly longer share.
  if (longest <= workers_per_item * (quota + quota / 32 + SETUP_TILES)) {
    if (lane == 0) share_by_item(call, worker, workers_per_item, share);
    return;
  }
  int position = cost;
#pragma unroll
  for (int step = 1; step < 32; step *= 2) {
    const int below = __shfl_up_sync(ALL_LANES, position, step);
    if (lane >= step) position += below;
  }
  share_by_cost(call, worker, quota, total, first, last, position - cost, share);
}

// One warp tells the merge which items this worker cuts. The merge reads that before it waits for
// this kernel, so it may not start until the records are out.
DEVICE void publish_cuts(const Call& call, const Share& share) {
  if (const int lane = lane_index(); lane < 2 && cluster_rank() == 0)
    call.slots[slot_index(blockIdx.x / CLUSTER, lane)].cut = share.cuts[lane];
  __threadfence();
  __syncwarp();
  let_next_kernel_start();
}

DEVICE Cut published_cut(const Call& call, bool opens_item) {
  const Slot& slot = call.slots[slot_index(blockIdx.x / CLUSTER, opens_item)];
  const int4 cut = __ldcg(reinterpret_cast<const int4*>(&slot.cut));
  return {cut.x, cut.y, cut.z};
}
