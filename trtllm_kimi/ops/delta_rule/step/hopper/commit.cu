// Replays each request's accepted records into its state and window, in one layer or in many.
//
// A block takes a quarter of a head, and 128 channels of the convolution. Each thread reads all of
// its share before it writes any, so a request's source, target and snapshot may be one slot.
#include <tile.cuh>

constexpr int PARTS = SIZE / PASS_ROWS;

struct Commit {
  Rows<StateQuad> states;
  Rows<float> records;
  Rows<u16> conv_inputs, windows;
  List slots, record_rows, accepted;
  const int* routes;  // null, or for each request its target, snapshot and position
  const i64* layers;  // null, or for each layer how far its four pools lie from these, in 16 bytes
  u32 num_slots, num_records, channels, channel_pitch, age_pitch;
};

struct Shared {
  Record records[CAPACITY];
  Mbarrier landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

template <class T>
DEVICE Rows<T> in_layer(const Commit& p, Rows<T> pool, int column) {
  if (p.layers) pool.base += p.layers[4 * blockIdx.z + column] * i64(16 / sizeof(T));
  return pool;
}

// One channel's window after so many tokens.
struct Window {
  u16 entries[HISTORY];

  DEVICE void load(const Commit& p, const u16* stored, const u16* inputs, int tokens) {
#pragma unroll
    for (int age = 0; age < HISTORY; ++age) {
      const int i = tokens + age;
      entries[age] = *(i < HISTORY ? stored + i * p.age_pitch : inputs + (i - HISTORY) * p.channels);
    }
  }

  DEVICE void store(const Commit& p, u16* to) const {
#pragma unroll
    for (int age = 0; age < HISTORY; ++age) to[age * p.age_pitch] = entries[age];
  }
};

KERNEL(SIZE, BLOCKS) kda_commit(PARAMS(Commit) p) {
  Shared& shared = shared_storage<Shared>();
  wait_for_previous_kernel();
  let_next_kernel_start();
  const int request = blockIdx.y, head = blockIdx.x / PARTS;
  const Entry listed[] = {p.slots[request], p.record_rows[request], p.accepted[request]};
  const Rows<StateQuad> states = in_layer(p, p.states, 0);
  const Rows<float> records = in_layer(p, p.records, 1);
  const Rows<u16> inputs = in_layer(p, p.conv_inputs, 2), windows = in_layer(p, p.windows, 3);
  u32 target, snapshot = p.num_slots, position = 0;
  if (const int* route = p.routes + 3 * request; p.routes)
    target = route[0], snapshot = route[1], position = route[2];
  const u32 slot = listed[0].value(), record_row = listed[1].value();
  const u32 accepted = listed[2].clamped(0, CAPACITY);
  if (!p.routes) target = slot;
  if (max(slot, target) >= p.num_slots || record_row >= p.num_records || !accepted) return;
  const bool saves = snapshot < p.num_slots && position <= accepted;

  if (threadIdx.x == 0) {
    const Record* from = reinterpret_cast<const Record*>(records[record_row]) + head * CAPACITY;
    shared.landed.init(1);
    fence_barrier_init();
    shared.landed.arrive_expecting(accepted * sizeof(Record));
    bulk_load(shared_address(shared.records), from, accepted * sizeof(Record), shared.landed);
  }
  const u32 channel = blockIdx.x * SIZE + threadIdx.x, place = channel * p.channel_pitch;
  Window final, saved;
  if (channel < p.channels) {
    final.load(p, windows[slot] + place, inputs[record_row] + channel, accepted);
    if (saves) saved.load(p, windows[slot] + place, inputs[record_row] + channel, position);
  }
  const int row = blockIdx.x % PARTS * PASS_ROWS + row_in_pass();
  const int quad = (head * SIZE + row) * ROW_QUADS + lane_in_row();
  const StoredTile stored(states[slot] + quad);
  if (channel < p.channels) {
    if (saves) saved.store(p, windows[snapshot] + place);
    final.store(p, windows[target] + place);
  }
  __syncthreads();
  shared.landed.wait(0);

  Tile tile(stored);
#pragma unroll 1
  for (u32 t = 0;; ++t) {
    if (saves && t == position) tile.store(states[snapshot] + quad);
    if (t == accepted) break;
    tile.decay(shared.records[t].decay);
    tile.add(shared.records[t].update + row, shared.records[t].key);
  }
  tile.store(states[target] + quad);
}
