// Carries the state across the pieces of cut sequences: wherever a place holds a map, in order,
// state[i] += state[i - 1] map[i]. A block takes 32 value rows of one head, a warp a 16x16 tile.
#pragma once
#include "params.cuh"

constexpr int SCAN_BLOCKS = 4, SCAN_BUFFERS = 4;

struct ScanShared {
  // A block's part of a Piece.
  struct Buffer {
    u32 map[8][32][32];
    float4 offset[16][2][32];  // [warp][column octet][lane]
    float diagonal[HEAD_SIZE];
  } buffers[SCAN_BUFFERS];
  // The state as A operands, [warp][lane]. The two take turns, so one barrier a step is enough.
  uint4 carried[2][16][32];
  Mbarrier landed[SCAN_BUFFERS];
};
static_assert(sizeof(ScanShared) <= SHARED_BYTES);

// A warp's tile of the state, in the matrix unit's layout.
struct ScanTile {
  float4 at[2];  // by column octet

  DEVICE uint4 as_operand() const {
    return {pack_bf16(at[0].x, at[0].y), pack_bf16(at[0].z, at[0].w), pack_bf16(at[1].x, at[1].y),
            pack_bf16(at[1].z, at[1].w)};
  }

  // The product is in bf16, like every read of the state. Its diagonal terms, which carry a slow
  // channel's memory, are then exchanged for exact ones.
  DEVICE void advance(const uint4 (&carried)[16][32], const ScanShared::Buffer& piece, int warp) {
    const int lane = lane_index();
    float sums[2][4] = {};
#pragma unroll
    for (int step = 0; step < 8; ++step) {
      const uint4 a = carried[warp / 8 * 8 + step][lane];
      u32 b[4];
      ldmatrix_trans(b, shared_address(piece.map[step][warp % 8 * 4]) + 16 * lane);
      mma<BF16>(sums[0], {a.x, a.y, a.z, a.w}, b[0], b[1]);
      mma<BF16>(sums[1], {a.x, a.y, a.z, a.w}, b[2], b[3]);
    }
    const auto next = [](float old, float diagonal, float sum, float offset) {
      const float2 rounded = unpack_bf16(pack_bf16(old, diagonal));
      return fmaf(old, diagonal, fmaf(-rounded.x, rounded.y, sum) + offset);
    };
#pragma unroll
    for (int octet = 0; octet < 2; ++octet) {
      const float* diagonal = piece.diagonal + (warp % 8 * 16 + octet * 8 + lane % 4 * 2);
      const float4 x = at[octet], b = piece.offset[warp][octet][lane];
      const float (&sum)[4] = sums[octet];
      at[octet] = {next(x.x, diagonal[0], sum[0], b.x), next(x.y, diagonal[1], sum[1], b.y),
                   next(x.z, diagonal[0], sum[2], b.z), next(x.w, diagonal[1], sum[3], b.w)};
    }
  }
};

// Starts to load the first piece that `places` has a bit for, and takes that bit out.
DEVICE void request_piece(const Params& p, int head, int part, u32& places, u32 buffer) {
  if (places && threadIdx.x == 0) {
    ScanShared& shared = shared_storage<ScanShared>();
    ScanShared::Buffer& to = shared.buffers[buffer];
    Mbarrier& landed = shared.landed[buffer];
    const Piece& piece = p.piece(__ffs(places) - 1, head);
    landed.arrive_expecting(sizeof(to));
    bulk_load(shared_address(to.map), piece.map, sizeof(to.map), landed);
    bulk_load(shared_address(to.offset), piece.state[2 * part], sizeof(to.offset), landed);
    bulk_load(shared_address(to.diagonal), piece.diagonal, sizeof(to.diagonal), landed);
  }
  places &= places - 1;
}

DEVICE void run_scan(const Params& p, int head, int part) {
  ScanShared& shared = shared_storage<ScanShared>();
  const int warp = warp_index(), lane = lane_index();
  const auto stored = [&](int place, int octet) {
    return &p.piece(place, head).state[2 * part + warp / 8][warp % 8 * 2 + octet][lane];
  };
  const u32 mapped = __ballot_sync(ALL_LANES, lane < p.places && p.is_mapped(lane));
  if (!mapped) return;
  if (threadIdx.x == 0) {
    for (Mbarrier& landed : shared.landed) landed.init(1);
    fence_barrier_init();
  }
  u32 unrequested = mapped;
#pragma unroll 1
  for (int i = 0; i < SCAN_BUFFERS - 1; ++i) request_piece(p, head, part, unrequested, i);

  ScanTile tile;
#pragma unroll 1
  for (u32 left = mapped, step = 0; left; left &= left - 1, ++step) {
    const int place = __ffs(left) - 1;
    if (!(mapped >> (place - 1) & 1))
      tile = {{__ldcg(stored(place - 1, 0)), __ldcg(stored(place - 1, 1))}};
    shared.carried[step % 2][warp][lane] = tile.as_operand();
    __syncthreads();
    request_piece(p, head, part, unrequested, (step + SCAN_BUFFERS - 1) % SCAN_BUFFERS);
    shared.landed[step % SCAN_BUFFERS].wait(step / SCAN_BUFFERS % 2);
    tile.advance(shared.carried[step % 2], shared.buffers[step % SCAN_BUFFERS], warp);
    __stwb(stored(place, 0), tile.at[0]), __stwb(stored(place, 1), tile.at[1]);
  }
  __syncthreads();
  if (threadIdx.x == 0) signal_counter(p.progress + head, 1);
}

// The scan's blocks come first in the grid, so they have started by now and wait for nothing.
DEVICE void await_scan(const Params& p, int head) {
  if (lane_index() == 0) await_counter(p.progress + head, SCAN_BLOCKS);
  __syncwarp();
}
