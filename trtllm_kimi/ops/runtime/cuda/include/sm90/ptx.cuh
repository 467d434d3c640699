// What a kernel includes: types, layout arithmetic and thin wrappers of Hopper's PTX.
//
// All inline assembly lives in the four ptx_*.cuh files. tests/emulator has a CPU twin of each, so
// a kernel that keeps to them also runs without a GPU. Shared memory is named by 32-bit addresses.
#pragma once

#include <base.cuh>

// The operand type of a matrix instruction. Accumulators are always fp32.
enum Operand { BF16, F16, E4M3, TF32 };

struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Where byte `offset` of a tile with WIDTH-byte rows (32, 64 or 128) lies once the copy engine has
// swizzled it. The tile must be aligned to 8 rows.
template <int WIDTH>
DEVICE constexpr u32 swizzle(u32 offset) {
  return offset ^ ((offset >> 3) & (WIDTH - 16));
}

// Describes a wgmma operand in shared memory, swizzled at WIDTH bytes (0 for none). In bytes:
//
//                      `stride` steps over     `leading` steps over
//   K-major, swizzled  8 rows of M or N        (unused)
//   K-major, plain     8 rows of M or N        16 bytes of K
//   MN-major, swizzled 8 rows of K             WIDTH bytes of M or N
//   MN-major, plain    16 bytes of M or N      8 rows of K
template <int WIDTH>
DEVICE constexpr u64 matrix_descriptor(u32 address, u32 stride = 8 * WIDTH, u32 leading = 16) {
  constexpr u32 mode = WIDTH == 128 ? 1 : WIDTH == 64 ? 2 : WIDTH == 32 ? 3 : 0;
  const u32 low = (address & 0x3ffff) >> 4 | (leading >> 4) << 16;
  return u64(stride >> 4 | mode << 30) << 32 | low;
}

// The descriptor of the operand that starts `bytes` further on. Nothing carries into the high word.
DEVICE constexpr u64 advance(u64 descriptor, u32 bytes) {
  return (descriptor & 0xffffffff00000000) | (u32(descriptor) + (bytes >> 4));
}

#include <ptx_math.cuh>
#include <ptx_sync.cuh>
#include <ptx_copy.cuh>
#include <ptx_mma.cuh>

DEVICE int lane_index() { return threadIdx.x % 32; }

// The shuffle tells the compiler that the value is uniform, which frees registers.
DEVICE int warp_index() { return __shfl_sync(ALL_LANES, int(threadIdx.x / 32), 0); }

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

DEVICE float2 unpack_bf16(u32 pair) {
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
}

template <class T>
DEVICE T load_shared(u32 address) {
  return *static_cast<const T*>(shared_pointer(address));
}

template <class T>
DEVICE void store_shared(u32 address, T value) {
  *static_cast<T*>(shared_pointer(address)) = value;
}
