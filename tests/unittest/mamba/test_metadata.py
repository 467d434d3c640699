"""`Mamba2Metadata` and `KimiK3MambaMetadata`, as the attention metadata prepares them."""

import pytest
import torch

from trtllm_kimi.attention_backend.cache import KvCacheManager
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.mamba import (
    KimiK3MambaMetadata,
    Mamba2Metadata,
    RecurrentRows,
    RecurrentStateCache,
    StateShape,
)


def _hub(cls=KimiK3MambaMetadata, capacity=8):
    shape = StateShape(1, 1, 2, 2, 4)
    options = {"dtype": torch.float32, "max_verify_tokens": 4, "device": "cpu"}
    cache = RecurrentStateCache(shape, [0], capacity, **options)
    return AttentionMetadata(6, 512, 1024, KvCacheManager(None, cache), "cpu", cls)


def _prepare(hub, lengths, cached, contexts, slots=None, **rows):
    slots = range(len(lengths)) if slots is None else slots
    hub.prepare(lengths, cached, contexts, recurrent_rows=RecurrentRows(slots, **rows))
    return hub.mamba_metadata


def test_the_default_class_describes_a_mixed_step():
    metadata = _prepare(_hub(None), [5, 70, 1], [0, 9, 3], 2, [4, 0, 2])
    assert type(metadata) is Mamba2Metadata and metadata.prefill_plan is None
    assert metadata.state_indices.tolist() == [4, 0, 2]
    assert metadata.query_start_loc.tolist() == metadata.query_start_loc_long.tolist() == [0, 5, 75]
    assert metadata.query_start_loc_long.dtype == torch.int64
    assert metadata.has_initial_states.tolist() == [False, True] and metadata.use_initial_states
    assert metadata.num_accepted is metadata.snapshot_indices is None


@pytest.mark.parametrize(
    ("lengths", "chunks", "aligned", "single"),
    [
        ([65, 0, 3], [[0, 0], [0, 1], [2, 0]], False, None),
        ([64, 128], [[0, 0], [1, 0], [1, 1]], True, None),
        ([0, 64, 0], [[1, 0]], True, 64),
        ([1], [[0, 0]], False, 1),
        ([0], [], True, None),
    ],
)
def test_chunks_and_sequence_properties(lengths, chunks, aligned, single):
    cached = [0 if length else 7 for length in lengths]
    metadata = _prepare(_hub(), [*lengths, 1], [*cached, 9], len(lengths))
    assert metadata.kda_chunk_indices.tolist() == chunks
    assert metadata.kda_varlen_is_aligned is aligned
    assert metadata.kda_single_sequence_length == single
    assert metadata.prefill_plan.lengths == tuple(lengths)
    # An empty context neither stops the batch from being all fresh nor loses its state to that.
    assert not metadata.use_initial_states
    assert (metadata.state_indices[:-1] < 0).tolist() == [length == 0 for length in lengths]


def test_a_generation_step_forgets_contexts_and_keeps_its_addresses():
    hub = _hub()
    first = _prepare(hub, [9, 2], [0, 4], 1, snapshots=[[(3, 7)]], num_accepted=[1])
    slots, counts = first.state_indices, first.num_accepted
    metadata = _prepare(hub, [3, 3], [4, 4], 0, [5, 6], num_accepted=[2, 0])
    assert slots.tolist() == [5, 6] and counts.tolist() == [2]
    assert metadata.query_start_loc is metadata.snapshot_indices is metadata.prefill_plan is None
    assert metadata.kda_varlen_is_aligned is None


@pytest.mark.parametrize("count", [2, 60], ids=["staged", "beyond-the-reserve"])
def test_sources_and_snapshots(count):
    saves = [(position, 4 + position) for position in range(count)]
    rows = {"source_slots": [-1, 3], "snapshots": [[], saves]}
    metadata = _prepare(_hub(capacity=64), [4, 90], [0, 64], 2, **rows)
    assert metadata.initial_state_indices.tolist() == [0, 3]
    assert metadata.snapshot_positions[1].tolist() == list(range(count))
    assert metadata.snapshot_indices.tolist() == [[-1] * count, list(range(4, 4 + count))]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"slots": [0, 1]}, "slots must have 3 entries"),
        ({"slots": [0, 1, 1]}, "write each slot once"),
        ({"slots": [0, 1, 9]}, "slots must be in"),
        ({"source_slots": [2]}, "source slot 2"),
        ({"snapshots": [[(5, 4)]]}, r"positions must be in \[0, 4\]"),
        ({"snapshots": [[(4, 1)]]}, "write each slot once"),
        ({"num_accepted": None}, "need num_accepted"),
        ({"num_accepted": [0, 5]}, "counts from 0 to 4"),
        ({"num_accepted": [0, 1]}, "no cached tokens cannot have accepted"),
    ],
)
def test_a_bad_step_is_refused_before_any_slot_is_reset(rows, message):
    hub = _hub()
    pool = hub.kv_cache_manager.mamba_layer_cache(0).temporal.fill_(1)
    with pytest.raises(ValueError, match=message):
        _prepare(hub, [4, 2, 2], [0, 5, 0], 1, **{"num_accepted": [0, 0]} | rows)
    assert pool.all()
