"""The recurrent-state cache and the row reset."""

import pytest
import torch

from tests.layouts import int32, spaced
from trtllm_kimi.mamba import RecurrentStateCache, StateShape, reset_recurrent_state_rows

SHAPE = StateShape(num_heads=2, num_key_heads=1, key_dim=32, value_dim=64, conv_width=4)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
@pytest.mark.parametrize("with_conv", [False, True])
def test_reset_zeroes_only_fresh_rows_in_the_pool(backend, index_dtype, with_conv):
    states = spaced(5, 3, 64, 48, dtype=torch.float32, device=backend.device)
    windows = spaced(5, 100, 3, dtype=backend.dtype, device=backend.device)
    expected_states, expected_windows = states.clone(), windows.clone()
    slots = int32(backend, 3, -1, 0, 5, 1).to(index_dtype)
    resumed = int32(backend, 0, 0, 0, 0, 1).bool()
    reset_recurrent_state_rows(states, slots, resumed, windows if with_conv else None)
    expected_states[[0, 3]] = 0
    expected_windows[[0, 3] if with_conv else []] = 0
    assert torch.equal(states, expected_states) and torch.equal(windows, expected_windows)


def test_reset_refuses_bad_layouts(backend):
    pool = torch.ones(4, 8, 8, device=backend.device)
    rows = (int32(backend, 1), int32(backend, 0).bool())
    with pytest.raises(ValueError, match="recurrent_states must be contiguous"):
        reset_recurrent_state_rows(pool.mT, *rows)
    with pytest.raises(ValueError, match="conv_states has overlapping rows"):
        reset_recurrent_state_rows(pool, *rows, pool.as_strided((4, 8, 8), (32, 8, 1)))
    with pytest.raises(ValueError, match="conv_states must have shape"):
        reset_recurrent_state_rows(pool, *rows, pool[:3])
    with pytest.raises(ValueError, match="has_initial_states must have dtype"):
        reset_recurrent_state_rows(pool, rows[0], rows[0])
    assert pool.all()


def test_the_dummy_slot_is_never_handed_out():
    cache = RecurrentStateCache(SHAPE, [0], 4, dtype=torch.bfloat16, device="cpu")
    assert sorted([*cache.allocate(4), cache.dummy_slot]) == list(range(5))
    with pytest.raises(ValueError, match="0 of 4 are free"):
        cache.allocate(1)


def test_pool_shapes_and_sizes():
    options = {"dtype": torch.bfloat16, "max_verify_tokens": 4}
    cache = RecurrentStateCache(SHAPE, [0, 2], 3, device="cpu", **options)
    conv, temporal, records = cache.mamba_layer_cache(2)
    assert (conv.shape, conv.dtype) == ((4, 192, 3), torch.bfloat16)
    assert (temporal.shape, temporal.dtype) == ((4, 2, 64, 32), torch.float32)
    assert sum(x.nbytes for x in (conv, temporal, *records)) == 4 * SHAPE.bytes_per_slot(**options)
    with pytest.raises(ValueError, match="layer 1 has no state pool"):
        cache.mamba_layer_cache(1)


def test_reset_reaches_every_layer(backend):
    cache = RecurrentStateCache(SHAPE, [0, 2], 3, dtype=backend.dtype, device=backend.device)
    pools = [pool.fill_(1) for layer in (0, 2) for pool in cache.mamba_layer_cache(layer)[:2]]
    cache.reset([1])
    for pool in pools:
        assert not pool[1].any() and pool[[0, 2, 3]].all()
    with pytest.raises(ValueError, match=r"slots must be in \[0, 3\]"):
        cache.reset([4])
    with pytest.raises(ValueError, match="nothing to commit"):
        cache.commit([0], [0])
