// The second launch for cut sequences. With S the state at a piece's start, its outputs are
// `offsets + queries S^T`, and its states `S map + state`; the first launch has left the rest of
// those terms in scratch. Each block finds its own S by walking the earlier pieces, so none waits.
#include "norm.cuh"
#include "state.cuh"

constexpr int WARPS = 8, TILE_TOKENS = 64;

struct FinishShared {
  Piece pieces[2];
  union {
    uint4 operand[HEAD_SIZE / 8][HEAD_SIZE / 8][8];  // S in bf16: [8 values][8 keys][value]
    u8 relay[WARPS][Relay::BYTES];
  };
  NormWeight norm_weight;
  Mbarrier landed[2];
};
static_assert(sizeof(FinishShared) <= SHARED_BYTES);

// Takes states through pieces, which are requested in the same order and at most two ahead.
struct Walk {
  FinishShared& shared;
  u32 requested = 0, applied = 0;

  DEVICE void request(const Piece& piece) {
    const u32 buffer = requested++ % 2;
    if (threadIdx.x > 0) return;
    shared.landed[buffer].arrive_expecting(sizeof piece);
    bulk_load(shared_address(&shared.pieces[buffer]), &piece, sizeof piece, shared.landed[buffer]);
  }

  // The product is in bf16, like every read of the state, but for the map's diagonal.
  DEVICE void apply(State<0>& state) {
    const Piece& piece = shared.pieces[applied % 2];
    u32 rounded[8][4];
    state.round(rounded);
    shared.landed[applied % 2].wait(applied / 2 % 2);
    ++applied;
#pragma unroll
    for (int j = 0; j < 16; ++j) {
      const float4 offset = piece.state[threadIdx.x / 32][j][lane_index()];
      const float2 kept = reinterpret_cast<const float2*>(piece.diagonal)[4 * j + lane_index() % 4];
      float* x = state.at + 4 * j;
      x[0] = fmaf(x[0], kept.x, offset.x), x[1] = fmaf(x[1], kept.y, offset.y);
      x[2] = fmaf(x[2], kept.x, offset.z), x[3] = fmaf(x[3], kept.y, offset.w);
    }
    const u64 map = matrix_descriptor<0>(shared_address(piece.map), 256, 128);
    pin(state.at);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 8; ++step)
      wgmma_rs<BF16, MN_MAJOR>(state.at, rounded[step], advance(map, step * sizeof piece.map[0]));
    wgmma_commit();
    wgmma_wait<0>();
    pin(state.at);
    __syncthreads();  // the buffer is free again
  }

  // The state at the start of the piece in `place`.
  DEVICE void run_to(State<0>& state, const Params& p, int first_place, int place, int head) {
    for (int i = first_place + 1; i < min(place, first_place + 3); ++i) request(p.piece(i, head));
    state.load(p.piece(first_place, head));
#pragma unroll 1
    for (int i = first_place + 1; i < place; ++i) {
      apply(state);
      if (i + 2 < place) request(p.piece(i + 2, head));
    }
  }
};

// Writes the piece's snapshots and, after a row's last piece, its final state.
DEVICE void finish_states(const Params& p, FinishShared& shared, const CutRow& cut, int place,
                          int head) {
  const int piece = place - cut.first_place;
  const Task task{OFFSET, cut.row, head, cut.span.origin, cut.begin(piece), cut.begin(piece + 1)};
  Walk walk{shared};
  State<0> start;
  bool has_start = false;
  const auto save = [&](i64 slot, const Piece& rest) {
    if (!has_start) walk.run_to(start, p, cut.first_place, place, head);
    has_start = true;
    walk.request(rest);
    State<0> state = start;
    walk.apply(state);
    state.store(p.state(slot, head), Relay(shared.relay));
  };
  Stops stops;
  for (int position = stops.after(p, task, task.begin);;) {
    const int stop = stops.after(p, task, position, [&](int slot, int entry) {
      save(slot, p.snapshot_piece(cut.row, entry, head));
    });
    if (position == task.end) break;
    position = stop;
  }
  if (piece == cut.pieces - 1) save(cut.slot, p.piece(place, head));
}

// A warpgroup's 64 tokens of a bf16 tensor, as its matrix instructions take them. So that accesses
// are 16 bytes wide, column 32i + 8m + 2c + e of a product stands for channel 32i + 8c + 2m + e.
struct TokenTile {
  uint4 at[2][4];  // [token g or g + 8][i]

  static DEVICE int token(int half) {
    return threadIdx.x / 32 % 4 * 16 + 8 * half + lane_index() / 4;
  }
  static DEVICE float4* spot(Rows rows, i64 first, int channel, int half) {
    return reinterpret_cast<float4*>(rows.at(first + token(half), channel)) + lane_index() % 4;
  }
  DEVICE void load(Rows rows, i64 first, int channel, int count) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float4* from = spot(rows, first, channel, i / 4) + i % 4 * 4;
      const float4 bits = token(i / 4) < count ? load_global(from, EVICT_FIRST) : float4{};
      at[i / 4][i % 4] = __builtin_bit_cast(uint4, bits);
    }
  }
  // Into L2. A thread takes half a token.
  static DEVICE void prefetch(Rows rows, i64 first, int channel, int count) {
    const int token = threadIdx.x % 128 / 2;
    if (token < count) prefetch_line(rows.at(first + token, channel + threadIdx.x % 2 * 64));
  }
};

