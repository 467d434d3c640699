// The matrix units. With lane = 4g + c, a warp's 16 rows are spread over registers as follows.
//
//   accumulator d[4j + 2h + e]   row g + 8h, column 8j + 2c + e
//   A operand   a[2j + h]        row g + 8h, the 4 bytes of K at 16j + 4c
//   B operand   b[j] (mma only)  column g,   the 4 bytes of K at 16j + 4c
//
// An instruction covers 32 bytes of K: 16 values of BF16 or F16, 32 of E4M3, 8 of TF32 (mma only:
// a float whose low 13 bits are ignored).
#pragma once

// d[16, 8] += a[16, K] b[K, 8], by one warp.
template <Operand T>
DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(kind)                                                                             \
  asm("mma.sync.aligned.m16n8" kind ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])                                        \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  static_assert(T != E4M3);
  if constexpr (T == BF16) MMA("k16.row.col.f32.bf16.bf16");
  if constexpr (T == F16) MMA("k16.row.col.f32.f16.f16");
  if constexpr (T == TF32) MMA("k8.row.col.f32.tf32.tf32");
#undef MMA
}

// Which axis of wgmma's B operand is contiguous in shared memory. MN_MAJOR needs a 16-bit type.
enum Major { K_MAJOR, MN_MAJOR };

// Pieces of wgmma's text. Only the 16-bit types take the trailing transpose flag.
template <Operand T> constexpr char WGMMA_KIND[] = "k16.f32.bf16.bf16";
template <> constexpr char WGMMA_KIND<F16>[] = "k16.f32.f16.f16";
template <> constexpr char WGMMA_KIND<E4M3>[] = "k32.f32.e4m3.e4m3";
template <bool TAKEN, Major M>
constexpr char WGMMA_FLAG[] = {TAKEN ? ',' : ' ', TAKEN ? '0' + M : ' ', 0};

// d[64, N] = a[64, K] b[K, N] + (accumulate ? d : 0), by a warpgroup whose warp w holds rows
// 16w on. N is twice the length of d. `a` is in registers, and `b` is a descriptor.
#define WGMMA(N, i0, i1, i2, i3, i4, i5, i6, i7)                                                   \
  template <Operand T, Major B = K_MAJOR>                                                          \
  DEVICE void wgmma_rs(float (&d)[N / 2], const u32 (&a)[4], u64 b, bool accumulate = true) {      \
    static_assert(T <= F16 || B == K_MAJOR);                                                       \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %" #i0 ", 0; wgmma.mma_async.sync.aligned.m64n" #N \
                 "%" #i1 " {" REGS##N "}, {%" #i2 ",%" #i3 ",%" #i4 ",%" #i5 "}, %" #i6            \
                 ", p, 1, 1 %" #i7 ";}"                                                            \
                 : ACC##N                                                                          \
                 : "r"(u32(accumulate)), "C"(WGMMA_KIND<T>), "r"(a[0]), "r"(a[1]), "r"(a[2]),      \
                   "r"(a[3]), "l"(b), "C"(WGMMA_FLAG<T <= F16, B>));                               \
  }
