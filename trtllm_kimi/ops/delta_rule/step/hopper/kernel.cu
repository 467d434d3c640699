// One generation step of a KDA or GDN layer: decode, or commit and verify.
//
// A block starts loading its state rows, prepares the tokens meanwhile, and then streams the rows
// through registers a pass at a time. Rows are independent, so few heads still fill the GPU when
// each is cut into parts; the parts send their outputs to the first, which applies the norm.
#include <preamble.cuh>
#include <tile.cuh>

constexpr float L2_NORM_EPSILON = 1e-6f;

DEVICE void write_zeros(const Step& p, const Place& at, int begin, int end) {
#pragma unroll 1
  for (int t = begin; at.part == 0 && t < end; ++t) p.out[t][at.head * SIZE + threadIdx.x] = 0;
}

// By one thread: arms both barriers and fetches the accepted records.
DEVICE void start_transfers(const Step& p, const Place& at, Shared& shared) {
  if constexpr (NORM) shared.outputs_landed.init(1);
  if constexpr (REPLAY) shared.records_landed.init(1);
  fence_barrier_init();
  if (NORM && at.part == 0) shared.outputs_landed.arrive_expecting((SIZE - at.rows) * at.count * 4);
  if (at.accepted) {
    const u32 bytes = at.accepted * sizeof(Record);
    shared.records_landed.arrive_expecting(bytes);
    bulk_load(shared_address(shared.accepted), at.records(p), bytes, shared.records_landed);
  }
}

DEVICE void emit(const Step& p, const Place& at, Shared& shared, int t, int row, float value) {
  float& place = shared.tokens[t].out[row];
  if (!NORM) p.out[at.token(t)][at.head * SIZE + row] = narrow(value);
  else if (at.part == 0) place = value;
  else shared.outputs_landed.send_to(cluster_rank() - at.part, shared_address(&place), value);
}

DEVICE float inverse_norm(const Step& p, const float (&squares)[WARPS]) {
  const float factor = fast_rsqrt(total(squares) + L2_NORM_EPSILON);
  return p.l2_norm ? factor : 1.f;
}

// Takes the thread's rows, from `row` on, through new token t.
DEVICE void advance(const Step& p, const Place& at, Shared& shared, Tile& tile, int t, int row) {
  const Token& token = shared.tokens[t];
  const float k_factor = inverse_norm(p, token.k_squares);
  const float q_factor = inverse_norm(p, token.q_squares) * p.scale;
  float shares[THREAD_ROWS], updates[THREAD_ROWS], my_update;
  tile.decay(token.decay);
  tile.multiply(token.k, shares);
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r) {
    const float error = fmaf(-k_factor, sum_lanes<1, ROW_LANES>(shares[r]), token.v[row + r]);
    updates[r] = error * (token.beta * k_factor);
    if (r == 0 || r == lane_in_row()) my_update = updates[r];
  }
  tile.add(updates, token.k);
  tile.multiply(token.q, shares);
  const float out = scatter_sums(shares) * q_factor;
  if (lane_in_row() < THREAD_ROWS) {
    emit(p, at, shared, t, row + lane_in_row(), out);
    if constexpr (VERIFY) at.records(p)[t].update[row + lane_in_row()] = my_update;
  }
}

DEVICE void run_pass(const Step& p, const Place& at, Shared& shared, Tile tile, StateQuad* home,
                     int row) {
  if constexpr (VERIFY) {
#pragma unroll 1
    for (int t = 0; t < at.accepted; ++t) {
      tile.decay(shared.accepted[t].decay);
      tile.add(shared.accepted[t].update + row, shared.accepted[t].key);
    }
    if (at.accepted) tile.store(home);
#pragma unroll 1
    for (int t = 0; t < at.count; ++t) advance(p, at, shared, tile, t, row);
  } else {
    advance(p, at, shared, tile, 0, row);
    tile.store(home);
  }
}

