"""The causal convolution, against `torch.nn.functional.conv1d`."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import HAS_GPU
from tests.generation import OUTPUT_LIMIT
from tests.layouts import far_apart, int32, spaced
from tests.numerics import relative_error
from tests.properties import seeded
from trtllm_kimi.ops.delta_rule.conv import causal_conv_decode, causal_conv_prefill
from trtllm_kimi.ops.runtime.tiers import force_tier


def _problem(backend, tokens, slots, channels=48, width=4):
    torch.manual_seed(0)
    like = {"dtype": backend.dtype, "device": backend.device}
    weight = torch.randn(channels, width, device=backend.device)
    return spaced(tokens, channels, **like), weight, spaced(slots, channels, width - 1, **like)


def _exact(window, x, weight):
    """Return a sequence's outputs, and its window followed by its inputs."""
    history = torch.cat([window, x.T], 1)
    padded = F.pad(history.double(), (0, 1)).cpu()
    sums = F.conv1d(padded, weight.double().cpu().unsqueeze(1), groups=len(weight))[:, :-1]
    return F.silu(sums).T.to(x.device), history


@pytest.mark.parametrize(
    ("lengths", "channels"),
    [
        pytest.param([31, 0, 2, 33, 1, 3, 0], 48, id="ragged"),
        pytest.param([63, 0, 65, 28, 1], 48, id="partial blocks"),
        pytest.param([1500], 48, id="one long", marks=pytest.mark.gpu),
        pytest.param([8191, 1], 48, id="one last token", marks=pytest.mark.gpu),
        pytest.param([1, 2] * 17, 16, id="many"),
        pytest.param([5], 1040, id="wide"),
        pytest.param([1300, 547, 0, 963, 1, 3063], 4608, id="k3", marks=pytest.mark.gpu),
    ],
)
def test_prefill(backend, lengths, channels):
    bounds, rows = [0, *itertools.accumulate(lengths)], len(lengths)
    x, weight, pool = _problem(backend, bounds[-1] + 3, rows + 1, channels)
    x[bounds[-1] :] = math.nan
    slots, resumed = list(range(rows))[::-1], [row % 3 != 0 for row in range(rows)]
    pool[[slot for slot, flag in zip(slots, resumed, strict=True) if not flag]] = math.nan
    expected_pool = pool.nan_to_num(0)
    out = causal_conv_prefill(
        x,
        weight,
        conv_pool=pool,
        state_indices=int32(backend, *slots),
        cu_seqlens=int32(backend, *bounds).long(),
        has_initial_states=int32(backend, *resumed).bool(),
        out=torch.full_like(x, math.nan),
    )
    for slot, (begin, end) in zip(slots, itertools.pairwise(bounds), strict=True):
        expected, history = _exact(expected_pool[slot], x[begin:end], weight)
        assert relative_error(out[begin:end], expected) < OUTPUT_LIMIT[backend.dtype]
        expected_pool[slot] = history[:, -3:]
    assert torch.equal(pool, expected_pool)
    assert not out[bounds[-1] :].any()


def test_padding_rows_give_zeros_and_save_nothing(backend):
    x, weight, pool = _problem(backend, 15, 5)
    expected_pool = pool.clone()
    out = causal_conv_prefill(
        x,
        weight,
        conv_pool=pool,
        state_indices=int32(backend, -1, 3, 5),
        cu_seqlens=int32(backend, 0, 5, 10, 15),
        snapshot_positions=int32(backend, [1], [6], [1]),
        snapshot_indices=int32(backend, [0], [1], [2]),
        out=torch.full_like(x, math.nan),
    )
    expected_pool[3] = x[7:10].T
    assert torch.equal(pool, expected_pool)
    assert not out[:5].any() and not out[10:].any()
    expected, _ = _exact(torch.zeros_like(pool[0]), x[5:10], weight)
    assert relative_error(out[5:10], expected) < OUTPUT_LIMIT[backend.dtype]


def test_snapshots_at_any_position(backend):
    x, weight, pool = _problem(backend, 40, 9)
    positions, before = [40, 0, 2, 1, 33, 3, 7, -1], pool.clone()
    causal_conv_prefill(
        x,
        weight,
        conv_pool=pool,
        state_indices=int32(backend, 8),
        cu_seqlens=int32(backend, 0, 40),
        has_initial_states=int32(backend, 1).bool(),
        snapshot_positions=int32(backend, positions),
        snapshot_indices=int32(backend, [0, 1, 2, 3, 4, 5, -1, 7]),
    )
    _, history = _exact(before[8], x, weight)
    for slot, position in enumerate(positions[:6]):
        assert torch.equal(pool[slot], history[:, position : position + 3])
    assert torch.equal(pool[6:8], before[6:8])


