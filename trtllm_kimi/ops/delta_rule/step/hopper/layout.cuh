// The arguments and work split of decode.cu and verify.cu. Their builds are selected by
//
//   CONV, NORM   the optional stages
//   CAPACITY     the tokens that a request's records hold; 0 in decode, which has no records
//   REPLAY       verify first commits the accepted records; otherwise it leaves the pools alone
//   *_TYPE       the types of gates and parameters, as codes of `Float`
//   BLOCKS       the blocks that share an SM
#pragma once

#include <state.cuh>

constexpr bool VERIFY = CAPACITY > 0;
constexpr int TOKENS = VERIFY ? CAPACITY : 1;

enum class Half : u16 {};
template <int CODE> struct Coded { using Type = u16; };
template <> struct Coded<1> { using Type = Half; };
template <> struct Coded<2> { using Type = float; };
template <> struct Coded<3> { using Type = double; };
template <int CODE> using Float = typename Coded<CODE>::Type;

DEVICE float widen(u16 bf16) { return __uint_as_float(u32(bf16) << 16); }
DEVICE float widen(Half x) { return unpack_f16(u16(x)).x; }
DEVICE float widen(float x) { return x; }
DEVICE float widen(double x) { return x; }
DEVICE u16 narrow(float x) { return u16(pack_bf16(x, 0.f)); }

struct alignas(sizeof(Float<CONV_WEIGHT_TYPE>) == 2 ? 8 : 16) Taps {
  Float<CONV_WEIGHT_TYPE> by_age[HISTORY + 1];
};

// What bare decode reads comes first, in few lines of the constant cache.
struct Step {
  List slots;
  int key_heads, group;  // group: value heads to a key head
  int parts_log2;        // blocks to a head
  u32 num_slots;
  float lower_bound, scale;
  bool bounded, gate_per_head, l2_norm, beta_sigmoid, silu_gate;
  bool clustered;   // a cluster is more than one block
  bool keys_apart;  // `kda_store_keys` stores the windows and inputs of q and k
  const Float<A_LOG_TYPE>* A_log;      // null if g is the log decay
  const Float<DT_BIAS_TYPE>* dt_bias;  // may be null
  Rows<u16> q, k, v, out;
  Rows<Float<G_TYPE>> g;
  Rows<Float<BETA_TYPE>> beta;
  Rows<StateQuad> states;

  Rows<u16> windows;
  Rows<Float<OUTPUT_GATE_TYPE>> output_gate;
  const Taps* taps;
  const Float<NORM_WEIGHT_TYPE>* norm_weight;
  u32 channel_pitch, age_pitch;  // within a window
  float norm_eps;

  u32 num_records;
  int tokens, count;  // in all, and the most that a request has
  List bounds;        // null if every request has `count` tokens
  List accepted, record_rows;
  Rows<float> records;
  Rows<u16> conv_inputs;
};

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
      first = start.clamped(0, p.tokens), end = next.clamped(first, p.tokens);
      count = min(end - first, count);
      if (request + 1 == gridDim.z) end = p.tokens;
    }
  }

  // Waits for the request's entries. Returns false for padding.
  DEVICE bool find_rows(const Step& p) {
    slot = listed_slot.value(), record_row = VERIFY ? listed_row.value() : 0;
    accepted = REPLAY ? listed_accepted.clamped(0, CAPACITY) : 0;
    return slot < p.num_slots && (!VERIFY || record_row < p.num_records);
  }

  DEVICE int first_row() const { return part * rows; }
  DEVICE bool owns(int row) const { return u32(row - first_row()) < u32(rows); }
  DEVICE u32 token(int index) const { return first + index; }
  DEVICE u16* out(const Step& p, int index) const { return p.out[token(index)] + head * SIZE; }
  DEVICE StateQuad* state(const Step& p) const {
    return p.states[slot] + (head * SIZE + first_row()) * ROW_QUADS;
  }
  DEVICE Record* records(const Step& p) const {
    return reinterpret_cast<Record*>(p.records[record_row]) + head * CAPACITY;
  }

  DEVICE void write_zeros(const Step& p, int begin, int stop) const {
#pragma unroll 1
    for (int t = begin; part == 0 && t < stop; ++t) p.out[t][head * SIZE + threadIdx.x] = 0;
  }

  // By one thread, after it has set up any other barrier.
  DEVICE void expect_outputs(Mbarrier& landed) const {
    if constexpr (NORM) landed.init(1);
    fence_barrier_init();
    if (NORM && part == 0) landed.arrive_expecting((SIZE - rows) * count * 4);
  }

  // Writes a row's output, or hands it to the head's first block, which gathers them for the norm.
  DEVICE void emit(const Step& p, int index, int row, float value, float* gathered,
                   Mbarrier& landed) const {
    if (!NORM) out(p, index)[row] = narrow(value);
    else if (part == 0) gathered[row] = value;
    else landed.send_to(cluster_rank() - part, shared_address(gathered + row), value);
  }

 private:
  Entry listed_slot, listed_row, listed_accepted;
};