#define FOUR(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define REGS8 "%0,%1,%2,%3"
#define REGS16 REGS8 ",%4,%5,%6,%7"
#define REGS24 REGS16 ",%8,%9,%10,%11"
#define REGS32 REGS24 ",%12,%13,%14,%15"
#define REGS40 REGS32 ",%16,%17,%18,%19"
#define REGS48 REGS40 ",%20,%21,%22,%23"
#define REGS56 REGS48 ",%24,%25,%26,%27"
#define REGS64 REGS56 ",%28,%29,%30,%31"
#define REGS72 REGS64 ",%32,%33,%34,%35"
#define REGS80 REGS72 ",%36,%37,%38,%39"
#define REGS88 REGS80 ",%40,%41,%42,%43"
#define REGS96 REGS88 ",%44,%45,%46,%47"
#define REGS104 REGS96 ",%48,%49,%50,%51"
#define REGS112 REGS104 ",%52,%53,%54,%55"
#define REGS120 REGS112 ",%56,%57,%58,%59"
#define REGS128 REGS120 ",%60,%61,%62,%63"
#define REGS136 REGS128 ",%64,%65,%66,%67"
#define REGS144 REGS136 ",%68,%69,%70,%71"
#define REGS152 REGS144 ",%72,%73,%74,%75"
#define REGS160 REGS152 ",%76,%77,%78,%79"
#define REGS168 REGS160 ",%80,%81,%82,%83"
#define REGS176 REGS168 ",%84,%85,%86,%87"
#define REGS184 REGS176 ",%88,%89,%90,%91"
#define REGS192 REGS184 ",%92,%93,%94,%95"
#define ACC8 FOUR(0)
#define ACC16 ACC8, FOUR(4)
#define ACC24 ACC16, FOUR(8)
#define ACC32 ACC24, FOUR(12)
#define ACC40 ACC32, FOUR(16)
#define ACC48 ACC40, FOUR(20)
#define ACC56 ACC48, FOUR(24)
#define ACC64 ACC56, FOUR(28)
#define ACC72 ACC64, FOUR(32)
#define ACC80 ACC72, FOUR(36)
#define ACC88 ACC80, FOUR(40)
#define ACC96 ACC88, FOUR(44)
#define ACC104 ACC96, FOUR(48)
#define ACC112 ACC104, FOUR(52)
#define ACC120 ACC112, FOUR(56)
#define ACC128 ACC120, FOUR(60)
#define ACC136 ACC128, FOUR(64)
#define ACC144 ACC136, FOUR(68)
#define ACC152 ACC144, FOUR(72)
#define ACC160 ACC152, FOUR(76)
#define ACC168 ACC160, FOUR(80)
#define ACC176 ACC168, FOUR(84)
#define ACC184 ACC176, FOUR(88)
#define ACC192 ACC184, FOUR(92)
WGMMA(8, 4, 5, 6, 7, 8, 9, 10, 11)
WGMMA(16, 8, 9, 10, 11, 12, 13, 14, 15)
WGMMA(24, 12, 13, 14, 15, 16, 17, 18, 19)
WGMMA(32, 16, 17, 18, 19, 20, 21, 22, 23)
WGMMA(40, 20, 21, 22, 23, 24, 25, 26, 27)
WGMMA(48, 24, 25, 26, 27, 28, 29, 30, 31)
WGMMA(56, 28, 29, 30, 31, 32, 33, 34, 35)
WGMMA(64, 32, 33, 34, 35, 36, 37, 38, 39)
WGMMA(72, 36, 37, 38, 39, 40, 41, 42, 43)
WGMMA(80, 40, 41, 42, 43, 44, 45, 46, 47)
WGMMA(88, 44, 45, 46, 47, 48, 49, 50, 51)
WGMMA(96, 48, 49, 50, 51, 52, 53, 54, 55)
WGMMA(104, 52, 53, 54, 55, 56, 57, 58, 59)
WGMMA(112, 56, 57, 58, 59, 60, 61, 62, 63)
WGMMA(120, 60, 61, 62, 63, 64, 65, 66, 67)
WGMMA(128, 64, 65, 66, 67, 68, 69, 70, 71)
WGMMA(136, 68, 69, 70, 71, 72, 73, 74, 75)
WGMMA(144, 72, 73, 74, 75, 76, 77, 78, 79)
WGMMA(152, 76, 77, 78, 79, 80, 81, 82, 83)
WGMMA(160, 80, 81, 82, 83, 84, 85, 86, 87)
WGMMA(168, 84, 85, 86, 87, 88, 89, 90, 91)
WGMMA(176, 88, 89, 90, 91, 92, 93, 94, 95)
WGMMA(184, 92, 93, 94, 95, 96, 97, 98, 99)
WGMMA(192, 96, 97, 98, 99, 100, 101, 102, 103)

// d += a b likewise, where `a` is the descriptor of a K-major operand.
#define WGMMA_SS(N, i0, i1, i2, i3)                                                             \
  template <Operand T, Major B = K_MAJOR>                                                       \
  DEVICE void wgmma_ss(float (&d)[N / 2], u64 a, u64 b) {                                       \
    static_assert(T <= F16);                                                                    \
    asm volatile("wgmma.mma_async.sync.aligned.m64n" #N "%" #i0 " {" REGS##N "}, %" #i1 ", %" #i2 \
                 ", 1, 1, 1, 0, %" #i3 ";"                                                      \
                 : ACC##N : "C"(WGMMA_KIND<T>), "l"(a), "l"(b), "n"(int(B)));                   \
  }
WGMMA_SS(32, 16, 17, 18, 19)
WGMMA_SS(128, 64, 65, 66, 67)

// A batch is: fence (after registers that it uses were written), wgmmas, commit; and later wait.
DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving work on these registers across a wgmma_fence or wgmma_wait: put it
// before the fence and after the wait. It costs no instruction.
template <int COUNT>
DEVICE void pin(float (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int COUNT>
DEVICE void pin(u32 (&registers)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}
