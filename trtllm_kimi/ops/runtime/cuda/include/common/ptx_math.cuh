// Conversions and approximate functions. A pair's first value is its low half.
#pragma once

#define UNARY(name, instruction)                     \
  DEVICE float name(float x) {                       \
    float y;                                         \
    asm(instruction " %0, %1;" : "=f"(y) : "f"(x));  \
    return y;                                        \
  }
UNARY(fast_exp2, "ex2.approx.ftz.f32")
UNARY(fast_log2, "lg2.approx.ftz.f32")
UNARY(fast_rcp, "rcp.approx.ftz.f32")
UNARY(fast_rsqrt, "rsqrt.approx.ftz.f32")
UNARY(fast_tanh, "tanh.approx.f32")
#undef UNARY

DEVICE u32 pack_bf16(float low, float high) {
  u32 d;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

DEVICE u32 pack_f16(float low, float high) {
  u32 d;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

// Overflow gives the largest finite value, and NaN stays NaN.
DEVICE u32 pack_finite_f16(float low, float high) {
  u32 d;
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(d) : "f"(high), "f"(low));
  return d;
}

DEVICE u32 max_f16(u32 pair, u32 other) {
  u32 d;
  asm("max.f16x2 %0, %1, %2;" : "=r"(d) : "r"(pair), "r"(other));
  return d;
}

DEVICE float2 unpack_f16(u32 pair) {
  float2 d;
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
      : "=f"(d.x), "=f"(d.y)
      : "r"(pair));
  return d;
}

// Multiplies a pair by the first or second of two factors. Subnormals are kept.
template <int WHICH>
DEVICE u32 scale_bf16(u32 pair, u32 factors) {
  u32 d;
  asm("{.reg .b16 f<2>; .reg .b32 both; mov.b32 {f0, f1}, %2; mov.b32 both, {f%3, f%3};"
      " mul.rn.bf16x2 %0, %1, both;}"
      : "=r"(d)
      : "r"(pair), "r"(factors), "n"(WHICH));
  return d;
}

// Two E4M3 values in the low 16 bits. Overflow gives the largest finite one, and NaN stays NaN.
DEVICE u32 pack_e4m3(float low, float high) {
  u16 d;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(d) : "f"(high), "f"(low));
  return d;
}

// Widens four E4M3 values to two fp16 pairs, exactly.
DEVICE void e4m3_to_f16(u32 four, u32& low, u32& high) {
  asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.rn.f16x2.e4m3x2 %0, l; cvt.rn.f16x2.e4m3x2 %1, h;}"
      : "=r"(low), "=r"(high)
      : "r"(four));
}
