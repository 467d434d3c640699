// The arguments, shared memory and work split of kernel.cu. Its build is selected by
//
//   CONV, NORM   the optional stages
//   CAPACITY     the tokens that a request's records hold; 0 builds decode, which has no records
//   REPLAY       verify first commits the accepted records; otherwise it leaves the pools alone
//   BF16_POOL    the state pool's type
//   *_TYPE       the types of gates and parameters, as codes of `Float`
//   THREAD_ROWS, BLOCKS   the tuning, explained in tuning.py
#pragma once

#include <ptx.cuh>

constexpr bool VERIFY = CAPACITY > 0;
constexpr bool CLUSTERED = NORM || REPLAY || (CONV && !VERIFY);  // else blocks share nothing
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

// A loaded int32 or int64. Nothing waits for the load until its value is asked for.
struct Entry {
  int low, high;
  bool wide;

  DEVICE int value() const { return !wide || high == low >> 31 ? low : high >> 31 ^ 0x7fffffff; }
};

// An entry for each request.
struct List {
  const int* base;
  int pitch;
  bool wide;

  DEVICE Entry operator[](int i) const {
    const int* at = base + i64(i) * pitch;
    return {at[0], wide ? at[1] : 0, wide};
  }
};

enum class Half : u16 {};
template <int CODE> struct Coded { using Type = u16; };
template <> struct Coded<1> { using Type = Half; };
template <> struct Coded<2> { using Type = float; };
template <> struct Coded<3> { using Type = double; };
template <int CODE> using Float = typename Coded<CODE>::Type;

struct alignas(sizeof(Float<CONV_WEIGHT_TYPE>) == 2 ? 8 : 16) Taps {
  Float<CONV_WEIGHT_TYPE> by_age[HISTORY + 1];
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
  Rows<u16> q, k, v, out, windows, conv_inputs;
  Rows<Float<G_TYPE>> g;
  Rows<Float<BETA_TYPE>> beta;
  Rows<Float<OUTPUT_GATE_TYPE>> output_gate;
  Rows<float> records;
  Rows<StateQuad> states;
  List slots, accepted, record_rows;
  List bounds;                         // null if every request has `count` tokens
  const Float<A_LOG_TYPE>* A_log;      // null if g is the log decay
  const Float<DT_BIAS_TYPE>* dt_bias;  // may be null
  const Float<NORM_WEIGHT_TYPE>* norm_weight;
  const Taps* taps;
  u32 num_slots, num_records;
  u32 channel_pitch, age_pitch;  // within a window
  float lower_bound, scale, norm_eps;
  int tokens, count;     // in all, and the most that a request has
  int key_heads, group;  // group: value heads to a key head
  int parts_log2;        // blocks to a head
  int ahead;
  bool clustered;        // a cluster is more than one block
  bool keys_apart;       // `kda_step_keys` stores the windows and inputs of q and k
  bool bounded, gate_per_head, silu_gate, l2_norm, beta_sigmoid;
};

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
  Record accepted[REPLAY ? TOKENS : 1];
  Mbarrier records_landed, outputs_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE int clamp(Entry x, int least, int most) { return min(max(x.value(), least), most); }

// A block's work: `rows` rows of one head's state. A cluster is every part of a head and, where
// windows are shifted, of every head that reads its key head. So all that share a window or a
// record can meet at a barrier.
struct Place {
  int request, key_head, member, head, part, rows;
  int first, count, end;  // the tokens from first + count to `end` give zeros
  u32 slot, record_row;   // these three are set by `find_rows`
  int accepted;

  DEVICE explicit Place(const Step& p) {
    request = blockIdx.z, key_head = blockIdx.y;
    member = blockIdx.x >> p.parts_log2, part = blockIdx.x - (member << p.parts_log2);
    head = key_head * p.group + member, rows = SIZE >> p.parts_log2;
    listed_slot = p.slots[request];
    if constexpr (VERIFY) listed_row = p.record_rows[request];
    if constexpr (REPLAY) listed_accepted = p.accepted[request];
    count = VERIFY ? p.count : 1, first = request * count, end = first + count;
    if (VERIFY && p.bounds.base) {
      const Entry start = p.bounds[request], next = p.bounds[request + 1];
      first = clamp(start, 0, p.tokens), end = clamp(next, first, p.tokens);
      count = min(end - first, count);
      if (request + 1 == gridDim.z) end = p.tokens;
    }
  }

  // Waits for the request's entries. Returns false for padding.
  DEVICE bool find_rows(const Step& p) {
    slot = listed_slot.value(), record_row = VERIFY ? listed_row.value() : 0;
    accepted = REPLAY ? clamp(listed_accepted, 0, CAPACITY) : 0;
    return slot < p.num_slots && (!VERIFY || record_row < p.num_records);
  }
  DEVICE bool owns(int row) const { return u32(row - part * rows) < u32(rows); }
  DEVICE u32 token(int index) const { return first + index; }
  DEVICE Record* records(const Step& p) const {
    return reinterpret_cast<Record*>(p.records[record_row]) + head * CAPACITY;
  }

 private:
  Entry listed_slot, listed_row, listed_accepted;
};

DEVICE float widen(u16 bf16) { return __uint_as_float(u32(bf16) << 16); }
DEVICE float widen(Half x) { return unpack_f16(u16(x)).x; }
DEVICE float widen(float x) { return x; }
DEVICE float widen(double x) { return x; }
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
