// The small kernels around the main one.
#include "task.cuh"

struct CopyParams {
  struct {
    Rows source, target;
    i64 runs;  // of 128 words in a row
  } copies[5];
  i64 tokens;
};

// Moves rows that miss 16-byte bounds to or from scratch, a word at a time.
KERNEL(HEAD_SIZE, 1) kda_prefill_copy(PARAMS(CopyParams) p) {
  constexpr int RUNS_PER_BLOCK = 8;
  const auto& copy = p.copies[blockIdx.y];
  const auto each_word = [&](auto move) {
    i64 token = i64(blockIdx.x) * RUNS_PER_BLOCK / copy.runs;
    int run = i64(blockIdx.x) * RUNS_PER_BLOCK - token * copy.runs;
#pragma unroll
    for (int i = 0; i < RUNS_PER_BLOCK; ++i) {
      if (token < p.tokens) move(i, token, run * HEAD_SIZE + threadIdx.x);
      if (++run == copy.runs) run = 0, ++token;
    }
  };
  u16 words[RUNS_PER_BLOCK];
  each_word([&](int i, i64 token, int column) { words[i] = *copy.source.at(token, column); });
  each_word([&](int i, i64 token, int column) { *copy.target.at(token, column) = words[i]; });
}

struct SortParams {
  Indices positions, indices;
  i64 *sorted_positions, *sorted_indices;
  i64 rows, count;
};

// Sorts each row's snapshots by position. A thread counts the entries that go before its own.
KERNEL(HEAD_SIZE, 1) kda_prefill_sort(PARAMS(SortParams) p) {
  const i64 entry = i64(blockIdx.x) * HEAD_SIZE + threadIdx.x, first = entry / p.count * p.count;
  if (entry >= p.rows * p.count) return;
  const i64 position = p.positions[entry];
  i64 place = first;
#pragma unroll 8
  for (i64 other = first; other < first + p.count; ++other)
    place += p.positions[other] < position || (p.positions[other] == position && other < entry);
  p.sorted_positions[place] = position, p.sorted_indices[place] = p.indices[entry];
}

// Runs after the main kernel, as several blocks there may read one window. A thread takes one
// channel of a row.
KERNEL(HEAD_SIZE, 1) kda_prefill_windows(PARAMS(Params) p) {
  const int key_heads = p.key_heads, blocks = 2 * key_heads + p.heads;
  const int row = blockIdx.x / blocks, block = blockIdx.x % blocks;
  const int input = block < 2 * key_heads ? block < key_heads : 2;
  const int channel = block * HEAD_SIZE + threadIdx.x;
  // Until the wait, nothing is touched that the main kernel writes, and it has made its own wait.
  const i64 slot = p.state_indices[row], source = p.source_slot(row);
  const Span span = span_between(p, row, row + 1);
  const auto save = [&](i64 target, i64 position, bool is_last) {
    u16 values[HISTORY] = {};
    const bool is_due = p.is_slot(slot) && p.is_slot(target) && u64(position) <= u64(span.length);
#pragma unroll
    for (int i = 0; i < HISTORY; ++i) {
      const int token = int(position) - 1 - i;
      if (is_due)
        values[i] = token < 0 ? p.windows.read(source, channel, token)
                              : __ldg(p.raw[input].at(span.origin + token,
                                                      channel - p.first_conv_channel(input)));
    }
    if (is_last) wait_for_previous_kernel(), let_next_kernel_start();
#pragma unroll
    for (int i = 0; i < HISTORY; ++i)
      if (is_due && i < p.windows.length) p.windows.at(target, channel, -1 - i) = values[i];
  };
  for (i64 entry = i64(row) * p.snapshots; entry < i64(row + 1) * p.snapshots; ++entry)
    save(p.snapshot_indices[entry], p.snapshot_positions[entry], false);
  save(slot, span.length, true);
}
