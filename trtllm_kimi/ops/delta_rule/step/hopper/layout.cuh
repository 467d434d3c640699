// The arguments, shared memory and work split of kernel.cu. Its build is selected by
//
//   CONV, NORM   the optional stages
//   CAPACITY     the tokens that a slot's records hold; 0 builds decode, which has no records
//   BF16_POOL    the state pool's type
//   THREAD_ROWS, BLOCKS   the tuning, explained in launch.py
#pragma once

#include <ptx.cuh>

constexpr bool VERIFY = CAPACITY > 0;
constexpr bool CLUSTERED = CONV || NORM || VERIFY;  // bare decode's blocks share nothing
constexpr int TOKENS = VERIFY ? CAPACITY : 1;
constexpr int SIZE = 128;  // of a head, and the threads of a block
constexpr int WARPS = SIZE / 32;
constexpr int HISTORY = 3;

// Rows at a pitch in elements. A u16 holds a bf16.
template <class T>
struct Rows {
  T* base;
  i64 pitch;

  DEVICE T* operator[](i64 row) const { return base + row * pitch; }
};

#if BF16_POOL
using StateQuad = uint2;
#else
using StateQuad = float4;
#endif

// A token as `DraftRecords.steps` holds it.
struct alignas(16) Record {
  float decay[SIZE], key[SIZE], update[SIZE];
};

struct Step {
  Rows<u16> q, k, v, g, beta, out, output_gate, windows, conv_inputs;
  Rows<float> records;
  Rows<StateQuad> states;
  const float *A_log, *dt_bias, *norm_weight;
  const float4* taps;
  const void *slots, *accepted;
  i64 num_slots;
  float lower_bound, scale, norm_eps;
  int heads, count;        // count: tokens a request
  int group_log2;          // value heads to a key head
  int parts_log2;          // blocks to a head
  bool bounded, gate_per_head, silu_gate, wide_slots, wide_accepted;
};

DEVICE int count_of(const Step& p) { return VERIFY ? p.count : 1; }

// A new token, ready for the recurrence. q and k are not normalised: each warp leaves its share of
// their squared lengths, and the recurrence folds the factors into its scalars.
struct alignas(16) Token {
  float q[SIZE], k[SIZE], decay[SIZE], v[SIZE];
  float out[SIZE], out_factor[SIZE];  // only in a head's first block
  float q_squares[WARPS], k_squares[WARPS];
  float beta;
};

struct Shared {
  Token tokens[TOKENS];
  Record accepted[TOKENS];
  Mbarrier records_landed, outputs_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// A block's work: `rows` rows of one head's state. A cluster is every part of every head that reads
// one key head, so all that share a window or a record can meet at a barrier.
struct Place {
  int request, head, member, part, rows;
  i64 slot;
  int accepted;

  DEVICE explicit Place(const Step& p) {
    request = blockIdx.y;
    head = blockIdx.x >> p.parts_log2, part = blockIdx.x - (head << p.parts_log2);
    member = head & ((1 << p.group_log2) - 1), rows = SIZE >> p.parts_log2;
    slot = read(p.slots, p.wide_slots);
    accepted = VERIFY ? min(max(read(p.accepted, p.wide_accepted), i64(0)), i64(CAPACITY)) : 0;
  }

  DEVICE bool owns(int row) const { return u32(row - part * rows) < u32(rows); }
  DEVICE u32 token(const Step& p, int index) const { return request * count_of(p) + index; }
  DEVICE Record* records(const Step& p) const {
    return reinterpret_cast<Record*>(p.records[slot]) + head * CAPACITY;
  }

 private:
  DEVICE i64 read(const void* list, bool wide) const {
    return wide ? static_cast<const i64*>(list)[request] : static_cast<const int*>(list)[request];
  }
};

DEVICE float widen(u16 bf16) { return __uint_as_float(u32(bf16) << 16); }
DEVICE u16 narrow(float x) { return u16(pack_bf16(x, 0.f)); }

DEVICE float total(const float (&four)[4]) {
  const float4 x = reinterpret_cast<const float4&>(four);
  return (x.x + x.y) + (x.z + x.w);
}

// Sums over the lanes that differ in bits FIRST to END / 2.
template <int FIRST, int END>
DEVICE float sum_lanes(float x) {
#pragma unroll
  for (int bit = FIRST; bit < END; bit *= 2) x += __shfl_xor_sync(ALL_LANES, x, bit);
  return x;
}

// A step of two such sums for one shuffle: lanes with `bit` clear go on with a, the others with b.
DEVICE float sum_either(float a, float b, int bit) {
  const bool upper = threadIdx.x & bit;
  return (upper ? b : a) + __shfl_xor_sync(ALL_LANES, upper ? a : b, bit);
}
