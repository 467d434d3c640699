// Which tokens a block works on, and where their state comes from and goes.
//
// Every block finds this from cu_seqlens, so grids depend on shapes alone. Pieces are kept in pairs
// of places. A sequence that starts at token s has the pairs from ceil(s / (2 * piece_tokens)) on,
// so token 2 * pair * piece_tokens lies inside it: no two sequences share a pair, and a pair's
// sequence is found by a search. A last piece needs no place.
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
  Reals source, target;  // states in the pool, or null
  Piece *from, *to;      // the same in scratch, or null; `from` is not ready until the scan is done
  int second;            // for OFFSET and MAP: where the pair's second piece begins, or 0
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
  const int pieces = p.places && p.is_slot(slot) ? span.length / p.piece_tokens : 0;
  return pieces >= p.least_pieces ? pieces : 0;
}

// The row that holds a token, or p.rows. By a whole warp.
DEVICE int row_holding(const Params& p, int token) {
  int ended = 0;
#pragma unroll 4
  for (int row = lane_index(); row < p.rows; row += 32) ended += p.cu_seqlens[row + 1] <= token;
  return __reduce_add_sync(ALL_LANES, ended);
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
  const i64 slot = p.source_slot(row);
  return slot < 0 ? Reals{} : p.state(slot, head);
}

DEVICE Task whole_row_task(const Params& p, int rank, int head) {
  const int row = row_of_rank(p, rank);
  const Span span = span_between(p, row, row + 1);
  const i64 slot = p.state_indices[row];
  const Reals source = initial_state(p, row, head);
  Reals target = p.state(slot, head);
  if (span.length == 0 && target.data == source.data) target = {};
  const Job job = !p.is_slot(slot) ? ZERO_ROW : count_pieces(p, span, slot) ? IDLE : OUTPUTS;
  return {job, row, head, span.origin, 0, span.length, p.snapshots, source, target};
}

// The cut row that a pair of places belongs to.
struct CutRow {
  int row, pieces, first_place;
  Span span;
  i64 slot;

  DEVICE CutRow(const Params& p, int pair)
      : row(row_holding(p, 2 * pair * p.piece_tokens)), pieces() {
    if (row == p.rows) return;
    span = span_between(p, row, row + 1);
    slot = p.state_indices[row];
    first_place = row ? 2 * ((span.origin - 1 + 2 * p.piece_tokens) / (2 * p.piece_tokens)) : 0;
    if (first_place <= 2 * pair) pieces = count_pieces(p, span, slot);
  }
  DEVICE int begin(int piece) const {
    return min(piece * ((span.length + CHUNK * pieces - 1) / (CHUNK * pieces)) * CHUNK,
               span.length);
  }
};

// A row's first two pieces run for real. For the others but the last, two blocks find the map and
// the offset. Only this pass reads a cut row's initial state, and only the next overwrites it.
DEVICE Task first_pass_task(const Params& p, int pair, int head, bool for_map) {
  const CutRow cut(p, pair);
  const int piece = cut.pieces ? 2 * pair - cut.first_place : 0;
  const int count = min(cut.pieces - 1 - piece, 2);
  if (!for_map && head == 0 && lane_index() < 2)
    p.is_mapped(2 * pair + lane_index()) = piece > 0 && lane_index() < count;
  if (count <= 0 || (for_map && piece == 0)) return {IDLE};

  Task task{OUTPUTS, cut.row, head, cut.span.origin, cut.begin(piece), cut.begin(piece + count)};
  if (piece == 0) {
    task.snapshots = p.snapshots;
    task.source = initial_state(p, cut.row, head);
    task.to = &p.piece(2 * pair + 1, head);
  } else {
    task.job = for_map ? MAP : OFFSET;
    task.to = &p.piece(2 * pair, head);
    task.second = count == 2 ? cut.begin(piece + 1) : 0;
  }
  return task;
}

// The piece that starts from the state in `place`.
DEVICE Task second_pass_task(const Params& p, int place, int head) {
  const CutRow cut(p, place / 2);
  const int piece = cut.pieces ? place - cut.first_place + 1 : 0;
  if (piece < 2 || piece >= cut.pieces) return {IDLE};
  Task task{OUTPUTS, cut.row, head, cut.span.origin, cut.begin(piece), cut.begin(piece + 1)};
  task.snapshots = p.snapshots;
  task.from = &p.piece(place, head);
  if (piece == cut.pieces - 1) task.target = p.state(cut.slot, head);
  return task;
}

// `index` is the block's rank among those of its head, not counting the scan's. By a whole warp.
//
//   first pass   pair 0, the map and the offset of each other pair, the rows, the gaps
//   second pass  the places from 1 on
DEVICE Task find_task(const Params& p, int index, int head) {
  if (p.second_pass) return second_pass_task(p, index + 1, head);
  const int rank = index - max(p.places - 1, 0);
  if (rank < 0) {
    if (index == 0 && lane_index() == 0) p.progress[head] = 0;
    return first_pass_task(p, (index + 1) / 2, head, index % 2);
  }
  if (rank < p.rows) return whole_row_task(p, rank, head);
  const Span used = span_between(p, 0, p.rows);
  return {ZERO_GAPS, 0, head, 0, used.origin, used.origin + used.length};
}

// Chunks end at every snapshot, so that the state there passes through the registers. A warp looks
// at 32 of its row's entries at a time and never back, so more than 32 must come sorted.
struct Stops {
  int first_entry = 0;

  // Returns the first stop after `position`, and calls `due(slot)` for each snapshot at it.
  template <class Visit>
  DEVICE int after(const Params& p, const Task& task, int position, Visit due) {
#pragma unroll 1
    for (; first_entry < task.snapshots; first_entry += 32) {
      const int entry = first_entry + lane_index();
      int slot = 0, at = -1;
      if (entry < task.snapshots) {
        const i64 index = i64(task.row) * p.snapshots + entry, given = p.snapshot_indices[index];
        const i64 wanted = min(max(p.snapshot_positions[index], i64(-1)), i64(task.end) + 1);
        if (p.is_slot(given)) slot = int(given), at = int(wanted);
      }
#pragma unroll 1
      for (u32 lanes = __ballot_sync(ALL_LANES, at == position); lanes; lanes &= lanes - 1)
        due(__shfl_sync(ALL_LANES, slot, __ffs(lanes) - 1));
      const u32 stop = __reduce_min_sync(ALL_LANES, at > position ? u32(at) : ~0u);
      if (stop != ~0u) return min(int(stop), task.end);
    }
    return task.end;
  }
  DEVICE int after(const Params& p, const Task& task, int position) {
    return after(p, task, position, [](int) {});
  }
};

// Points at one of a task's chunks. By a whole warp.
struct Cursor {
  Stops stops;
  int position, stop;

  DEVICE Cursor(const Params& p, const Task& task, int chunk)
      : position(task.begin), stop(stops.after(p, task, task.begin)) {
    skip(p, task, chunk);
  }
  // The chunk's tokens; not positive past the last chunk.
  DEVICE int count() const { return min(stop - position, CHUNK); }
  DEVICE void skip(const Params& p, const Task& task, int chunks) {
    position += chunks * CHUNK;
    while (position >= stop && stop < task.end) {
      position = stop + (position - stop) / CHUNK * CHUNK;
      stop = stops.after(p, task, stop);
    }
  }
};
