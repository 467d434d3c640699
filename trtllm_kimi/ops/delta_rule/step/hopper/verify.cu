// A chain of drafts for each request, after the commit of its accepted records if REPLAY.
//
// Verify needs no state after its tokens, so it never forms one. With D(s, t) the product of the
// decays of the tokens after s up to t, and S the state before them all, the state that token t's
// key or query x meets is that of the chunked delta rule:
//
//   S_t x = S (D(-1, t) x) + sum over s of u_s (k_s . D(s, t) x)
//
// The first term, for all tokens at once, is one product on the matrix units while the state streams
// past. The rest is a few scalars for each row. Blocks and clusters are those of decode.cu.
#include <preamble.cuh>

constexpr int GROUPS = (CAPACITY + 3) / 4;  // of four tokens, whose keys and queries fill an mma
constexpr int WARP_ROWS = 16, PASS_ROWS = WARPS * WARP_ROWS;
// Of each of a thread's rows, in one round of loads: all, where the registers allow.
constexpr int SLAB_QUADS = !REPLAY && CAPACITY <= 4 ? 8 : 4;
constexpr int SLABS = ROW_QUADS / 4 / SLAB_QUADS;

struct alignas(16) Draft {
  float q[SIZE], k[SIZE], decay[SIZE];
  float value[SIZE];  // v, and in a head's first block later the output
  float out_factor[SIZE];
};

struct alignas(16) Shared {
  Draft drafts[4 * GROUPS];
  // D(-1, t) k and D(-1, t) q of each token. The padding puts neighbours in different banks.
  float probes[8 * GROUPS][SIZE + 16];
  Record accepted[REPLAY ? CAPACITY : 1];
  float overlaps[4 * GROUPS][4 * GROUPS][2];  // [s][t]: k_s . D(s, t) x, for x = k_t and q_t
  float q_squares[4 * GROUPS], beta[4 * GROUPS];
  Mbarrier records_landed, outputs_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// Lane 4g + c holds rows g and g + 8 of its warp's sixteen, and of them every fourth quad from c on.
// It ends with those rows' sums for the tokens c, c + 4 and so on.
DEVICE int lane_row() { return lane_index() / 4; }
DEVICE int lane_column() { return lane_index() % 4; }
DEVICE int quad_in_row(int slab, int i) { return (slab * SLAB_QUADS + i) * 4 + lane_column(); }

// Some columns of a thread's two rows.
struct Slab {
  StateQuad quads[2][SLAB_QUADS];

