// CPU twin of ptx_math.cuh. The approximate functions are exact, but flush to zero alike.
#pragma once

namespace emu {

inline float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }

inline float from_bf16(u16 bits) { return __uint_as_float(u32(bits) << 16); }
inline u32 to_bf16(float x) {
  const u32 bits = __float_as_uint(x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Moving a narrow float's fields into an fp32 and rebiasing by a product also handles subnormals.
inline float from_f16(u16 bits) {
  const u32 field = bits & 0x7fff;
  const float size = field > 0x7c00    ? NAN
                     : field == 0x7c00 ? INFINITY
                                       : __uint_as_float(field << 13) * 0x1p112f;
  return bits >> 15 ? -size : size;
}
inline float from_e4m3(u8 bits) {
  const u32 field = bits & 0x7f;
  const float size = field == 0x7f ? NAN : __uint_as_float(field << 20) * 0x1p120f;
  return bits >> 7 ? -size : size;
}
inline u32 to_e4m3(float x) {
  const u32 sign = __float_as_uint(x) >> 24 & 0x80;
  const float size = fminf(fabsf(x), 448);
  if (x != x) return 0x7f;
  if (size < 0x1p-6f) return sign | lrintf(size * 0x1p9f);
  const u32 bits = __float_as_uint(size) - (120 << 23);
  return sign | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
}
inline u32 to_f16(float x) {
  const u32 sign = __float_as_uint(x) >> 16 & 0x8000;
  const float size = fabsf(x);
  if (x != x) return 0x7fff;
  if (size >= 65520.f) return sign | 0x7c00;
  if (size < 0x1p-14f) return sign | lrintf(size * 0x1p24f);
  const u32 bits = __float_as_uint(size) - (112 << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

}  // namespace emu

inline float fast_exp2(float x) { return emu::flush(exp2f(x)); }
inline float fast_log2(float x) { return log2f(emu::flush(x)); }
inline float fast_rcp(float x) { return emu::flush(1 / emu::flush(x)); }
inline float fast_rsqrt(float x) { return 1 / sqrtf(emu::flush(x)); }
inline float fast_tanh(float x) { return tanhf(x); }

inline u32 pack_bf16(float low, float high) { return emu::to_bf16(low) | emu::to_bf16(high) << 16; }
inline u32 pack_f16(float low, float high) { return emu::to_f16(low) | emu::to_f16(high) << 16; }
inline float2 unpack_f16(u32 pair) { return {emu::from_f16(pair), emu::from_f16(pair >> 16)}; }
inline u32 pack_finite_f16(float low, float high) {
  const auto finite = [](float x) { return fabsf(x) > 65504 ? copysignf(65504, x) : x; };
  return pack_f16(finite(low), finite(high));
}
inline u32 max_f16(u32 pair, u32 other) {
  const float2 a = unpack_f16(pair), b = unpack_f16(other);
  return pack_f16(fmaxf(a.x, b.x), fmaxf(a.y, b.y));
}

template <int WHICH>
u32 scale_bf16(u32 pair, u32 factors) {
  const float factor = emu::from_bf16(factors >> 16 * WHICH);
  return pack_bf16(emu::from_bf16(pair) * factor, emu::from_bf16(pair >> 16) * factor);
}

inline u32 pack_e4m3(float low, float high) { return emu::to_e4m3(low) | emu::to_e4m3(high) << 8; }
inline void e4m3_to_f16(u32 four, u32& low, u32& high) {
  low = pack_f16(emu::from_e4m3(four), emu::from_e4m3(four >> 8));
  high = pack_f16(emu::from_e4m3(four >> 16), emu::from_e4m3(four >> 24));
}
