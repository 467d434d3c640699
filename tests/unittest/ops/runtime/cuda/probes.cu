// Small kernels that exercise the wrappers other than wgmma.
#include <ptx.cuh>

struct Buffers {
  const u32* in;
  u32* out;
};

// in: a[16, 16] and b[16, 8] in bf16. out: a^T by stmatrix, a^T by movmatrix, then a b in fp32.
KERNEL(32, 1) warp_matrices(PARAMS(Buffers) p) {
  const u32 base = shared_address(&shared_storage<u8[1280]>()), lane = lane_index();
  cp_async<16>(base + 16 * lane, p.in + 4 * lane);
  cp_async<8>(base + 512 + 8 * lane, p.in + 128 + 2 * lane);
  cp_async_commit();
  cp_async_wait<0>();
  __syncwarp();
  u32 a[4], b[2];
  ldmatrix(a, base + lane % 16 * 32 + lane / 16 * 16);
  ldmatrix_trans(b, base + 512 + lane % 16 * 16);
  stmatrix_trans(base + 768 + (lane / 16 * 8 + lane % 8) * 32 + lane / 8 % 2 * 16, a);
  __syncwarp();
  float d[4] = {};
  mma<BF16>(d, a, b[0], b[1]);
  for (int i = 0; i < 4; ++i) {
    p.out[32 * i + lane] = load_shared<u32>(base + 768 + 4 * (32 * i + lane));
    p.out[128 + (i / 2 * 8 + lane / 4) * 8 + i % 2 * 4 + lane % 4] = movmatrix(a[i]);
    p.out[256 + (i / 2 * 8 + lane / 4) * 8 + lane % 4 * 2 + i % 2] = __float_as_uint(d[i]);
  }
}

// in: [64, 3] words: four E4M3 values and two floats. out: [64, 4] pairs.
KERNEL(64, 1) conversions(PARAMS(Buffers) p) {
  const u32* in = p.in + 3 * threadIdx.x;
  u32* out = p.out + 4 * threadIdx.x;
  e4m3_to_f16(in[0], out[0], out[1]);
  out[2] = pack_f16(__uint_as_float(in[1]), __uint_as_float(in[2]));
  out[3] = pack_bf16(__uint_as_float(in[1]), __uint_as_float(in[2]));
}

struct Maps {
  TensorMap from, to;
};

// Each block of a pair loads 8 rows of 64 bytes for both, and stores all 16 to its own plane.
KERNEL(32, 1) multicast(PARAMS(Maps) p) {
  struct Shared {
    u8 rows[16][64];
    Mbarrier landed;
  }& shared = shared_storage<Shared>();
  const int rank = cluster_rank();
  if (threadIdx.x == 0) shared.landed.init(1), fence_barrier_init();
  cluster_arrive(), cluster_wait();
  wait_for_previous_kernel();
  if (elect_one()) {
    shared.landed.arrive_expecting(1024);
    tma_multicast(shared_address(shared.rows[8 * rank]), p.from, {0, 8 * rank}, shared.landed, 3);
    shared.landed.wait(0);
    tma_store(p.to, {0, 0, rank}, shared_address(shared.rows));
    store_commit();
    store_wait_read<0>();
  }
  __syncwarp();
  cluster_arrive(), cluster_wait();
}

// Copies 16 bytes through shared memory, with the mistake that in[0] names.
KERNEL(32, 1) faulty(PARAMS(Buffers) p) {
  struct Shared {
    u32 words[4];
    Mbarrier landed;
  }& shared = shared_storage<Shared>();
  enum { NONE, WRONG_BYTE_COUNT, NO_WAIT };
  if (threadIdx.x) return;
  shared.landed.init(1);
  shared.landed.arrive_expecting(p.in[0] == WRONG_BYTE_COUNT ? 32 : 16);
  bulk_load(shared_address(shared.words), p.in, 16, shared.landed);
  if (p.in[0] != NO_WAIT) shared.landed.wait(0);
  p.out[0] = shared.words[1];
  shared.landed.wait(0);
}