  DEVICE Slab(const StateQuad* row, int slab, CachePolicy policy) {
#pragma unroll
    for (int h = 0; h < 2; ++h)
#pragma unroll
      for (int i = 0; i < SLAB_QUADS; ++i)
        quads[h][i] = load_global(row + h * 8 * ROW_QUADS + quad_in_row(slab, i), policy);
  }
};
using Quads = float4[2][SLAB_QUADS];

// By one thread: arms both barriers and fetches the accepted records.
DEVICE void start_transfers(const Step& p, const Place& at, Shared& shared) {
  if constexpr (REPLAY) shared.records_landed.init(1);
  at.expect_outputs(shared.outputs_landed);
  if (at.accepted) {
    const u32 bytes = at.accepted * sizeof(Record);
    shared.records_landed.arrive_expecting(bytes);
    bulk_load(shared_address(shared.accepted), at.records(p), bytes, shared.records_landed);
  }
}

DEVICE void publish(const Step& p, const Place& at, const Preamble& preamble, Shared& shared) {
  const int c = threadIdx.x;
  if (c < CAPACITY) shared.beta[c] = preamble.write_strength(p);
  float decayed = 1.f;
#pragma unroll
  for (int t = 0; t < CAPACITY; ++t) {
    // Even an empty chain uses its windows here, which shows that they have been read.
    if (t > 0 && t >= at.count) break;
    const Token x = preamble.token(p, t);
    Draft& draft = shared.drafts[t];
    draft.q[c] = x.q, draft.k[c] = x.k, draft.decay[c] = x.decay, draft.value[c] = x.v;
    if constexpr (NORM) draft.out_factor[c] = x.out_factor;
    decayed *= x.decay;
    shared.probes[2 * t][c] = x.k * decayed, shared.probes[2 * t + 1][c] = x.q * decayed;
  }
}

// A warp takes a token s. Decays are only ever multiplied, so none is too strong.
DEVICE void find_overlaps(const Place& at, Shared& shared) {
  const int lane = lane_index();
#pragma unroll 1
  for (int s = warp_index(); s < at.count; s += WARPS) {
    float4 key = quad_at(shared.drafts[s].k, lane);
    const float4 query = quad_at(shared.drafts[s].q, lane);
    const float squares = sum_lanes<1, 32>(dot(query, query));
    if (lane == 0) shared.q_squares[s] = squares;
#pragma unroll 1
    for (int t = s; t < at.count; ++t) {
      const Draft& draft = shared.drafts[t];
      if (t > s) key = times(key, quad_at(draft.decay, lane));
      const float sum =
          sum_either<32>(dot(key, quad_at(draft.k, lane)), dot(key, quad_at(draft.q, lane)));
      if (lane < 2) shared.overlaps[s][t][lane] = sum;
    }
  }
}

// Moves each record's later decays into its key, and leaves the product of all in the first.
DEVICE void fold_records(const Place& at, Shared& shared) {
  const int c = threadIdx.x;
  float decayed = 1.f;
#pragma unroll 1
  for (int t = at.accepted - 1; t >= 0; --t) {
    shared.accepted[t].key[c] *= decayed;
    decayed *= shared.accepted[t].decay[c];
  }
  shared.accepted[0].decay[c] = decayed;
}

DEVICE void record_drafts(const Step& p, const Place& at, const Shared& shared) {
  const int c = threadIdx.x;
  if (!at.owns(c)) return;
#pragma unroll
  for (int t = 0; t < CAPACITY; ++t) {
    if (t >= at.count) break;
    Record& record = at.records(p)[t];
    record.decay[c] = shared.drafts[t].decay[c], record.key[c] = shared.drafts[t].k[c];
  }
}

DEVICE void commit(const Place& at, const Shared& shared, Quads& x, int row, int slab,
                   StateQuad* home) {
#pragma unroll
  for (int i = 0; i < SLAB_QUADS; ++i) {
    const float4 decay = quad_at(shared.accepted[0].decay, quad_in_row(slab, i));
    x[0][i] = times(x[0][i], decay), x[1][i] = times(x[1][i], decay);
  }
#pragma unroll 1
  for (int t = 0; t < at.accepted; ++t) {
    const Record& record = shared.accepted[t];
#pragma unroll
    for (int i = 0; i < SLAB_QUADS; ++i) {
      const float4 key = quad_at(record.key, quad_in_row(slab, i));
      x[0][i] = add_scaled(x[0][i], record.update[row], key);
      x[1][i] = add_scaled(x[1][i], record.update[row + 8], key);
    }
  }
#pragma unroll
  for (int h = 0; h < 2; ++h)
#pragma unroll
    for (int i = 0; i < SLAB_QUADS; ++i)
      store_quad(home + h * 8 * ROW_QUADS + quad_in_row(slab, i), x[h][i]);
}

// Floats as sums of two TF32 values, which keep 21 bits.
template <int COUNT>
struct Split {
  u32 high[COUNT], low[COUNT];

  DEVICE explicit Split(const float (&x)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      high[i] = __float_as_uint(x[i]) & 0xffffe000;
      low[i] = __float_as_uint(x[i] - __uint_as_float(high[i]));
    }
  }
};

// For each group, [2h] and [2h + 1] are row h's products with a token's key and its query.
struct Sums {
  float large[GROUPS][4] = {}, small[GROUPS][4] = {};

  DEVICE void add(const Place& at, const Shared& shared, float4 upper, float4 lower, int quad) {
    const Split<4> rows[] = {Split<4>({upper.x, lower.x, upper.y, lower.y}),
                             Split<4>({upper.z, lower.z, upper.w, lower.w})};
#pragma unroll
    for (int n = 0; n < GROUPS; ++n) {
      if (n > 0 && 4 * n >= at.count) break;
      const float4 x = quad_at(shared.probes[8 * n + lane_row()], quad);
      const Split<4> probe({x.x, x.y, x.z, x.w});
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        mma<TF32>(small[n], rows[j].low, probe.high[2 * j], probe.high[2 * j + 1]);
        mma<TF32>(large[n], rows[j].high, probe.high[2 * j], probe.high[2 * j + 1]);
        mma<TF32>(small[n], rows[j].high, probe.low[2 * j], probe.low[2 * j + 1]);
      }
    }
  }
};

