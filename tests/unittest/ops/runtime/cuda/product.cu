// d[64, N] = a[64, K] b[N, K]^T through box loads and wgmma, for one choice of b's layout.
// K is 128 bytes. An operand is loaded as panels that are one swizzle wide (16 bytes if none).
#include <ptx.cuh>

constexpr Operand TYPE = Operand(OPERAND);
constexpr int WIDTH = WIDTH_BYTES, N = COLUMNS;
constexpr int BYTES = TYPE == E4M3 ? 1 : 2;
constexpr int K = 128 / BYTES, PANEL = WIDTH ? WIDTH : 16;

struct Params {
  TensorMap a, b;
  float* d;
};

struct Shared {
  u8 a[64 * 128], b[N * 128];
  Mbarrier landed;
};

template <bool TRANSPOSED>
DEVICE void load(u8* tile, const TensorMap& map, int lines, Mbarrier& landed) {
  const int rows = TRANSPOSED ? K : lines, row_bytes = TRANSPOSED ? lines * BYTES : 128;
  for (int at = 0; at < row_bytes; at += PANEL)
    tma_load(shared_address(tile + at * rows), map, {at / BYTES, 0}, landed);
}

// b's bytes 32 * step to 32 * step + 31 of K.
DEVICE u64 describe(const u8* tile, int step) {
  const u32 base = shared_address(tile), at = 32 * step;
  if (TRANSPOSE_B && WIDTH)
    return matrix_descriptor<WIDTH>(base + step * 16 * PANEL, 8 * PANEL, K * PANEL);
  if (TRANSPOSE_B) return matrix_descriptor<0>(base + step * 16 * PANEL, K * PANEL, 8 * PANEL);
  const u64 first = matrix_descriptor<WIDTH>(base, 8 * PANEL, N * PANEL);
  return advance(first, at / PANEL * N * PANEL + at % PANEL);
}

KERNEL(128, 1) product(PARAMS(Params) p) {
  Shared& shared = shared_storage<Shared>();
  const int warp = warp_index(), lane = lane_index();
  if (threadIdx.x == 0) shared.landed.init(1), fence_barrier_init();
  __syncthreads();
  if (warp == 0 && elect_one()) {
    shared.landed.arrive_expecting((64 + N) * 128);
    load<false>(shared.a, p.a, 64, shared.landed);
    load<TRANSPOSE_B>(shared.b, p.b, N, shared.landed);
  }
  shared.landed.wait(0);

  float d[N / 2];
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    const int row = 16 * warp + lane % 16, at = 32 * step + lane / 16 * 16;
    u32 a[4];
    ldmatrix(a, shared_address(shared.a) +
                    swizzle<PANEL>((at / PANEL * 64 + row) * PANEL + at % PANEL));
    const u64 b = describe(shared.b, step);
    wgmma_fence();
    wgmma_rs<TYPE, Major(TRANSPOSE_B)>(d, a, b, step > 0);
    wgmma_commit();
    wgmma_wait<0>();
    pin(d);
  }
#pragma unroll
  for (int i = 0; i < N / 2; ++i)
    p.d[(16 * warp + lane / 4 + i / 2 % 2 * 8) * N + i / 4 * 8 + lane % 4 * 2 + i % 2] = d[i];
}
