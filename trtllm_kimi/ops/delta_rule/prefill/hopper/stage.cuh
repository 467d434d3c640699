// Shared memory: a ring of stages, each carrying one chunk from its load to its outputs' store.
#pragma once
#include "norm.cuh"
#include "state.cuh"

// Macros select the kernel's variant:
//
//   GATE           what `g` holds
//   ANY_DECAY      0 only if no token's log decay lies below -5
//   GATE_PER_HEAD  GDN: `g` is [T, H] of either type, and heads may share q and k
//   CONV           q, k and v are yet to be convolved
//   NORM           see norm.cuh
enum Gate { RAW_BOUNDED, RAW_SOFTPLUS, LOG_DECAY, LOG_DECAY_FP32 };
static_assert(!GATE_PER_HEAD || (ANY_DECAY && GATE != LOG_DECAY_FP32));

// As many as fit beside the weights, or the matrices of decay.cuh.
constexpr int STAGES = CONV || NORM || (ANY_DECAY && !GATE_PER_HEAD) ? 11 : 12;
constexpr int RECURRENCE_WARPS = 8;   // 16 rows of the state each
constexpr int PREPARATION_WARPS = 8;  // one chunk at a time each

// With bounded decay a chunk's factors span 2^-116 to 2^116. Holding the state at 2^-FRAME of its
// value centres that range, so that neither large nor small inputs leave bf16's.
constexpr int FRAME = ANY_DECAY ? 0 : 58;

// Four [16 tokens, 128 channels] tiles of 16-bit values, each rewritten in place:
//
//   KEYS     k, then the keys that read the state    QUERIES  q, then the queries that read it
//   GATES    g, then the keys that write the state   VALUES   v, then the outputs
//
// The layout is [2 halves of the channels][4 tiles][16 tokens][128 bytes, swizzled], which makes
// KEYS and QUERIES together one 32-row operand.
enum Tile { KEYS, QUERIES, GATES, VALUES };
// With a gate a head, k and q are not rewritten, k also writes the state, and GATES goes unused.
constexpr Tile WRITERS = GATE_PER_HEAD ? KEYS : GATES;
constexpr u32 TILE_PITCH = CHUNK * 128, HALF_PITCH = 4 * TILE_PITCH;

// Where channels 8 * octet to 8 * octet + 7 of a token lie.
DEVICE constexpr u32 tile_offset(int tile, int token, int octet) {
  return octet / 8 * HALF_PITCH + tile * TILE_PITCH + token * 128 + ((octet ^ token) & 7) * 16;
}

// From an address in channels 0 to 15 to the same spot in the 16 channels of `step`.
DEVICE constexpr u32 at_step(u32 address, int step) {
  return (address ^ (step % 4 * 32)) + step / 4 * HALF_PITCH;
}

struct alignas(128) Factors {
  // Three bf16 operands, each in 8x8 blocks row by row. The tables of floats all end in
  // [column_owner][column_rank].
  u16 solve[CHUNK * CHUNK];    // residuals to updates
  u16 readout[CHUNK * CHUNK];  // residuals to outputs
  union {
    u16 solve_remainder[CHUNK * CHUNK];  // what rounding took from `solve`
    float beta[4][4];                    // by token, until that is written
  };
  union {
    float decay[8][4][4];  // by channel, 16 to a step, over the whole chunk
    float head_decay;      // the same, with a gate a head
  };
  float key_scale[4][4];    // by token: 1 / |k|, times any decay that the tile lacks
  float query_scale[4][4];  // scale / |q|, likewise
};

// What a stage holds beside its tiles.
union Side {
  Factors factors;
  // Until then, the raw tokens before the chunk: [k, q, v][token][lane], four channels each.
  uint2 history[CONV ? 3 : 1][HISTORY][32];
};

struct Shared {
  u8 tiles[STAGES][2 * HALF_PITCH];
  Side sides[STAGES];
  float4 half_taps[CONV ? 3 : 1][CONV ? 4 : 1][CONV ? 32 : 1];  // [k, q, v][channel % 4][lane]
  u16 window[CONV ? 3 : 1][CONV ? HISTORY : 1][CONV ? HEAD_SIZE : 8];  // the row's initial one
  NormWeight norm_weight;
  u8 relay[RECURRENCE_WARPS][Relay::BYTES];
  Mbarrier prepared[STAGES], consumed[STAGES];
  Mbarrier inputs_landed[PREPARATION_WARPS], values_landed[PREPARATION_WARPS];
  Mbarrier window_landed;
  uint4 summing[STAGES < 12 ? 4 : 1][32];  // by lane: the A operands that sum decays (decay.cuh)
  float2 gate_bias[8][8];  // [step][g]: channels 16 * step + g and + 8, ready for gate.cuh
  float gate_rate;         // exp(A_log)
  Task task;

  // Every lane arrives for itself: racecheck cannot follow a warp's proxy.
  DEVICE void init_barriers(int lane) {
    if (lane < STAGES) prepared[lane].init(32), consumed[lane].init(32 * RECURRENCE_WARPS);
    // With a convolution, the tokens before a chunk are a request of their own.
    if (lane < PREPARATION_WARPS) inputs_landed[lane].init(1 + CONV), values_landed[lane].init(1);
    if (lane == 0) window_landed.init(32 * RECURRENCE_WARPS);
    fence_barrier_init();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