// Finds the updates of rows `row` and `row + 8` token by token, and their outputs. A token's terms
// are skipped, not multiplied by zero, for those before it: padding may be NaN.
DEVICE void solve(const Step& p, const Place& at, Shared& shared, Sums& sums, int row) {
#pragma unroll
  for (int n = 0; n < GROUPS; ++n) {
    if (4 * n >= at.count) break;
    const int t = 4 * n + lane_column();
    float (&mine)[4] = sums.large[n];
#pragma unroll
    for (int i = 0; i < 4; ++i) mine[i] += sums.small[n][i];
    const float k_factor = inverse_norm(p, shared.overlaps[t][t][0]);
    const float strength = shared.beta[t] * k_factor;
    const float v[] = {shared.drafts[t].value[row], shared.drafts[t].value[row + 8]};
    const auto update = [&](int h) { return fmaf(-k_factor, mine[2 * h], v[h]) * strength; };
#pragma unroll
    for (int s = 4 * n; s < min(4 * n + 4, CAPACITY); ++s) {
      const float u[] = {__shfl_sync(ALL_LANES, update(0), s % 4, 4),
                         __shfl_sync(ALL_LANES, update(1), s % 4, 4)};
#pragma unroll
      for (int m = n; m < GROUPS; ++m) {
        const int later = 4 * m + lane_column();
        const float2 overlap = reinterpret_cast<const float2&>(shared.overlaps[s][later]);
        float (&theirs)[4] = sums.large[m];
#pragma unroll
        for (int h = 0; h < 2; ++h) {
          if (later > s) theirs[2 * h] = fmaf(u[h], overlap.x, theirs[2 * h]);
          if (later >= s) theirs[2 * h + 1] = fmaf(u[h], overlap.y, theirs[2 * h + 1]);
        }
      }
    }
    const float q_factor = inverse_norm(p, shared.q_squares[t]) * p.scale;
#pragma unroll
    for (int h = 0; h < 2 && t < at.count; ++h) {
      at.records(p)[t].update[row + 8 * h] = update(h);
      at.emit(p, t, row + 8 * h, mine[2 * h + 1] * q_factor, shared.drafts[t].value,
              shared.outputs_landed);
    }
  }
}

DEVICE void write_normed(const Step& p, const Place& at, Shared& shared) {
  __syncthreads();
  shared.outputs_landed.wait(0);
#pragma unroll 1
  for (int t = warp_index(); t < at.count; t += WARPS) {
    const Draft& draft = shared.drafts[t];
    const float factor = inverse_rms(p, quad_at(draft.value, lane_index()));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int c = 32 * i + lane_index();
      at.out(p, t)[c] = narrow(draft.value[c] * factor * draft.out_factor[c]);
    }
  }
}

KERNEL(SIZE, BLOCKS) kda_verify(PARAMS(Step) p) {
  Shared& shared = shared_storage<Shared>();
  wait_for_previous_kernel();
  let_next_kernel_start();
  // The two syncs keep the loads in this order: the lists, then all that can go without a slot.
  Place at(p);
  __syncwarp();
  Preamble preamble(p, at);
  __syncwarp();
  if (at.request == 0) at.write_zeros(p, 0, at.first);
  if (!at.find_rows(p)) return at.write_zeros(p, at.first, at.end);
  at.write_zeros(p, at.first + at.count, at.end);
  if (at.count + at.accepted == 0) return;

  // The vote shows ptxas that the policy is uniform, which saves it a register.
  const CachePolicy policy = __any_sync(ALL_LANES, at.accepted) ? EVICT_LAST : EVICT_NORMAL;
  const int row_in_pass = threadIdx.x / 32 * WARP_ROWS + lane_row();
  StateQuad* home = at.state(p) + row_in_pass * ROW_QUADS;
  preamble.load_windows(p, at);
  Slab upcoming(home, 0, policy);
  if (threadIdx.x == 0) start_transfers(p, at, shared);
  publish(p, at, preamble, shared);
  __syncthreads();
  if (at.accepted) shared.records_landed.wait(0);
  // Past this barrier every block has read the old windows and records, and can receive outputs.
  if (p.clustered) cluster_arrive(), cluster_wait();
  preamble.store(p, at);
  record_drafts(p, at, shared);
  find_overlaps(at, shared);
  if (at.accepted) fold_records(at, shared);
  __syncthreads();

  const int end = at.first_row() + at.rows;
#pragma unroll 1
  for (int row = at.first_row() + row_in_pass; row < end; row += PASS_ROWS) {
    Sums sums;
#pragma unroll
    for (int slab = 0; slab < SLABS; ++slab) {
      Quads x;
#pragma unroll
      for (int i = 0; i < SLAB_QUADS; ++i)
        x[0][i] = widen(upcoming.quads[0][i]), x[1][i] = widen(upcoming.quads[1][i]);
      if (slab + 1 < SLABS) upcoming = Slab(home, slab + 1, policy);
      else if (row + PASS_ROWS < end) upcoming = Slab(home + PASS_ROWS * ROW_QUADS, 0, policy);
      if (at.accepted) commit(at, shared, x, row, slab, home);
#pragma unroll
      for (int i = 0; i < SLAB_QUADS; ++i)
        sums.add(at, shared, x[0][i], x[1][i], quad_in_row(slab, i));
    }
    solve(p, at, shared, sums, row);
    home += PASS_ROWS * ROW_QUADS;
  }
  if (NORM && at.part == 0) write_normed(p, at, shared);
}
