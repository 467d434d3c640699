// Asynchronous copies between global and shared memory, cache policies, and 8x8 matrix moves.
#pragma once

// Copies BYTES (4, 8 or 16) for this thread, or writes zeros and reads nothing if not `valid`.
template <int BYTES>
DEVICE void cp_async(u32 to, const void* from, bool valid = true) {
  const u32 size = valid ? BYTES : 0;
  if constexpr (BYTES == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(size)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
                 ::"r"(to), "l"(from), "n"(BYTES), "r"(size) : "memory");
}
DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}
// One of the barrier's arrivals, made once this thread's copies so far have landed.
DEVICE void cp_async_arrive(Mbarrier& landed) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(&landed))
               : "memory");
}

// Contiguous copies by the bulk engine; addresses and sizes are multiples of 16.
DEVICE void bulk_load(u32 to, const void* from, u32 bytes, Mbarrier& landed) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
               " [%0], [%1], %2, [%3];"
               ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&landed)) : "memory");
}
DEVICE void bulk_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
}

DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }
DEVICE void prefetch_tensor_map(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

// How long L2 should keep a line, as createpolicy encodes it. EVICT_NORMAL leaves a cached line's
// priority as it is; BACK_TO_NORMAL resets it.
enum CachePolicy : u64 {
  EVICT_NORMAL = 0x1000000000000000,
  EVICT_FIRST = 0x12f0000000000000,
  EVICT_LAST = 0x14f0000000000000,
  BACK_TO_NORMAL = 0x16f0000000000000,
};

DEVICE void bulk_load(u32 to, const void* from, u32 bytes, Mbarrier& landed, CachePolicy policy) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
               " [%0], [%1], %2, [%3], %4;"
               ::"r"(to), "l"(from), "r"(bytes), "r"(shared_address(&landed)), "l"(u64(policy))
               : "memory");
}
DEVICE void bulk_prefetch(const void* from, u32 bytes, CachePolicy policy) {
  asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;"
               ::"l"(from), "r"(bytes), "l"(u64(policy)));
}

// One thread's loads, which bypass L1, and stores.
DEVICE float4 load_global(const float4* from, CachePolicy policy) {
  float4 x;
  asm volatile("ld.global.cg.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
               : "=f"(x.x), "=f"(x.y), "=f"(x.z), "=f"(x.w) : "l"(from), "l"(u64(policy)));
  return x;
}
DEVICE uint2 load_global(const uint2* from, CachePolicy policy) {
  uint2 x;
  asm volatile("ld.global.cg.L2::cache_hint.v2.u32 {%0, %1}, [%2], %3;"
               : "=r"(x.x), "=r"(x.y) : "l"(from), "l"(u64(policy)));
  return x;
}
DEVICE void store_global(float4* to, float4 x, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;"
               ::"l"(to), "f"(x.x), "f"(x.y), "f"(x.z), "f"(x.w), "l"(u64(policy)) : "memory");
}
DEVICE void store_global(uint2* to, uint2 x, CachePolicy policy) {
  asm volatile("st.global.L2::cache_hint.v2.u32 [%0], {%1, %2}, %3;"
               ::"l"(to), "r"(x.x), "r"(x.y), "l"(u64(policy)) : "memory");
}

// With an `if`, the compiler would branch around the work that leads to the store.
DEVICE void store_global_if(bool wanted, uint4* to, uint4 x) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5};}"
               ::"r"(u32(wanted)), "l"(to), "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w));
}

// Box copies; coordinates are innermost first, and shared addresses are multiples of 128. A load
// counts the whole box's bytes, in bounds or not. A multicast lands at the same address, and counts
// on the same barrier, in each block of the mask.
#define BOX_COPIES(rank, at2, at4, at5, ...)                                                       \
  DEVICE void tma_load(u32 to, const TensorMap& map, const int (&c)[rank], Mbarrier& landed,       \
                       CachePolicy policy = EVICT_NORMAL) {                                        \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global"                          \
                 ".mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {" at4 "}], [%2], %3;"   \
                 ::"r"(to), "l"(&map), "r"(shared_address(&landed)), "l"(u64(policy)), __VA_ARGS__ \
                 : "memory");                                                                      \
  }                                                                                                \
  DEVICE void tma_multicast(u32 to, const TensorMap& map, const int (&c)[rank], Mbarrier& landed,  \
                            u16 blocks, CachePolicy policy = EVICT_NORMAL) {                       \
    asm volatile("cp.async.bulk.tensor." #rank "d.shared::cluster.global"                          \
                 ".mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"                 \
                 " [%0], [%1, {" at5 "}], [%2], %3, %4;"                                           \
                 ::"r"(to), "l"(&map), "r"(shared_address(&landed)), "h"(blocks),                  \
                 "l"(u64(policy)), __VA_ARGS__ : "memory");                                        \
  }                                                                                                \
  DEVICE void tma_store(const TensorMap& map, const int (&c)[rank], u32 from) {                    \
    asm volatile("cp.async.bulk.tensor." #rank "d.global.shared::cta.bulk_group"                   \
                 " [%0, {" at2 "}], [%1];" ::"l"(&map), "r"(from), __VA_ARGS__ : "memory");        \
  }
BOX_COPIES(2, "%2,%3", "%4,%5", "%5,%6", "r"(c[0]), "r"(c[1]))
BOX_COPIES(3, "%2,%3,%4", "%4,%5,%6", "%5,%6,%7", "r"(c[0]), "r"(c[1]), "r"(c[2]))
BOX_COPIES(4, "%2,%3,%4,%5", "%4,%5,%6,%7", "%5,%6,%7,%8",
           "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]))
BOX_COPIES(5, "%2,%3,%4,%5,%6", "%4,%5,%6,%7,%8", "%5,%6,%7,%8,%9",
           "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4]))
#undef BOX_COPIES

// Groups of this thread's box stores. After the wait their shared memory may be reused; the data is
// in global memory by the kernel's end.
DEVICE void store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int PENDING>
DEVICE void store_wait_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

// Two or four 8x8 matrices of 16-bit values. Lane 8m + r gives the address of row r of matrix m;
// lane 4r + c holds, in register m, columns 2c and 2c + 1 of row r (of the transpose, for _trans).
#define MATRIX_MOVES(suffix, ptx)                                                          \
  DEVICE void ldmatrix##suffix(u32 (&r)[4], u32 row) {                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" ptx ".shared.b16 {%0,%1,%2,%3}, [%4];"    \
                 : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3]) : "r"(row) : "memory");  \
  }                                                                                        \
  DEVICE void ldmatrix##suffix(u32 (&r)[2], u32 row) {                                     \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" ptx ".shared.b16 {%0,%1}, [%2];"          \
                 : "=r"(r[0]), "=r"(r[1]) : "r"(row) : "memory");                          \
  }                                                                                        \
  DEVICE void stmatrix##suffix(u32 row, const u32 (&r)[4]) {                               \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" ptx ".shared.b16 [%0], {%1,%2,%3,%4};"    \
                 ::"r"(row), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");       \
  }                                                                                        \
  DEVICE void stmatrix##suffix(u32 row, const u32 (&r)[2]) {                               \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" ptx ".shared.b16 [%0], {%1,%2};"          \
                 ::"r"(row), "r"(r[0]), "r"(r[1]) : "memory");                             \
  }
MATRIX_MOVES(, "")
MATRIX_MOVES(_trans, ".trans")
#undef MATRIX_MOVES

// Transposes one such matrix in registers.
DEVICE u32 movmatrix(u32 matrix) {
  u32 d;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(d) : "r"(matrix));
  return d;
}
