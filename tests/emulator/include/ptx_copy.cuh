// CPU twin of ptx_copy.cuh. A load turns its target into NaN at once, and fills it later.
#pragma once

namespace emu {

// What the emulator keeps in a TensorMap. strides[0] is the element size.
struct BoxLayout {
  char* base;
  i64 strides[5];
  u32 sizes[5], box[5], rank, swizzle;

  u32 bytes() const { return strides[0] * box[0] * box[1] * box[2] * box[3] * box[4]; }
};

inline u32 swizzled(u32 address, u32 width) {
  return width ? address ^ ((address >> 3) & (width - 16)) : address;
}

// A box at given coordinates, and its place in one block's shared memory.
struct Box {
  BoxLayout layout;
  int corner[5] = {};
  u32 address;
  char* shared;

  Box(const TensorMap& map, const int* c, u32 rank, u32 address, Block* block) : address(address) {
    memcpy(&layout, &map, sizeof layout);
    memcpy(corner, c, rank * sizeof(int));
    if (rank != layout.rank) fail("the tensor map has %ld axes", layout.rank);
    if (corner[0] * layout.strides[0] % 16) fail("a box starts off a 16-byte boundary");
    shared = shared_at(address, layout.bytes(), 128, block);
  }

  // Calls move(shared, global or null if out of bounds, bytes) for each element.
  template <class Move>
  void each(Move move) const {
    const u32 size = layout.strides[0], width = layout.box[0] * size;
    for (u32 row = 0; row < layout.bytes() / width; ++row) {
      char* global = layout.base;
      bool inside = true;
      for (u32 axis = 1, rest = row; axis < 5; rest /= layout.box[axis++]) {
        const i64 at = i64(corner[axis]) + rest % layout.box[axis];
        inside &= at >= 0 && at < layout.sizes[axis], global += at * layout.strides[axis];
      }
      for (i64 i = 0, at = corner[0]; i < layout.box[0]; ++i, ++at) {
        const u32 place = swizzled(address + row * width + i * size, layout.swizzle);
        const bool present = inside && at >= 0 && at < layout.sizes[0];
        move(shared + int(place - address), present ? global + at * size : nullptr, size);
      }
    }
  }
};

inline void load_box(const Box& box, Mbarrier& landed, Block* block) {
  memset(box.shared, 0xff, box.layout.bytes());
  loads_in_flight.push_back([box, block, barrier = landed.twin(block)] {
    box.each([](char* to, char* from, u32 n) { from ? memcpy(to, from, n) : memset(to, 0, n); });
    barrier->update(block, 0, -int(box.layout.bytes()));
  });
}

inline void check_global(const void* pointer, u32 bytes, u32 alignment) {
  if (size_t(pointer) % alignment || bytes % alignment) fail("misaligned global copy");
}

inline void move_matrices(u32* registers, int count, u32 row, bool transpose, bool store) {
  struct Operands {
    u16* halves;
    u32 row;
  } mine{reinterpret_cast<u16*>(registers), row};
  collective(store ? "stmatrix" : "ldmatrix", mine, [=](auto lanes) {
    for (int m = 0; m < count; ++m)
      for (int r = 0; r < 8; ++r) {
        u16* values = reinterpret_cast<u16*>(shared_at(lanes[8 * m + r]->row, 16, 16));
        for (int c = 0; c < 8; ++c) {
          const int i = transpose ? c : r, j = transpose ? r : c;
          u16& held = lanes[4 * i + j / 2]->halves[2 * m + j % 2];
          store ? values[c] = held : held = values[c];
        }
      }
  });
}

}  // namespace emu

template <int BYTES>
void cp_async(u32 to, const void* from, bool valid = true) {
  emu::check_global(from, BYTES, BYTES);
  void* target = memset(emu::shared_at(to, BYTES, BYTES), 0xff, BYTES);
  emu::self->copies.actions.push_back(
      [=] { valid ? memcpy(target, from, BYTES) : memset(target, 0, BYTES); });
}
inline void cp_async_commit() { emu::self->copies.commit(); }
template <int PENDING>
void cp_async_wait() {
  emu::self->copies.wait(PENDING);
}
inline void cp_async_arrive(Mbarrier& landed) {
  emu::Thread* thread = emu::self;
  emu::loads_in_flight.push_back([=, &landed, end = thread->copies.actions.size()] {
    thread->copies.finish(end);
    landed.update(thread->block, 1, 0);
  });
}

