// Which tokens a block works on, and where their state comes from and goes.
//
// Every block finds this from cu_seqlens, so grids depend on shapes alone. Each piece of a cut
// sequence has a place. A sequence that starts at token s has those from ceil(s / piece_tokens) on,
// so token place * piece_tokens lies inside it: no two share a place, and a search finds its owner.
#pragma once
#include "params.cuh"

struct Task {
  Job job;
  int row, head;
  int origin;      // the row's first token
  int begin, end;  // counted from there
  Reals source, target;  // states in the pool, or null
  Piece* to;             // a target in scratch, or null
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
  return {job, row, head, span.origin, 0, span.length, source, target};
}

// The row that a place may belong to. By a whole warp.
struct CutRow {
  int row, pieces = 0, first_place = 0;
  Span span;
  i64 slot;
  bool is_normed;

  DEVICE CutRow(const Params& p, int place)
      : row(row_holding(p, place * p.piece_tokens)), is_normed(p.norm_weight.data) {
    if (row == p.rows) return;
    span = span_between(p, row, row + 1);
    slot = p.state_indices[row];
    first_place = row ? (span.origin + p.piece_tokens - 1) / p.piece_tokens : 0;
    pieces = min(count_pieces(p, span, slot), p.places - first_place);
  }
  DEVICE bool holds(int place) const {
    return first_place <= place && place < first_place + pieces;
  }
  // With a norm, the first piece is an eighth shorter, as it alone runs that too.
  DEVICE int begin(int piece) const {
    const int chunks = (span.length + CHUNK - 1) / CHUNK, less = is_normed;
    if (piece == pieces) return span.length;
    return i64(chunks) * max(8 * piece - less, 0) / (8 * pieces - less) * CHUNK;
  }
};

// A row's first piece runs for real. Two blocks find each later one's map and offset. Only this
// launch reads a cut row's initial state, and only the next overwrites it.
DEVICE Task piece_task(const Params& p, int place, int head, bool for_map) {
  const CutRow cut(p, place);
  const int piece = place - cut.first_place;
  if (!cut.holds(place) || (for_map && piece == 0)) return {IDLE};
  const Job job = piece == 0 ? OUTPUTS : for_map ? MAP : OFFSET;
  Task task{job, cut.row, head, cut.span.origin, cut.begin(piece), cut.begin(piece + 1)};
  if (piece == 0) task.source = initial_state(p, cut.row, head);
  task.to = &p.piece(place, head);
  return task;
}

// `index` is the block's rank among those of its head: place 0, the map and the offset of each
// other place, the rows, the gaps. By a whole warp.
DEVICE Task find_task(const Params& p, int index, int head) {
  const int rank = index - max(2 * p.places - 1, 0);
  if (rank < 0) return piece_task(p, (index + 1) / 2, head, index % 2);
  if (rank < p.rows) return whole_row_task(p, rank, head);
  const Span used = span_between(p, 0, p.rows);
  return {ZERO_GAPS, 0, head, 0, used.origin, used.origin + used.length};
}

// Chunks end at every snapshot, so that the state there passes through the registers. A warp looks
// at 32 of its row's entries at a time and never back, so more than 32 must come sorted.
struct Stops {
  int first_entry = 0;

  // Returns the first stop after `position`, and calls `due(slot, entry)` for each snapshot at it.
  template <class Visit>
  DEVICE int after(const Params& p, const Task& task, int position, Visit due) {
#pragma unroll 1
    for (; first_entry < p.snapshots; first_entry += 32) {
      const int entry = first_entry + lane_index();
      int slot = 0, at = -1;
      if (entry < p.snapshots) {
        const i64 index = i64(task.row) * p.snapshots + entry, given = p.snapshot_indices[index];
        const i64 wanted = min(max(p.snapshot_positions[index], i64(-1)), i64(task.end) + 1);
        if (p.is_slot(given)) slot = int(given), at = int(wanted);
      }
#pragma unroll 1
      for (u32 lanes = __ballot_sync(ALL_LANES, at == position); lanes; lanes &= lanes - 1)
        due(__shfl_sync(ALL_LANES, slot, __ffs(lanes) - 1), first_entry + __ffs(lanes) - 1);
      const u32 stop = __reduce_min_sync(ALL_LANES, at > position ? u32(at) : ~0u);
      if (stop != ~0u) return min(int(stop), task.end);
    }
    return task.end;
  }
  DEVICE int after(const Params& p, const Task& task, int position) {
    return after(p, task, position, [](int, int) {});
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