DEVICE void write_normed(const Step& p, const Place& at, Shared& shared) {
  __syncthreads();
  shared.outputs_landed.wait(0);
#pragma unroll
  for (int t = 0; t < TOKENS; ++t) {
    if (t >= at.count) break;
    const Token& token = shared.tokens[t];
    const float4 x = reinterpret_cast<const float4*>(token.out)[lane_index()];
    const float factor = fast_rsqrt(sum_lanes<1, 32>(dot(x, x, 0.f)) * (1.f / SIZE) + p.norm_eps);
    const int c = threadIdx.x;
    p.out[at.token(t)][at.head * SIZE + c] = narrow(token.out[c] * factor * token.out_factor[c]);
  }
}

KERNEL(SIZE, BLOCKS) kda_step(PARAMS(Step) p) {
  Shared& shared = shared_storage<Shared>();
  wait_for_previous_kernel();
  let_next_kernel_start();
  // The two syncs keep the loads in this order: the slot, then all that can go without it.
  Place at(p);
  __syncwarp();
  Preamble preamble(p, at);
  __syncwarp();
  if (VERIFY && at.request == 0) write_zeros(p, at, 0, at.first);
  if (!at.find_rows(p)) return write_zeros(p, at, at.first, at.end);
  if (VERIFY) write_zeros(p, at, at.first + at.count, at.end);
  if (at.count + at.accepted == 0) return;
#if AHEAD
  const int later = at.request + p.ahead;
  const Entry later_slot = p.slots[min(later, int(gridDim.z - 1))];
#endif

  constexpr int ROW_QUADS = SIZE / 4, PASS_QUADS = PASS_ROWS * ROW_QUADS;
  const int first = at.part * at.rows, passes = at.rows / PASS_ROWS;
  const int row = threadIdx.x / ROW_LANES * THREAD_ROWS, quad = row * ROW_QUADS + lane_in_row();
  StateQuad* const rows = p.states[at.slot] + (at.head * SIZE + first) * ROW_QUADS;
  const CachePolicy policy = load_policy(at);

  preamble.load_windows(p, at);
  StoredTile upcoming(rows + quad, policy);
  if ((NORM || REPLAY) && threadIdx.x == 0) start_transfers(p, at, shared);
  preamble.publish(p, at, shared);
  __syncthreads();
  if (at.accepted) shared.records_landed.wait(0);
  // Past this barrier every block has read the old windows and records, and can receive outputs.
  if (CLUSTERED && p.clustered) cluster_arrive(), cluster_wait();
  preamble.store(p, at, shared);

#pragma unroll 1
  for (int pass = 0;; ++pass) {
    StateQuad* const home = rows + (pass * PASS_QUADS + quad);
    if (pass + 1 < passes && warp_index() == 1 && elect_one())
      bulk_prefetch(rows + (pass + 1) * PASS_QUADS, PASS_QUADS * sizeof(StateQuad), policy);
#if AHEAD
    if (pass + 1 == passes && warp_index() == 1 && elect_one() && later < gridDim.z && u32(later_slot.value()) < p.num_slots)
      bulk_prefetch(p.states[later_slot.low] + (at.head * SIZE + first) * ROW_QUADS, min(AHEAD, at.rows) * ROW_QUADS * sizeof(StateQuad));
#endif
    const Tile tile(upcoming);
    run_pass(p, at, shared, tile, home, first + pass * PASS_ROWS + row);
    if (pass + 1 >= passes) break;
    upcoming = StoredTile(home + PASS_QUADS, policy);
  }
  if (NORM && at.part == 0) write_normed(p, at, shared);
}

// Follows `kda_step` where more heads read a key head than a cluster has blocks. A block is a key
// head, and stores what those heads could not while others were still reading it.
KERNEL(SIZE, 1) kda_step_keys(PARAMS(Step) p) {
  wait_for_previous_kernel();
  let_next_kernel_start();
  Place at(p);
  Preamble preamble(p, at);
  if (!CONV || !at.find_rows(p)) return;
  preamble.load_windows(p, at);
  preamble.q.store(p, at), preamble.k.store(p, at);
}
