// Blocks, warps and threads as fibers, and the scheduler that interleaves them.
#pragma once

#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <unordered_map>
#include <vector>

struct uint3 {
  unsigned x, y, z;
};

namespace emu {

constexpr unsigned SHARED_BASE = 1024;  // as on the GPU, which reserves the first KiB
constexpr size_t STACK_BYTES = 128 << 10;

using Action = std::function<void()>;

// Asynchronous work that is committed in groups and done only when it is waited for.
struct Groups {
  std::vector<Action> actions;
  std::vector<size_t> ends;
  size_t done = 0;

  void commit() { ends.push_back(actions.size()); }
  void wait(size_t pending) {
    if (ends.size() > pending) finish(ends[ends.size() - 1 - pending]);
  }
  void finish(size_t end) {
    for (; done < end; ++done) Action(std::move(actions[done]))();
  }
};

struct Barrier {
  unsigned arrived = 0, generation = 0;
};

struct Warp {
  Barrier barrier;
  const void* offers[32];
  const char* operation;
  Groups wgmmas;
};

struct Block;
struct Cluster;

struct Thread {
  uint3 index;
  Block* block;
  Warp* warp;
  char* stack;
  jmp_buf context;
  bool started, ended;
  const unsigned* watched;  // the thread sleeps while *watched == seen
  unsigned seen, cluster_generation;
  const char* waiting_for;
  Groups copies, stores;

  bool can_run() const { return !ended && (!watched || *watched != seen); }
};

struct Block {
  uint3 index;
  unsigned rank, running, votes;
  Cluster* cluster;
  char* shared;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  Barrier barrier, named_barriers[16];
};

struct Cluster {
  std::vector<Block> blocks;
  Barrier barrier;
  unsigned running;
};

struct Launch {
  uint3 grid;
  unsigned threads, shared_bytes, cluster, resident_blocks, seed;
};

inline Launch launch;
inline Action body;
inline Thread* self;
inline std::vector<Action> loads_in_flight;
inline jmp_buf scheduler, abandon;
inline char fault[4096];

[[noreturn]] inline void fail(const char* what, long value = 0) {
  const uint3 block = self->block->index;
  const int length = snprintf(fault, sizeof fault, "block (%u, %u, %u), thread %u: ", block.x,
                              block.y, block.z, self->index.x);
  snprintf(fault + length, sizeof fault - length, what, value);
  _longjmp(abandon, 1);
}

inline unsigned lane() { return self->index.x % 32; }

inline char* shared_at(unsigned address, unsigned bytes, unsigned alignment,
                       Block* block = nullptr) {
  if (address % alignment) fail("misaligned shared address %ld", address);
  if (address < SHARED_BASE || address - SHARED_BASE + bytes > launch.shared_bytes)
    fail("shared address %ld is out of range", address);
  return (block ? block : self->block)->shared + (address - SHARED_BASE);
}

[[gnu::noinline]] inline void sleep_until_changed(const unsigned* word, const char* waiting_for) {
  self->watched = word, self->seen = *word, self->waiting_for = waiting_for;
  if (!_setjmp(self->context)) _longjmp(scheduler, 1);
}

inline bool arrive(Barrier& barrier, unsigned count) {
  if (++barrier.arrived < count) return false;
  barrier.arrived = 0, ++barrier.generation;
  return true;
}

inline void sync(Barrier& barrier, unsigned count, const char* name) {
  if (!arrive(barrier, count)) sleep_until_changed(&barrier.generation, name);
}

// A warp-wide instruction: each lane offers its operands, and the last to arrive runs
// `perform(lanes)` for all of them.
template <class Operands, class Perform>
void collective(const char* name, Operands& mine, Perform perform) {
  Warp& warp = *self->warp;
  if (warp.barrier.arrived && strcmp(warp.operation, name)) fail("the warp has diverged");
  warp.operation = name, warp.offers[lane()] = &mine;
  if (warp.barrier.arrived == 31) perform((Operands* const*)warp.offers);
  sync(warp.barrier, 32, name);
}

inline void thread_main() {
  body();
  if (self->stores.done < self->stores.actions.size()) fail("a bulk store was never waited for");
  self->ended = true, --self->block->running, --self->block->cluster->running;
  _longjmp(scheduler, 1);
}

// Only a fiber's start uses ucontext, whose switches cost a system call each.
[[gnu::noinline]] inline void resume(Thread& thread) {
  self = &thread, thread.watched = nullptr;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.context, 1);
  thread.started = true;
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {}, start.uc_stack.ss_sp = thread.stack, start.uc_stack.ss_size = STACK_BYTES;
  makecontext(&start, thread_main, 0);
  setcontext(&start);
}