def test_a_short_chunk_after_a_prefix_hit_leaves_the_shared_window_intact(backend):
    x, weight, pool = _problem(backend, 3, 3, channels=1)
    x[:, 0], pool[0, 0] = x.new_tensor([4, 4, 5]), x.new_tensor([1, 2, 3])
    out = causal_conv_prefill(
        x,
        weight.fill_(1),
        conv_pool=pool,
        state_indices=int32(backend, 1, 2),
        cu_seqlens=int32(backend, 0, 1, 3),
        has_initial_states=int32(backend, 1, 1).bool(),
        initial_state_indices=int32(backend, 0, 0),
    )
    torch.testing.assert_close(out[:, 0], F.silu(x.new_tensor([10, 10, 14])))
    assert pool[:, 0].tolist() == [[1, 2, 3], [2, 3, 4], [3, 4, 5]]


def test_sources_and_snapshots_beyond_32_bit_offsets(backend):
    x, weight, pool = _problem(backend, 3, 3)
    [wide] = far_apart(pool)
    for source, own, snapshot in (2, 0, 1), (1, 0, 2):
        _, history = _exact(wide[source], x.normal_(), weight)
        causal_conv_prefill(
            x[:2],
            weight,
            conv_pool=wide,
            state_indices=int32(backend, own),
            cu_seqlens=int32(backend, 0, 2),
            has_initial_states=int32(backend, 1).bool(),
            initial_state_indices=int32(backend, source),
            snapshot_positions=int32(backend, [1]),
            snapshot_indices=int32(backend, [snapshot]),
        )
        for slot, position in (source, 0), (snapshot, 1), (own, 2):
            assert torch.equal(wide[slot], history[:, position : position + 3])


@seeded(quick=4, on_gpu=25)
@given(st.lists(st.integers(0, 3) | st.integers(0, 100 if HAS_GPU else 35), min_size=2, max_size=4))
def test_any_cuts_give_the_whole_sequences_result(backend, steps):
    x, weight, pool = _problem(backend, sum(steps) + 1, 2)
    expected, history = _exact(pool[1], x, weight)
    other, call = pool[0].clone(), {"conv_pool": pool, "state_indices": int32(backend, 1)}
    resumed = call | {"has_initial_states": int32(backend, 1).bool()}
    outputs = [
        causal_conv_prefill(piece, weight, **resumed, cu_seqlens=int32(backend, 0, len(piece)))
        for piece in x[:-1].split(steps)
    ]
    outputs.append(causal_conv_decode(x[-1:], weight, **call))
    assert relative_error(torch.cat(outputs), expected) < OUTPUT_LIMIT[backend.dtype]
    assert torch.equal(pool[1], history[:, -3:]) and torch.equal(pool[0], other)


@pytest.mark.parametrize("op", [causal_conv_decode, causal_conv_prefill], ids=["decode", "prefill"])
@pytest.mark.parametrize("slots", [[4, 1], [-1, 3], [0, -1], [5, -1]])
def test_one_token_for_each_slot(backend, op, slots):
    x, weight, pool = _problem(backend, 2, 5, channels=272)
    expected_pool, expected = pool.clone(), torch.zeros_like(x, dtype=torch.float64)
    call = {"conv_pool": pool, "state_indices": int32(backend, *slots)}
    if op is causal_conv_prefill:
        call["cu_seqlens"] = int32(backend, 0, 1, 2)
        call["has_initial_states"] = int32(backend, 1, 1).bool()
    out = op(x, weight, **call, out=torch.full_like(x, math.nan))
    for row, slot in enumerate(slots):
        if 0 <= slot < 5:
            expected[[row]], history = _exact(expected_pool[slot], x[[row]], weight)
            expected_pool[slot] = history[:, 1:]
    assert relative_error(out, expected) < OUTPUT_LIMIT[backend.dtype]
    assert torch.equal(pool, expected_pool)


@pytest.mark.parametrize("width", [2, 5])
def test_other_widths_take_the_reference(backend, width):
    x, weight, pool = _problem(backend, 7, 1, width=width)
    call = {"conv_pool": pool, "state_indices": int32(backend, 0)}
    with force_tier(None):
        first = causal_conv_prefill(x[:6], weight, **call, cu_seqlens=int32(backend, 0, 6))
        last = causal_conv_decode(x[6:], weight, **call)
    expected, _ = _exact(torch.zeros_like(pool[0]), x, weight)
    assert relative_error(torch.cat([first, last]), expected) < OUTPUT_LIMIT[backend.dtype]


def test_bad_arguments_change_nothing(backend):
    x, weight, pool = _problem(backend, 4, 2)
    good = {
        "conv_pool": pool,
        "state_indices": int32(backend, 0),
        "cu_seqlens": int32(backend, 0, 4),
    }
    before = pool.clone()
    for change, message in (
        ({"conv_pool": pool[:, :, :2]}, "conv_pool must have shape"),
        ({"conv_pool": pool[:1].expand(2, -1, -1)}, "overlapping rows"),
        ({"cu_seqlens": int32(backend, 4)}, "cu_seqlens must have shape"),
        ({"snapshot_indices": int32(backend, [1])}, "must be given together"),
        ({"out": x}, "cannot run in place"),
    ):
        with pytest.raises(ValueError, match=message):
            causal_conv_prefill(x, weight, **good | change)
    assert torch.equal(pool, before)
