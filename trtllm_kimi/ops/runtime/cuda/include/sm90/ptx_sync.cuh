// Shared memory, barriers, fences, clusters and the order between kernels.
#pragma once

// The block's dynamic shared memory, aligned to 1,024 bytes. Declare no static shared memory.
template <class T>
DEVICE T& shared_storage() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return *reinterpret_cast<T*>(dynamic_shared);
}

DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }
DEVICE void* shared_pointer(u32 address) { return __cvta_shared_to_generic(address); }

// A phase ends when `count` threads have arrived and all expected bytes have landed.
struct Mbarrier {
  u64 state;

  // Follow with fence_barrier_init() and a block or cluster barrier.
  DEVICE void init(u32 count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(count)
                 : "memory");
  }
  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  DEVICE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }
  // Arrives on this barrier's twin in block `rank` of the cluster.
  DEVICE void arrive_at(u32 rank) {
    asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [a];}"
                 ::"r"(shared_address(this)), "r"(rank) : "memory");
  }
  // Writes a word at address `to` of block `rank`, and counts its bytes on this barrier there.
  DEVICE void send_to(u32 rank, u32 to, float value) {
    asm volatile("{.reg .b32 a, b; mapa.shared::cluster.u32 a, %0, %2;"
                 " mapa.shared::cluster.u32 b, %1, %2;"
                 " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [a], %3, [b];}"
                 ::"r"(to), "r"(shared_address(this)), "r"(rank), "r"(__float_as_uint(value))
                 : "memory");
  }
  // Phase n, counted from 0, has parity n & 1. On a fresh barrier, parity 1 counts as ended.
  DEVICE bool has_ended(u32 parity) {
    u32 ended;
    asm volatile("{.reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2;"
                 " selp.b32 %0, 1, 0, p;}"
                 : "=r"(ended) : "r"(shared_address(this)), "r"(parity) : "memory");
    return ended;
  }
  DEVICE void wait(u32 parity) {
    asm volatile("{.reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
                 " @!p bra again;}"
                 ::"r"(shared_address(this)), "r"(parity) : "memory");
  }
};

DEVICE void fence_barrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Orders this thread's ordinary shared-memory accesses before those of wgmma and the copy engine.
DEVICE void fence_async_shared() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// __syncwarp for a converged warp, on a named barrier of its own, 1 to 15.
DEVICE void warp_barrier(u32 id) { asm volatile("bar.sync %0, 32;" ::"r"(id) : "memory"); }
// The same for `threads` threads, in whole warps.
DEVICE void named_barrier(u32 id, u32 threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// True in one lane of a converged warp.
DEVICE bool elect_one() {
  u32 elected;
  asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 %0, 1, 0, p;}" : "=r"(elected));
  return elected;
}

DEVICE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The two halves of a cluster's barrier, with no memory fence: enough after fence_barrier_init().
DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A whole warpgroup changes its register budget, to a multiple of 8 from 24 to 256.
template <int COUNT>
DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}
template <int COUNT>
DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Programmatic dependent launch. The wait returns once the previous kernel has wholly ended.
DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
DEVICE void let_next_kernel_start() { asm volatile("griddepcontrol.launch_dependents;"); }

// A counter in global memory that orders data between blocks that are running together.
DEVICE void signal_counter(int* counter, int amount) {
  asm volatile("red.release.gpu.global.add.s32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}
DEVICE void await_counter(const int* counter, int least) {
  int seen;
  do {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
  } while (seen < least);
}