inline void bulk_load(u32 to, const void* from, u32 bytes, Mbarrier& landed) {
  emu::check_global(from, bytes, 16);
  void* target = memset(emu::shared_at(to, bytes, 16), 0xff, bytes);
  emu::loads_in_flight.push_back([=, &landed, block = emu::self->block] {
    memcpy(target, from, bytes);
    landed.update(block, 0, -int(bytes));
  });
}
inline void bulk_prefetch(const void* from, u32 bytes) { emu::check_global(from, bytes, 16); }
inline void prefetch_line(const void*) {}
inline void prefetch_tensor_map(const TensorMap&) {}

enum CachePolicy { EVICT_NORMAL, EVICT_FIRST, EVICT_LAST, BACK_TO_NORMAL };

inline void bulk_load(u32 to, const void* from, u32 bytes, Mbarrier& landed, CachePolicy) {
  bulk_load(to, from, bytes, landed);
}
inline void bulk_prefetch(const void* from, u32 bytes, CachePolicy) { bulk_prefetch(from, bytes); }
template <class T>
T load_global(const T* from, CachePolicy) {
  return __ldcg(from);
}
template <class T>
void store_global(T* to, T x, CachePolicy) {
  __stwb(to, x);
}
inline void store_global_if(bool wanted, uint4* to, uint4 x) {
  if (wanted) __stwb(to, x);
}

template <int RANK>
void tma_multicast(u32 to, const TensorMap& map, const int (&c)[RANK], Mbarrier& landed, u16 blocks,
                   CachePolicy = EVICT_NORMAL) {
  for (emu::Block& block : emu::self->block->cluster->blocks)
    if (blocks >> block.rank & 1) emu::load_box({map, c, RANK, to, &block}, landed, &block);
}
template <int RANK>
void tma_load(u32 to, const TensorMap& map, const int (&c)[RANK], Mbarrier& landed,
              CachePolicy = EVICT_NORMAL) {
  tma_multicast(to, map, c, landed, 1 << cluster_rank());
}
template <int RANK>
void tma_store(const TensorMap& map, const int (&c)[RANK], u32 from) {
  for (int at : c)
    if (at < 0) emu::fail("a box store starts at a negative coordinate");
  emu::self->stores.actions.push_back([box = emu::Box(map, c, RANK, from, emu::self->block)] {
    box.each([](char* from, char* to, u32 n) { to ? memcpy(to, from, n) : nullptr; });
  });
}

inline void store_commit() { emu::self->stores.commit(); }
template <int PENDING>
void store_wait_read() {
  emu::self->stores.wait(PENDING);
}

template <int COUNT>
void ldmatrix(u32 (&r)[COUNT], u32 row) {
  emu::move_matrices(r, COUNT, row, false, false);
}
template <int COUNT>
void ldmatrix_trans(u32 (&r)[COUNT], u32 row) {
  emu::move_matrices(r, COUNT, row, true, false);
}
template <int COUNT>
void stmatrix(u32 row, const u32 (&r)[COUNT]) {
  emu::move_matrices((u32*)r, COUNT, row, false, true);
}
template <int COUNT>
void stmatrix_trans(u32 row, const u32 (&r)[COUNT]) {
  emu::move_matrices((u32*)r, COUNT, row, true, true);
}

inline u32 movmatrix(u32 matrix) {
  return emu::exchange("movmatrix", ALL_LANES, matrix, emu::lane(), [](const u32* all, u32 lane) {
    const u32 r = lane / 4, c = lane % 4;
    return __byte_perm(all[8 * c + r / 2], all[8 * c + 4 + r / 2], r % 2 ? 0x7632 : 0x5410);
  });
}
