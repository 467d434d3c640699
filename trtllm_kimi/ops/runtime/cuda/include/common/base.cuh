// The types and declarations of a kernel for any architecture.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

#define DEVICE __device__ __forceinline__
#define KERNEL(threads, blocks) extern "C" __global__ void __launch_bounds__(threads, blocks)
#define KERNEL_WITH_REGISTERS(count) extern "C" __global__ void __maxnreg__(count)
#define PARAMS(Struct) const __grid_constant__ Struct

constexpr u32 ALL_LANES = 0xffffffff;