DEVICE void store_operand(FinishShared& shared, const State<0>& state) {
  const int warp = threadIdx.x / 32, g = lane_index() / 4, c = lane_index() % 4;
#pragma unroll
  for (int h = 0; h < 2; ++h) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* x = state.at + 16 * i + 2 * h;
      shared.operand[warp / 2 * 4 + g / 2][4 * i + c][warp % 2 * 4 + 2 * h + g % 2] = {
          pack_bf16(x[0], x[1]), pack_bf16(x[4], x[5]), pack_bf16(x[8], x[9]),
          pack_bf16(x[12], x[13])};
    }
  }
  fence_async_shared();
  __syncthreads();
}

// The piece's tiles go round the warpgroups of its `p.slices` blocks. They go backwards, as L2
// may still hold what the first launch wrote last. Whatever passes here is to leave L2 before that.
DEVICE void finish_outputs(const Params& p, FinishShared& shared, const CutRow& cut, int place,
                           int head, int slice) {
  const int piece = place - cut.first_place, channel = head * HEAD_SIZE;
  const int begin = cut.span.origin + cut.begin(piece);
  const int end = cut.span.origin + cut.begin(piece + 1);
  const int tiles = (end - begin + TILE_TOKENS - 1) / TILE_TOKENS, stride = 2 * p.slices;
  if (2 * slice >= tiles) return;
  const auto first_of = [&](int tile) { return begin + (tiles - 1 - tile) * TILE_TOKENS; };
  const auto count_of = [&](int tile) { return tile < tiles ? end - first_of(tile) : 0; };
  const auto prefetch_gates = [&](int tile) {
    if (NORM) TokenTile::prefetch(p.output_gate, first_of(tile), channel, count_of(tile));
  };
  int tile = 2 * slice + warp_index() / 4;
  prefetch_gates(tile), prefetch_gates(tile + stride);
  State<0> state;
  Walk{shared}.run_to(state, p, cut.first_place, place, head);

  TokenTile queries, offsets, gates;
  const auto load_partials = [&](int tile) {
    const int first = first_of(tile), count = count_of(tile);
    queries.load(p.partials, p.partial_row(MAP, head, first), 0, count);
    offsets.load(p.partials, p.partial_row(OFFSET, head, first), 0, count);
  };
  load_partials(tile);
  store_operand(shared, state);
  const u64 operand = matrix_descriptor<0>(shared_address(shared.operand), 2048, 128);
#pragma unroll 1
  for (; tile < tiles; tile += stride) {
    const int first = first_of(tile);
    if constexpr (NORM) gates.load(p.output_gate, first, channel, end - first);
    prefetch_gates(tile + 2 * stride);
    float sums[64];
    const auto entry = [](int h, int i, int j) { return 16 * i + j / 2 * 4 + 2 * h + j % 2; };
    u32 a[8][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        const Octet offset = unpack_octet(offsets.at[h][i]);
#pragma unroll
        for (int j = 0; j < 8; ++j) sums[entry(h, i, j)] = offset.at[j];
        const uint4 q = queries.at[h][i];
        a[2 * i][h] = q.x, a[2 * i][2 + h] = q.y, a[2 * i + 1][h] = q.z, a[2 * i + 1][2 + h] = q.w;
      }
      pin(a[2 * i]), pin(a[2 * i + 1]);
    }
    pin(sums);
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 8; ++step)
      wgmma_rs<BF16>(sums, a[step], advance(operand, 256 * step));
    wgmma_commit();
    wgmma_wait<0>();
    pin(sums);
    load_partials(tile + stride);

#pragma unroll
    for (int h = 0; h < 2; ++h) {
      Octet outputs[4];
#pragma unroll
      for (int i = 0; i < 32; ++i) outputs[i / 8].at[i % 8] = sums[entry(h, i / 8, i % 8)];
      float4* to = TokenTile::spot(p.out, first, channel, h);
      const float scale = NORM ? inverse_rms(outputs, p.norm_eps) : 1.f;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const Octet* weights = shared.norm_weight.at;
        if constexpr (NORM)
          gate_octet(outputs[i], scale, weights[4 * i + lane_index() % 4], gates.at[h][i]);
        const float4 bits = __builtin_bit_cast(float4, pack_octet(outputs[i]));
        if (TokenTile::token(h) < end - first) store_global(to + 4 * i, bits, EVICT_FIRST);
      }
    }
  }
}

// For each place from 1 on and each head, `p.slices` blocks take the outputs. Those for the states
// follow, from the last place down: most of them find nothing to do.
KERNEL(32 * WARPS, 1) kda_prefill_finish(PARAMS(Params) p) {
  FinishShared& shared = shared_storage<FinishShared>();
  const int head = blockIdx.x % p.heads, index = blockIdx.x / p.heads;
  const int place = p.places - 1 - index % (p.places - 1), slice = index / (p.places - 1);
  if (threadIdx.x == 0) shared.landed[0].init(1), shared.landed[1].init(1), fence_barrier_init();
  // The first launch has made its own wait, and writes none of what is read before this one.
  if (NORM && threadIdx.x < HEAD_SIZE) shared.norm_weight.load(p, threadIdx.x);
  const CutRow cut(p, place);
  const bool is_idle = !cut.holds(place) || place == cut.first_place;
  // One block must wait in any case, or this launch could end before the first.
  if (is_idle && blockIdx.x > 0) return;
  wait_for_previous_kernel();
  let_next_kernel_start();
  __syncthreads();
  if (is_idle) return;
  if (slice < p.slices)
    finish_outputs(p, shared, cut, place, head, slice);
  else
    finish_states(p, shared, cut, place, head);
}
