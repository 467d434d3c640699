"""A step as the recurrent layers see it, prepared once for all of them."""

from collections.abc import Sequence

import numpy as np
import torch

from trtllm_kimi.mamba.cache import RecurrentStateCache
from trtllm_kimi.mamba.rows import RecurrentRows
from trtllm_kimi.mamba.step import Step
from trtllm_kimi.ops.delta_rule.prefill.plan import CHUNK_SIZE, KdaPrefillPlan, chunk_table


class Mamba2Metadata:
    """Slots and sequence bounds on the device, with TensorRT-LLM's names.

    The tensors are int32 unless stated. They travel in the attention metadata's one upload and
    keep their addresses, so a captured step replays with new slots and counts.

    Attributes:
        state_indices: `[batch]`, contexts first; -1 for a context with nothing to do.
        query_start_loc: `[contexts + 1]`. Like the next four, None without contexts.
        has_initial_states: Bool `[contexts]`: the row continues from a stored state.
        initial_state_indices: `[contexts]`, or None if every row resumes from its own slot.
        snapshot_positions: `[contexts, S]`, or None if the step saves nothing.
        snapshot_indices: Likewise, with -1 in unused entries.
        use_initial_states: False if every context is fresh; known on the host.
        num_accepted: `[generations]` in a verify step, otherwise None.
        prefill_plan: The schedule for `kda_prefill`. Only a subclass prepares one.
    """

    def __init__(
        self, max_batch_size: int, chunk_size: int = CHUNK_SIZE, max_num_tokens: int = 8192
    ) -> None:
        self.max_batch_size = max_batch_size
        self.chunk_size = chunk_size
        self.max_num_tokens = max_num_tokens
        self.state_indices = torch.empty(0, dtype=torch.int32)
        self._clear()

    def _clear(self) -> None:
        self.query_start_loc: torch.Tensor | None = None
        self.has_initial_states: torch.Tensor | None = None
        self.initial_state_indices: torch.Tensor | None = None
        self.snapshot_positions: torch.Tensor | None = None
        self.snapshot_indices: torch.Tensor | None = None
        self.use_initial_states = False
        self.num_accepted: torch.Tensor | None = None
        self.prefill_plan: KdaPrefillPlan | None = None

    @property
    def query_start_loc_long(self) -> torch.Tensor | None:
        """`query_start_loc` in int64, for kernels that need it."""
        return None if self.query_start_loc is None else self.query_start_loc.long()

    def prepare(self, attn_metadata: Step) -> None:
        """Stage the step that `attn_metadata` is preparing, after checking it."""
        rows, cache = attn_metadata.recurrent_rows, attn_metadata.kv_cache_manager.recurrent_cache
        if rows is None or cache is None:
            raise ValueError("recurrent layers need a recurrent-state cache and recurrent_rows")
        contexts = attn_metadata.num_contexts
        rows.check(cache, attn_metadata.seq_lens, contexts)
        self._reset_fresh_generations(attn_metadata, rows, cache)
        self._clear()
        slots = np.array(rows.slots, dtype=np.int32)
        if contexts:
            self._prepare_contexts(attn_metadata, rows, slots[:contexts])
        self.state_indices = attn_metadata.stage("state_indices", slots, self.max_batch_size)
        if rows.num_accepted is not None and attn_metadata.num_generations:
            counts = rows.num_accepted
            self.num_accepted = attn_metadata.stage("num_accepted", counts, self.max_batch_size)

    @staticmethod
    def _reset_fresh_generations(
        step: Step, rows: RecurrentRows, cache: RecurrentStateCache
    ) -> None:
        """Zero the slot of a request whose first token comes as a generation: decode reads it.

        This happens here and not in a layer, where a captured graph would skip it.
        """
        fresh = [
            row
            for row in range(step.num_contexts, len(rows.slots))
            if step.num_cached_tokens[row] == 0 and rows.slots[row] != cache.dummy_slot
        ]
        counts = rows.num_accepted
        if counts is not None and any(counts[row - step.num_contexts] for row in fresh):
            raise ValueError("a generation with no cached tokens cannot have accepted ones")
        if fresh:
            cache.reset([rows.slots[row] for row in fresh])

    def _prepare_contexts(self, step: Step, rows: RecurrentRows, slots: np.ndarray) -> None:
        """Stage the contexts' tables, and turn the `slots` of zero-length padding into -1."""
        count, capacity = len(slots), self.max_batch_size
        lengths = step.seq_lens[:count]
        sources = np.full(count, -1) if rows.source_slots is None else np.array(rows.source_slots)
        snapshots = rows.snapshots or [()] * count
        idle = np.equal(lengths, 0) & (sources < 0) & [len(saves) == 0 for saves in snapshots]
        slots[idle] = -1
        self.query_start_loc = step.stage("query_start_loc", np.cumsum([0, *lengths]), capacity + 1)

        flags = np.zeros(-(-count // 4) * 4, dtype=np.bool_)  # Four to a staged word.
        flags[:count] = (np.greater(step.num_cached_tokens[:count], 0) | (sources >= 0)) & ~idle
        words = step.stage("has_initial_states", flags.view(np.int32), capacity)
        self.has_initial_states = words.view(torch.bool)[:count]
        self.use_initial_states = bool(flags.any())
        if sources.max() >= 0:
            sources = np.where(sources < 0, slots, sources)
            self.initial_state_indices = step.stage("initial_state_indices", sources, capacity)
        if any(snapshots):
            self._prepare_snapshots(step, snapshots)

    def _prepare_snapshots(
        self, step: Step, snapshots: Sequence[Sequence[tuple[int, int]]]
    ) -> None:
        tables = np.full((2, len(snapshots), max(map(len, snapshots))), -1, dtype=np.int32)
        for row, saves in enumerate(snapshots):
            tables[:, row, : len(saves)] = np.reshape(saves, (-1, 2)).T
        capacity = 8 * self.max_batch_size + self.max_num_tokens // 16
        self.snapshot_positions, self.snapshot_indices = (
            step.stage(name, table.ravel(), capacity).view(table.shape)
            if table.size <= capacity
            # Too rare to reserve room for in every upload.
            else torch.from_numpy(table).to(step.device)
            for name, table in zip(("snapshot_positions", "snapshot_indices"), tables, strict=True)
        )


class KimiK3MambaMetadata(Mamba2Metadata):
    """Adds the prefill schedule and what the host knows about the contexts' lengths.

    Zero-length contexts count for nothing. Each attribute is None in a step without contexts.

    Attributes:
        kda_chunk_indices: `[chunks, 2]`: each 64-token chunk's sequence, and its place in it.
        kda_varlen_is_aligned: Every length is a multiple of `prefill_chunk_alignment`.
        kda_single_sequence_length: The length, if there is exactly one context.
    """

    prefill_chunk_alignment = CHUNK_SIZE

    def _clear(self) -> None:
        super()._clear()
        self.kda_chunk_indices: torch.Tensor | None = None
        self.kda_varlen_is_aligned: bool | None = None
        self.kda_single_sequence_length: int | None = None

    def _prepare_contexts(self, step: Step, rows: RecurrentRows, slots: np.ndarray) -> None:
        super()._prepare_contexts(step, rows, slots)
        lengths = tuple(map(int, step.seq_lens[: len(slots)]))
        most_chunks = self.max_num_tokens // CHUNK_SIZE + self.max_batch_size
        table = step.stage("kda_chunk_indices", chunk_table(lengths).ravel(), 2 * most_chunks)
        self.kda_chunk_indices = table.view(len(table) // 2, 2)
        self.prefill_plan = KdaPrefillPlan(lengths, self.kda_chunk_indices)
        real = [length for length in lengths if length]
        self.kda_varlen_is_aligned = all(n % self.prefill_chunk_alignment == 0 for n in real)
        self.kda_single_sequence_length = real[0] if len(real) == 1 else None
