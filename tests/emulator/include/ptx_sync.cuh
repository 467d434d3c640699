// CPU twin of ptx_sync.cuh.
#pragma once

template <class T>
T& shared_storage() {
  return *reinterpret_cast<T*>(emu::shared_at(emu::SHARED_BASE, sizeof(T), alignof(T)));
}

inline u32 shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - emu::self->block->shared + emu::SHARED_BASE;
}
inline void* shared_pointer(u32 address) { return emu::shared_at(address, 1, 1); }

struct alignas(8) Mbarrier {
  u32 phase;
  u32 unused;

  void init(u32 count) { phase = 0, counts() = {count, count, 0}; }
  void arrive() { update(emu::self->block, 1, 0); }
  void arrive_expecting(u32 bytes) { update(emu::self->block, 1, bytes); }
  void arrive_at(u32 rank) {
    emu::Block* block = &emu::self->block->cluster->blocks.at(rank);
    twin(block)->update(block, 1, 0);
  }
  void send_to(u32 rank, u32 to, float value) {
    emu::Block* block = &emu::self->block->cluster->blocks.at(rank);
    emu::loads_in_flight.push_back(
        [=, place = emu::shared_at(to, 4, 4, block), barrier = twin(block)] {
          memcpy(place, &value, 4);
          barrier->update(block, 0, -4);
        });
  }
  bool has_ended(u32 parity) {
    if (parity > 1) emu::fail("parity %ld is neither 0 nor 1", parity);
    return (phase & 1) != parity;
  }
  void wait(u32 parity) {
    while (!has_ended(parity)) emu::sleep_until_changed(&phase, "an mbarrier");
  }

  Mbarrier* twin(emu::Block* block) {
    return reinterpret_cast<Mbarrier*>(emu::shared_at(shared_address(this), 8, 8, block));
  }
  void update(emu::Block* owner, u32 arrivals, int bytes) {
    if (!owner->running) emu::fail("a barrier's block has exited");
    if (phase == ~0u) emu::fail("a barrier is used before its init");
    Counts& now = counts();
    if (arrivals > now.pending) emu::fail("too many arrivals on a barrier");
    now.pending -= arrivals, now.bytes += bytes;
    if (!now.pending && !now.bytes) now.pending = now.count, ++phase;
  }

 private:
  struct Counts {
    u32 count, pending;
    int bytes;
  };
  // The counts do not fit beside the phase, so they are kept by address.
  Counts& counts() {
    static std::unordered_map<Mbarrier*, Counts> all;
    return all[this];
  }
};

inline void fence_barrier_init() {}
inline void fence_async_shared() {}

inline void warp_barrier(u32) { __syncwarp(); }
inline void named_barrier(u32 id, u32 threads) {
  emu::sync(emu::self->block->named_barriers[id], threads, "a named barrier");
}
inline bool elect_one() { return __syncwarp(), emu::lane() == 0; }

inline u32 cluster_rank() { return emu::self->block->rank; }
inline void cluster_arrive() {
  emu::Barrier& barrier = emu::self->block->cluster->barrier;
  emu::self->cluster_generation = barrier.generation;
  emu::arrive(barrier, emu::launch.cluster * emu::launch.threads);
}
inline void cluster_wait() {
  const u32& generation = emu::self->block->cluster->barrier.generation;
  if (generation == emu::self->cluster_generation)
    emu::sleep_until_changed(&generation, "the cluster");
}

template <int COUNT>
void grow_registers() {}
template <int COUNT>
void shrink_registers() {}

inline void wait_for_previous_kernel() {}
inline void let_next_kernel_start() {}

inline void signal_counter(int* counter, int amount) { *counter += amount; }
inline void await_counter(const int* counter, int least) {
  while (*counter < least) emu::sleep_until_changed((const u32*)counter, "a global counter");
}
