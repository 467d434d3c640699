// The keywords, vector types and intrinsics that NVRTC provides without a header.
#pragma once

#include <math.h>

#include "machine.h"

#define __device__
#define __global__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __maxnreg__(count)
#define threadIdx (emu::self->index)
#define blockIdx (emu::self->block->index)
#define gridDim (emu::launch.grid)
#define blockDim (uint3{emu::launch.threads, 1, 1})

#define VECTORS(name, T)                                     \
  struct alignas(8) name##2 { T x, y; };                     \
  struct alignas(16) name##4 { T x, y, z, w; };              \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(float, float)
VECTORS(int, int)
VECTORS(uint, unsigned)
#undef VECTORS

template <class A, class B>
auto min(A a, B b) {
  return a < b ? a : b;
}
template <class A, class B>
auto max(A a, B b) {
  return a > b ? a : b;
}

inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __clz(unsigned x) { return x ? __builtin_clz(x) : 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

template <class T>
T __ldg(const T* pointer) {
  if (size_t(pointer) % alignof(T)) emu::fail("misaligned global load");
  return *pointer;
}
template <class T>
void __stwb(T* pointer, T value) {
  __ldg(pointer), *pointer = value;
}
template <class T>
T __ldcg(const T* pointer) {
  return __ldg(pointer);
}

inline int atomicAdd(int* counter, int amount) { return (*counter += amount) - amount; }
inline long long clock64() {
  static long long cycles;
  return cycles += 1000;
}

inline void __threadfence() {}
inline void __syncthreads() {
  emu::sync(emu::self->block->barrier, emu::launch.threads, "__syncthreads");
}
inline bool __syncthreads_or(bool vote) {
  unsigned& votes = emu::self->block->votes;
  const unsigned before = votes;
  __syncthreads();
  votes += vote;
  __syncthreads();
  return votes != before;
}
inline void __syncwarp() {
  int nothing;
  emu::collective("__syncwarp", nothing, [](auto) {});
}

namespace emu {

// Every lane gets `pick(values, source)`, where values[l] came from lane l.
template <class T, class Pick>
T exchange(const char* name, unsigned mask, T value, unsigned source, Pick pick) {
  if (mask != 0xffffffff) fail("only whole warps are emulated");
  struct Operands {
    T value;
    unsigned source;
  } mine{value, source};
  collective(name, mine, [&](auto lanes) {
    T values[32];
    for (int l = 0; l < 32; ++l) values[l] = lanes[l]->value;
    for (int l = 0; l < 32; ++l) lanes[l]->value = pick(values, lanes[l]->source);
  });
  return mine.value;
}

template <class T, class Combine>
T reduce(const char* name, unsigned mask, T value, Combine combine) {
  return exchange(name, mask, value, 0, [&](const T* values, unsigned) {
    T result = values[0];
    for (int l = 1; l < 32; ++l) result = combine(result, values[l]);
    return result;
  });
}

}  // namespace emu

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  const unsigned from = (emu::lane() & -width) | (source & (width - 1));
  return emu::exchange("shuffle", mask, value, from,
                       [](const T* all, unsigned l) { return all[l]; });
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits) {
  return __shfl_sync(mask, value, emu::lane() ^ bits);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned by, int width = 32) {
  return __shfl_sync(mask, value, emu::lane() - (emu::lane() % width >= by ? by : 0));
}
template <class T>
T __reduce_add_sync(unsigned mask, T value) {
  return emu::reduce("reduce", mask, value, [](T a, T b) { return a + b; });
}
template <class T>
T __reduce_max_sync(unsigned mask, T value) {
  return emu::reduce("reduce", mask, value, max<T, T>);
}
template <class T>
T __reduce_min_sync(unsigned mask, T value) {
  return emu::reduce("reduce", mask, value, min<T, T>);
}
inline unsigned __ballot_sync(unsigned mask, bool vote) {
  return __reduce_add_sync(mask, unsigned(vote) << emu::lane());
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote); }
inline bool __all_sync(unsigned mask, bool vote) { return !__ballot_sync(mask, !vote); }
