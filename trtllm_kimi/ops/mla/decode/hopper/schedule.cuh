// Each worker finds its own share of the tiles from the live lengths, so nothing is planned on the
// host and a captured launch serves any lengths.
#pragma once

#include "layout.cuh"

// Loading an item's queries and storing its result cost about this many tiles.
constexpr int SETUP_TILES = 2;

// A whole block fills in `shared.share`. Each thread looks at a run of requests.
struct Schedule {
  const Call& call;
  Shared& shared;
  const int worker = blockIdx.x / CLUSTER, workers = gridDim.x / CLUSTER;
  const int run = ceil_div(call.batch, THREADS), first = threadIdx.x * run;
  Request own = {0, -1};  // the run's first, as last read

  // Reads the requests again. Returns whether the share that was found from them may be wrong.
  DEVICE bool has_changed() {
    const Request seen = own;
    own = call.request(first);
    return __syncthreads_or(run > 1 || own.first_row != seen.first_row || own.rows != seen.rows ||
                            own.length != seen.length);
  }

  template <class Visit>
  DEVICE void for_each_request(Visit visit) const {
#pragma unroll 1
    for (int i = 0; i < run; ++i)
      if (const Request request = i ? call.request(first + i) : own; request.rows)
        visit(first + i, request, tiles_of(request.length));
  }

  DEVICE void find_share() const {
    const int warp = warp_index(), lane = lane_index();
    int items = 0, cost = 0, longest = 0;
    for_each_request([&](int, const Request& request, int tiles) {
      items += request.items(), cost += request.items() * (SETUP_TILES + tiles);
      longest = max(longest, tiles);
    });
    const int warp_items = __reduce_add_sync(ALL_LANES, items);
    const int warp_cost = __reduce_add_sync(ALL_LANES, cost);
    longest = __reduce_max_sync(ALL_LANES, longest);
    auto& loads = shared.loads;
    if (lane == 0) loads[0][warp] = warp_items, loads[1][warp] = warp_cost, loads[2][warp] = longest;
    if (threadIdx.x == 0) shared.share = {};
    __syncthreads();

    if (warp_items > 0) {
      const auto sum = [&](int load, int warps) {
        return __reduce_add_sync(ALL_LANES, lane < warps ? loads[load][lane] : 0);
      };
      const int total = sum(1, WARPS), workers_per_item = u32(workers) / sum(0, WARPS);
      const int quota = max(ceil_div(total, workers), SETUP_TILES + 1);
      longest = __reduce_max_sync(ALL_LANES, loads[2][lane % WARPS]);
      // Sharing by item makes fewer pieces, which is worth a slightly longer share.
      if (longest <= workers_per_item * (quota + quota / 32 + SETUP_TILES))
        share_by_item(sum(0, warp) + sum_below(items), workers_per_item);
      else share_by_cost(sum(1, warp) + sum_below(cost), quota, total);
    }
    __syncthreads();
  }

  // Gives each item the same number of workers. `ahead` items precede this thread's.
  DEVICE void share_by_item(int ahead, u32 workers_per_item) const {
    const int piece = worker % workers_per_item;
    int item = worker / workers_per_item - ahead;
    for_each_request([&](int index, const Request& request, int tiles) {
      const int quota = ceil_div(tiles, workers_per_item);
      if (0 <= item && item < request.items() && piece * quota < tiles) {
        begin_at(index, request, item, 0, piece * quota);
        end_at(index, request, item, 0, min((piece + 1) * quota, tiles));
        cut(piece == 0, request, item, worker - piece, ceil_div(tiles, quota));
      }
      item -= request.items();
    });
  }

  // Lays all items end to end, each as its setup and then its tiles, and takes [low, high) of that
  // line. This thread looks for the two ends among its own items, which start at `position`.
  DEVICE void share_by_cost(int position, u32 quota, int total) const {
    const int low = worker * quota, high = min(low + int(quota), total);
    if (low >= total) return;
    for_each_request([&](int index, const Request& request, int tiles) {
      const u32 cost = SETUP_TILES + tiles, span = request.items() * cost;
#pragma unroll 1
      for (int is_end = 0; is_end < 2; ++is_end) {
        // An item of which only the setup is in the share is left to the next worker.
        const u32 offset = (is_end ? high - 1 - SETUP_TILES : low) - position;
        if (offset >= span) continue;
        const int item = offset / cost, start = position + item * cost + SETUP_TILES;
        if (is_end) end_at(index, request, item, start, min(high - start, tiles));
        else begin_at(index, request, item, start, max(low - start, 0));
        if (is_end ? start >= low && high < start + tiles : start < low) {
          const int opener = start / quota;
          cut(is_end, request, item, opener, (start + tiles - 1) / quota - opener + 1);
        }
      }
      position += span;
    });
  }

  // `start` is where the item's tiles start on the line.
  DEVICE void begin_at(int index, const Request& request, int item, int start, int tile) const {
    const int skipped = item * WORKER_ROWS;
    Share& share = shared.share;
    share.first = {request.first_row + skipped, request.rows - skipped, request.length};
    share.first_request = index, share.begin_tile = tile, share.first_continues = item > 0;
    share.low = start + tile;
  }
  DEVICE void end_at(int index, const Request& request, int item, int start, int tile) const {
    Share& share = shared.share;
    share.last_request = index, share.last_item_row = request.first_row + item * WORKER_ROWS;
    share.end_tile = tile, share.high = start + tile;
  }
  DEVICE void cut(bool opens_item, const Request& request, int item, int opener, int pieces) const {
    const int skipped = item * WORKER_ROWS, rows = min(request.rows - skipped, WORKER_ROWS);
    shared.share.cuts[opens_item] = {request.first_row + skipped, rows, opener, pieces};
  }
};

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
  return {cut.x, cut.y, cut.z, cut.w};
}
