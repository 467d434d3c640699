// Two state rows in a thread's registers. Eight lanes share a row, each holding four quads of it 32
// columns apart: an access covers whole cache lines, and three shuffles finish a dot product.
#pragma once

#include <state.cuh>

constexpr int THREAD_ROWS = 2;
constexpr int ROW_LANES = 8;
constexpr int QUADS = ROW_QUADS / ROW_LANES;
constexpr int PASS_ROWS = SIZE / ROW_LANES * THREAD_ROWS;  // what a block holds at once

DEVICE int lane_in_row() { return threadIdx.x % ROW_LANES; }
DEVICE int row_in_pass() { return threadIdx.x / ROW_LANES * THREAD_ROWS; }

// A thread's rows as the pool stores them.
struct StoredTile {
  StateQuad quads[THREAD_ROWS][QUADS];

  DEVICE explicit StoredTile(const StateQuad* from) {
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r)
#pragma unroll
      for (int i = 0; i < QUADS; ++i)
        quads[r][i] = load_global(from + (r * QUADS + i) * ROW_LANES, EVICT_LAST);
  }
};

struct Tile {
  float4 quads[THREAD_ROWS][QUADS];

  DEVICE explicit Tile(const StoredTile& stored) {
    each([&](float4& x, int r, int i) { x = widen(stored.quads[r][i]); });
  }

  DEVICE void store(StateQuad* to) {
    each([&](float4& x, int r, int i) { store_quad(to + (r * QUADS + i) * ROW_LANES, x); });
  }

  DEVICE void decay(const float* factors) {
    each([&](float4& x, int, int i) { x = times(x, quad_of(factors, i)); });
  }

  DEVICE void add(const float* updates, const float* key) {
    each([&](float4& x, int r, int i) { x = add_scaled(x, updates[r], quad_of(key, i)); });
  }

  // This lane's share of each row's dot product.
  DEVICE void multiply(const float* vector, float (&shares)[THREAD_ROWS]) {
    each([&](float4& x, int r, int i) {
      shares[r] = dot(x, quad_of(vector, i), i ? shares[r] : 0.f);
    });
  }

 private:
  DEVICE static float4 quad_of(const float* vector, int i) {
    return quad_at(vector, i * ROW_LANES + lane_in_row());
  }

  template <class Visit>
  DEVICE void each(Visit visit) {
#pragma unroll
    for (int i = 0; i < QUADS; ++i)
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) visit(quads[r][i], r, i);
  }
};
