// Which tokens a block works on, and where their state comes from and goes.
//
// Every block finds this from cu_seqlens, so grids depend on shapes alone. Piece i of a sequence
// that starts at token s has the place ceil(s / piece_tokens) + i. Token place * piece_tokens then
// lies inside that sequence, so places are distinct and a place's sequence is found by a search.
#pragma once
#include "params.cuh"

enum Job {
  IDLE,
  ZERO_ROW,   // a padding row
  ZERO_GAPS,  // the tokens outside [begin, end), which belong to no row
  OUTPUTS,    // the recurrence proper
  OFFSET,     // B in a piece's S' = S M + B: start from zero
  MAP,        // its M: start from the identity, with all values zero
};

struct Task {
  Job job;
  int row, head;
  int origin;      // the row's first token
  int begin, end;  // counted from there
  int snapshots;
  Reals source, target;  // either may be null
};

struct Span {
  int origin, length;
};

// Offsets are clamped, so that a wrong table cannot lead outside the tensors.
DEVICE Span span_between(const Params& p, int first, int last) {
  const i64 begin = min(max(p.cu_seqlens[first], i64(0)), i64(p.tokens));
  const i64 end = min(max(p.cu_seqlens[last], begin), i64(p.tokens));
  return {int(begin), int(end - begin)};
}

// How many pieces a row is cut into; 0 if it runs whole.
DEVICE int count_pieces(const Params& p, Span span, i64 slot) {
  const int pieces = p.pieces.places && p.is_slot(slot) ? span.length / p.piece_tokens : 0;
  return pieces >= p.least_pieces ? pieces : 0;
}

// The row that holds a token, or p.rows. By a whole warp.
DEVICE int row_holding(const Params& p, int token) {
  int row = 0;
  for (int first = 0; first < p.rows; first += 32) {
    const int mine = first + lane_index();
    row += __popc(__ballot_sync(ALL_LANES, mine < p.rows && p.cu_seqlens[mine + 1] <= token));
  }
  return row;
}

// Blocks start in order, so the longest rows go first and the short ones fill the gaps. Among
// more than 32 rows the order matters little. By a whole warp.
DEVICE int row_of_rank(const Params& p, int rank) {
  if (p.rows == 1 || p.rows > 32) return rank;
  const int lane = lane_index();
  const int length = lane < p.rows ? span_between(p, lane, lane + 1).length : -1;
  int ahead = 0;
  for (int other = 0; other < p.rows; ++other) {
    const int theirs = __shfl_sync(ALL_LANES, length, other);
    ahead += theirs > length || (theirs == length && other < lane);
  }
  return __ffs(__ballot_sync(ALL_LANES, ahead == rank)) - 1;
}

DEVICE Reals initial_state(const Params& p, int row, int head) {
  const i64 slot = (p.source_indices.data ? p.source_indices : p.state_indices)[row];
  return p.resumed.test(row) && p.is_slot(slot) ? p.state(slot, head) : Reals{};
}

DEVICE Task whole_row_task(const Params& p, int rank, int head) {
  if (rank == p.rows) {
    const Span used = span_between(p, 0, p.rows);
    return {ZERO_GAPS, rank, head, 0, used.origin, used.origin + used.length};
  }
  const int row = row_of_rank(p, rank);
  const Span span = span_between(p, row, row + 1);
  const i64 slot = p.state_indices[row];
  const Reals source = initial_state(p, row, head);
  Reals target = p.state(slot, head);
  if (span.length == 0 && target.data == source.data) target = {};
  const Job job = !p.is_slot(slot) ? ZERO_ROW : count_pieces(p, span, slot) ? IDLE : OUTPUTS;
  return {job, row, head, span.origin, 0, span.length, p.snapshots, source, target};
}

// Only a first piece reads the pool, in the first pass, and only a last one writes the row's slot,
// in the second: so the initial state is never overwritten too early.
DEVICE Task piece_task(const Params& p, int place, int head, bool for_map) {
  const int row = row_holding(p, place * p.piece_tokens);
  if (row == p.rows) return {IDLE};
  const Span span = span_between(p, row, row + 1);
  const i64 slot = p.state_indices[row];
  const int pieces = count_pieces(p, span, slot);
  const int piece = place - (span.origin + p.piece_tokens - 1) / p.piece_tokens;
  if (piece < 0 || piece >= pieces) return {IDLE};

  const bool first = piece == 0, last = piece == pieces - 1;
  const int stride = (span.length + CHUNK * pieces - 1) / (CHUNK * pieces) * CHUNK;
  const int begin = min(piece * stride, span.length), end = min(begin + stride, span.length);
  Task task{IDLE, row, head, span.origin, begin, end, p.snapshots};
  const Pieces& scratch = p.pieces;
  if (!p.first_pass) {
    if (first) return task;
    task.job = OUTPUTS;
    task.source = {scratch.states + scratch.offset(place - 1, head), 4};
    if (last) task.target = p.state(slot, head);
    return task;
  }
  task.target = {(for_map ? scratch.maps : scratch.states) + scratch.offset(place, head), 4};
  if (first && !for_map) {
    task.job = OUTPUTS;
    task.source = initial_state(p, row, head);
  } else if (!first && !last) {
    task.job = for_map ? MAP : OFFSET;
    task.snapshots = 0;
  }
  return task;
}

// Heads vary fastest in the grid, so that blocks that run together read neighbouring memory.
// First pass: [places, 2, H]. Second: [places + rows + 1, H]. By a whole warp.
DEVICE Task find_task(const Params& p) {
  const int head = blockIdx.x % p.pieces.heads, index = blockIdx.x / p.pieces.heads;
  if (!p.first_pass && index >= p.pieces.places)
    return whole_row_task(p, index - p.pieces.places, head);
  const int place = index >> p.first_pass;
  const bool for_map = index & p.first_pass;
  const Task task = piece_task(p, place, head, for_map);
  if (for_map && head == 0 && lane_index() == 0) p.pieces.mapped[place] = task.job == MAP;
  return task;
}

struct Snapshot {
  i64 position, slot;  // the position is -1 if the entry is unused
};

DEVICE Snapshot snapshot_of(const Params& p, const Task& task, int entry) {
  const i64 index = i64(task.row) * p.snapshots + entry, slot = p.snapshot_indices[index];
  return {p.is_slot(slot) ? p.snapshot_positions[index] : -1, slot};
}

// Chunks end at every snapshot, so that the state there passes through the registers.
DEVICE int next_stop(const Params& p, const Task& task, int after) {
  int stop = task.end;
#pragma unroll 1
  for (int entry = 0; entry < task.snapshots; ++entry) {
    const i64 position = snapshot_of(p, task, entry).position;
    if (position > after && position < stop) stop = int(position);
  }
  return stop;
}

// Points at one of a task's chunks.
struct Cursor {
  int position, stop;

  DEVICE Cursor(const Params& p, const Task& task, int chunk)
      : position(task.begin), stop(next_stop(p, task, task.begin)) {
    skip(p, task, chunk);
  }
  // The chunk's tokens; not positive past the last chunk.
  DEVICE int count() const { return min(stop - position, CHUNK); }
  DEVICE void skip(const Params& p, const Task& task, int chunks) {
    position += chunks * CHUNK;
    while (position >= stop && stop < task.end) {
      position = stop + (position - stop) / CHUNK * CHUNK;
      stop = next_stop(p, task, stop);
    }
  }
};
