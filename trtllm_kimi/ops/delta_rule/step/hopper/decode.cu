// One token of a KDA or GDN layer for each request.
//
// A block starts loading its state rows, prepares the token meanwhile, and then streams the rows
// through registers a pass at a time. Rows are independent, so few heads still fill the GPU when
// each is cut into parts; the parts send their outputs to the first, which applies the norm.
#include <preamble.cuh>
#include <tile.cuh>

// q and k are not normalised: each warp leaves its share of their squared lengths, and the
// recurrence folds the factors into its scalars.
struct alignas(16) Shared {
  float q[SIZE], k[SIZE], decay[SIZE], v[SIZE];
  float out[SIZE], out_factor[SIZE];  // only in a head's first block
  float q_squares[WARPS], k_squares[WARPS];
  float beta;
  Mbarrier outputs_landed;
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

DEVICE void publish(const Step& p, const Preamble& preamble, Shared& shared) {
  const int c = threadIdx.x;
  const Token x = preamble.token(p, 0);
  if (c == 0) shared.beta = preamble.write_strength(p);
  shared.q[c] = x.q, shared.k[c] = x.k, shared.v[c] = x.v, shared.decay[c] = x.decay;
  if constexpr (NORM) shared.out_factor[c] = x.out_factor;
  const float squares = sum_either<32>(x.q * x.q, x.k * x.k);
  if (lane_index() < 2) (c & 1 ? shared.k_squares : shared.q_squares)[c / 32] = squares;
}

DEVICE float total(const float (&squares)[WARPS]) {
  const float4 x = quad_at(squares, 0);
  return (x.x + x.y) + (x.z + x.w);
}

// Takes the thread's rows, from `row` on, through the token.
DEVICE void advance(const Step& p, const Place& at, Shared& shared, Tile& tile, int row) {
  const float k_factor = inverse_norm(p, total(shared.k_squares));
  const float q_factor = inverse_norm(p, total(shared.q_squares)) * p.scale;
  float shares[THREAD_ROWS], updates[THREAD_ROWS];
  tile.decay(shared.decay);
  tile.multiply(shared.k, shares);
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r) {
    const float error = fmaf(-k_factor, sum_lanes<1, ROW_LANES>(shares[r]), shared.v[row + r]);
    updates[r] = error * (shared.beta * k_factor);
  }
  tile.add(updates, shared.k);
  tile.multiply(shared.q, shares);
  const float out = sum_either<ROW_LANES>(shares[0], shares[1]) * q_factor;
  if (lane_in_row() < THREAD_ROWS)
    at.emit(p, 0, row + lane_in_row(), out, shared.out, shared.outputs_landed);
}

KERNEL(SIZE, BLOCKS) kda_decode(PARAMS(Step) p) {
  Shared& shared = shared_storage<Shared>();
  wait_for_previous_kernel();
  let_next_kernel_start();
  // The two syncs keep the loads in this order: the slot, then all that can go without it.
  Place at(p);
  __syncwarp();
  Preamble preamble(p, at);
  __syncwarp();
  if (!at.find_rows(p)) return at.write_zeros(p, at.first, at.end);

  constexpr int PASS_QUADS = PASS_ROWS * ROW_QUADS;
  const int passes = at.rows / PASS_ROWS, quad = row_in_pass() * ROW_QUADS + lane_in_row();
  StateQuad* const rows = at.state(p);
  preamble.load_windows(p, at);
  StoredTile upcoming(rows + quad);
  if (NORM && threadIdx.x == 0) at.expect_outputs(shared.outputs_landed);
  publish(p, preamble, shared);
  __syncthreads();
  // Past this barrier every block has read the old windows, and can receive outputs.
  if ((CONV || NORM) && p.clustered) cluster_arrive(), cluster_wait();
  preamble.store(p, at);

#pragma unroll 1
  for (int pass = 0;; ++pass) {
    StateQuad* const home = rows + (pass * PASS_QUADS + quad);
    if (pass + 1 < passes && warp_index() == 1 && elect_one())
      bulk_prefetch(rows + (pass + 1) * PASS_QUADS, PASS_QUADS * sizeof(StateQuad), EVICT_LAST);
    Tile tile(upcoming);
    advance(p, at, shared, tile, at.first_row() + pass * PASS_ROWS + row_in_pass());
    tile.store(home);
    if (pass + 1 >= passes) break;
    upcoming = StoredTile(home + PASS_QUADS);
  }
  if (!NORM || at.part) return;
  __syncthreads();
  shared.outputs_landed.wait(0);
  const int c = threadIdx.x;
  const float factor = inverse_rms(p, quad_at(shared.out, lane_index()));
  at.out(p, 0)[c] = narrow(shared.out[c] * factor * shared.out_factor[c]);
}
