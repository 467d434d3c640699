// Carries the state across the pieces of cut sequences: wherever a place holds a map, in order,
// state[i] += state[i - 1] map[i]. A block takes 32 value rows of one head, a warp a 16x16 tile.
#pragma once
#include "params.cuh"

constexpr int SCAN_BLOCKS = 4, SCAN_ROWS = HEAD_SIZE / SCAN_BLOCKS, SCAN_BUFFERS = 3;

// The spare columns keep the rows that are read together in different banks.
struct ScanShared {
  struct Buffer {
    u16 map[HEAD_SIZE][HEAD_SIZE + 8];
    float offset[SCAN_ROWS][HEAD_SIZE + 8];
    float diagonal[HEAD_SIZE];
  } buffers[SCAN_BUFFERS];
  u16 carried[2][SCAN_ROWS][HEAD_SIZE + 8];  // they take turns, so one barrier a step is enough
};
static_assert(sizeof(ScanShared) <= SHARED_BYTES);

// By the block's 512 threads, 16 bytes each at a time.
template <class Element, int ROWS, int PITCH>
DEVICE void request_rows(Element (&to)[ROWS][PITCH], const Element* from) {
  constexpr int WIDTH = 16 / sizeof(Element);
#pragma unroll
  for (int first = 0; first < ROWS * HEAD_SIZE; first += 512 * WIDTH) {
    const int i = first + threadIdx.x * WIDTH;
    cp_async<16>(shared_address(&to[i / HEAD_SIZE][i % HEAD_SIZE]), from + i);
  }
}

// Starts to load the first piece that `places` has a bit for, and takes that bit out.
DEVICE void request_piece(const Params& p, int head, int first_row, u32& places,
                          ScanShared::Buffer& to) {
  if (places) {
    const Piece& piece = p.piece(__ffs(places) - 1, head);
    request_rows(to.map, piece.map);
    request_rows(to.offset, piece.state + first_row * HEAD_SIZE);
    if (const int i = 4 * threadIdx.x; i < HEAD_SIZE)
      cp_async<16>(shared_address(to.diagonal + i), piece.diagonal + i);
  }
  cp_async_commit();
  places &= places - 1;
}

// A warp's part of the state, in the matrix unit's layout.
struct ScanTile {
  int top, left;
  float2 at[4];  // [2 * column octet + row octet]

  DEVICE int row(int i) const { return top + i % 2 * 8 + lane_index() / 4; }
  DEVICE int column(int i) const { return left + i / 2 * 8 + lane_index() % 4 * 2; }
  DEVICE float2* within(float* rows, int i) const {
    return reinterpret_cast<float2*>(rows + row(i) * HEAD_SIZE + column(i));
  }

  // The product is in bf16, like every read of the state. Its diagonal terms, which carry a slow
  // channel's memory, are then exchanged for exact ones.
  DEVICE void advance(const u16 (&carried)[SCAN_ROWS][HEAD_SIZE + 8],
                      const ScanShared::Buffer& piece) {
    const int lane_row = lane_index() % 16, lane_column = lane_index() / 16 * 8;
    float sums[2][4] = {};
#pragma unroll
    for (int k = 0; k < HEAD_SIZE; k += 16) {
      u32 a[4], b[4];
      ldmatrix(a, shared_address(&carried[top + lane_row][k + lane_column]));
      ldmatrix_trans(b, shared_address(&piece.map[k + lane_row][left + lane_column]));
      mma<BF16>(sums[0], a, b[0], b[1]);
      mma<BF16>(sums[1], a, b[2], b[3]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& x = i % 2 ? at[i / 2].y : at[i / 2].x;
      const int channel = column(i / 2) + i % 2;
      const float2 rounded = unpack_bf16(pack_bf16(x, piece.diagonal[channel]));
      const float others = fmaf(-rounded.x, rounded.y, sums[i / 4][i % 4]);
      x = fmaf(x, piece.diagonal[channel], others + piece.offset[row(i / 2)][channel]);
    }
  }
};

DEVICE void run_scan(const Params& p, int head, int part) {
  ScanShared& shared = shared_storage<ScanShared>();
  const int first_row = part * SCAN_ROWS, warp = warp_index();
  const auto rows_of = [&](int place) {
    return p.piece(place, head).state + first_row * HEAD_SIZE;
  };
  const u32 mapped = __ballot_sync(ALL_LANES, lane_index() < p.places && p.is_mapped(lane_index()));
  u32 unrequested = mapped;
#pragma unroll 1
  for (int i = 0; i < SCAN_BUFFERS - 1; ++i)
    request_piece(p, head, first_row, unrequested, shared.buffers[i]);

  ScanTile tile{warp / 8 * 16, warp % 8 * 16};
#pragma unroll 1
  for (u32 left = mapped, step = 0; left; left &= left - 1, ++step) {
    const int place = __ffs(left) - 1;
    auto& carried = shared.carried[step % 2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (!(mapped >> (place - 1) & 1)) tile.at[i] = *tile.within(rows_of(place - 1), i);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      store_shared(shared_address(&carried[tile.row(i)][tile.column(i)]),
                   pack_bf16(tile.at[i].x, tile.at[i].y));
    cp_async_wait<SCAN_BUFFERS - 2>();
    __syncthreads();
    request_piece(p, head, first_row, unrequested,
                  shared.buffers[(step + SCAN_BUFFERS - 1) % SCAN_BUFFERS]);
    tile.advance(carried, shared.buffers[step % SCAN_BUFFERS]);
#pragma unroll
    for (int i = 0; i < 4; ++i) __stwb(tile.within(rows_of(place), i), tile.at[i]);
  }
  __syncthreads();
  if (threadIdx.x == 0) signal_counter(p.progress + head, 1);
}

// The scan's blocks come first in the grid, so they have started by now and wait for nothing.
DEVICE void await_scan(const Params& p, int head) {
  if (lane_index() == 0) await_counter(p.progress + head, SCAN_BLOCKS);
  __syncwarp();
}
