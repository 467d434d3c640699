// The prefill kernels' arguments. params.py names the same fields.
#pragma once
#include <ptx.cuh>

constexpr int HEAD_SIZE = 128;
constexpr int STATE_SIZE = HEAD_SIZE * HEAD_SIZE;
constexpr int CHUNK = 16;
constexpr int HISTORY = 3;  // the earlier tokens that the convolution can read
constexpr float LOG2E = 1.4426950408889634f;

// A tensor of bf16 or fp32.
struct Reals {
  void* data;
  i64 element_bytes;

  DEVICE bool is_bf16() const { return element_bytes == 2; }
  DEVICE Reals operator+(i64 i) const {
    return {static_cast<u8*>(data) + i * element_bytes, element_bytes};
  }
  DEVICE float operator[](i64 i) const {
    return is_bf16() ? unpack_bf16(static_cast<u16*>(data)[i]).x : static_cast<float*>(data)[i];
  }
};

// A tensor of int32 or int64, or of bool if it is only tested.
struct Indices {
  const void* data;
  i64 element_bytes;

  DEVICE bool test(i64 i) const { return data && static_cast<const u8*>(data)[i]; }
  DEVICE i64 operator[](i64 i) const {
    return element_bytes == 4 ? static_cast<const int*>(data)[i] : static_cast<const i64*>(data)[i];
  }
};

// A bf16 tensor [T, channels].
struct Rows {
  u16* data;
  i64 pitch;

  DEVICE u16* at(i64 token, int channel) const { return data + (token * pitch + channel); }
};

// The convolution's bf16 pool [slots, channels, length], where the length is at most HISTORY.
struct Windows {
  u16* data;
  i64 slot_pitch, channel_pitch, token_pitch, length;

  // The window's last token is -1.
  DEVICE u16& at(i64 slot, int channel, int token) const {
    return data[slot * slot_pitch + channel * channel_pitch + (length + token) * token_pitch];
  }
  // Zero before the window, and for slot -1.
  DEVICE u16 read(i64 slot, int channel, int token) const {
    return slot >= 0 && token >= -length ? at(slot, channel, token) : 0;
  }
};

enum Job {
  IDLE,
  ZERO_ROW,   // a padding row
  ZERO_GAPS,  // the tokens outside [begin, end), which belong to no row
  OUTPUTS,    // the recurrence proper
  OFFSET,     // B in a piece's S' = S M + B: start from zero
  MAP,        // its M: start from the identity, with all values zero
};

// What a piece of a cut sequence does to one head's state: S' = S map + state. Both matrices are
// kept as the warps hold them (state.cuh), [16 rows][register][lane], so accesses are contiguous.
struct Piece {
  float4 state[8][16][32];
  u32 map[8][32][32];         // bf16 pairs, with zeros on the diagonal
  float diagonal[HEAD_SIZE];  // unrounded: a slow decay would round to 1
};

struct Params {
  TensorMap inputs[4], outputs[2];  // k, q, g, v; out, partials: bf16, in [16, 64] boxes
  // Scratch for cut sequences (task.cuh).
  Piece* pieces;  // [places, H], then [N, S, H] from a piece's start to each snapshot in it
  Rows partials;  // [H, 2, T, 128]: the outputs of OFFSET and MAP
  // Null where the caller gave no tensor.
  Reals g, pool, beta, a_log, dt_bias, conv_weight, norm_weight;
  Rows raw[3];  // k, q and v once more, for the convolution
  Rows output_gate, out;
  Windows windows;
  Indices state_indices, cu_seqlens, resumed, source_indices, snapshot_positions, snapshot_indices;
  i64 g_pitch, pool_pitch, beta_pitch;
  int piece_tokens;  // a sequence has as many pieces as this fits into it...
  int least_pieces;  // ...unless those are fewer than this
  int places;        // 0 if nothing is cut
  int slices;        // the blocks of finish.cu that share a piece's outputs
  int tokens, heads, key_heads, rows, slots, snapshots;
  int normalize, beta_is_raw;
  float scale, lower_bound, norm_eps;
  int group;  // the heads that share one of q and k; 1 unless GATE_PER_HEAD

  DEVICE Piece& piece(i64 place, int head) const { return pieces[place * heads + head]; }
  DEVICE Piece& snapshot_piece(int row, int entry, int head) const {
    return piece(places + i64(row) * snapshots + entry, head);
  }
  DEVICE int partial_row(Job job, int head, int token) const {
    return (2 * head + (job == MAP)) * tokens + token;
  }
  DEVICE bool is_slot(i64 slot) const { return u64(slot) < u64(slots); }
  // The slot that a row resumes from, or -1.
  DEVICE i64 source_slot(int row) const {
    const i64 slot = (source_indices.data ? source_indices : state_indices)[row];
    return resumed.test(row) && is_slot(slot) ? slot : -1;
  }
  // Where `raw[input]` begins among the convolution's channels, which hold q first.
  DEVICE int first_conv_channel(int input) const {
    return (input < 2 ? 1 - input : 2) * key_heads * HEAD_SIZE;
  }
  DEVICE Reals state(i64 slot, int head) const {
    return pool + (slot * pool_pitch + head * STATE_SIZE);
  }
};