// A place on the device for one cluster at a time.
struct Seat {
  Cluster cluster{};
  char* memory = nullptr;

  ~Seat() { free(memory); }

  void admit(size_t first_block) {
    const size_t shared = (launch.shared_bytes + 1023) / 1024 * 1024;
    const size_t per_block = shared + launch.threads * STACK_BYTES;
    if (!memory) memory = (char*)aligned_alloc(1024, launch.cluster * per_block);
    cluster = {std::vector<Block>(launch.cluster), {}, launch.cluster * launch.threads};
    for (unsigned rank = 0; rank < launch.cluster; ++rank) {
      Block& block = cluster.blocks[rank];
      const size_t n = first_block + rank, width = launch.grid.x, height = launch.grid.y;
      block.index = {unsigned(n % width), unsigned(n / width % height),
                     unsigned(n / width / height)};
      block.rank = rank, block.running = launch.threads, block.cluster = &cluster;
      block.shared = (char*)memset(memory + rank * per_block, 0xff, shared);
      block.threads.resize(launch.threads), block.warps.resize(launch.threads / 32);
      for (unsigned i = 0; i < launch.threads; ++i) {
        Thread& thread = block.threads[i];
        thread.index = {i, 0, 0}, thread.block = &block, thread.warp = &block.warps[i / 32];
        thread.stack = block.shared + shared + i * STACK_BYTES;
      }
    }
  }
};

inline unsigned random_below(unsigned limit) { return rand_r(&launch.seed) % limit; }

// Runs each warp, from a random one on, until it blocks. Tells whether any thread moved.
inline bool run_warps(Block& block) {
  bool any = false;
  const unsigned warps = block.warps.size(), first = random_below(warps), down = random_below(2);
  for (unsigned i = 0; i < warps; ++i) {
    Thread* lanes = &block.threads[(first + (down ? warps - i : i)) % warps * 32];
    for (bool moved = true; moved; any |= moved) {
      moved = false;
      for (unsigned l = 0; l < 32; ++l)
        if (Thread& thread = lanes[down ? 31 - l : l]; thread.can_run())
          resume(thread), moved = true;
    }
  }
  return any;
}

inline void describe_deadlock(const std::vector<Seat>& seats) {
  size_t length = snprintf(fault, sizeof fault, "deadlock");
  for (const Seat& seat : seats)
    for (const Block& block : seat.cluster.blocks) {
      const unsigned* previous = nullptr;
      for (const Thread& thread : block.threads) {
        if (thread.ended || thread.watched == previous || length > sizeof fault - 200) continue;
        previous = thread.watched;
        length += snprintf(fault + length, 200, "\n  block %u, from thread %u: %s", block.index.x,
                           thread.index.x, thread.waiting_for);
        if (const size_t offset = (char*)previous - block.shared; offset < launch.shared_bytes)
          length += snprintf(fault + length, 40, " at shared offset %zu", offset);
      }
    }
}

// Returns null, or what went wrong.
inline const char* run_grid() {
  static std::vector<Seat> seats;
  seats = std::vector<Seat>(launch.resident_blocks / launch.cluster);
  loads_in_flight.clear();
  if (_setjmp(abandon)) return fault;
  const size_t blocks = size_t(launch.grid.x) * launch.grid.y * launch.grid.z;
  for (size_t admitted = 0;;) {
    bool busy = false, moved = false;
    for (Seat& seat : seats) {
      if (!seat.cluster.running && admitted < blocks)
        seat.admit(admitted), admitted += launch.cluster;
      if (!seat.cluster.running) continue;
      busy = true;
      for (Block& block : seat.cluster.blocks) moved |= run_warps(block);
    }
    if (moved) continue;
    if (loads_in_flight.empty()) return busy ? describe_deadlock(seats), fault : nullptr;
    // A load lands only when nothing else can happen, and in any order.
    std::swap(loads_in_flight[random_below(loads_in_flight.size())], loads_in_flight.back());
    loads_in_flight.back()();
    loads_in_flight.pop_back();
  }
}

}  // namespace emu
