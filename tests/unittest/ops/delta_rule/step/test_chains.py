"""Verify on ragged chains, with records for each request, and the commit of many layers."""

import dataclasses
import itertools
import math

import pytest
import torch

from tests.generation import GDN, TP8, Form, Speculating, capture, kernel_tiers
from tests.layouts import int32
from tests.numerics import same_bits
from trtllm_kimi.ops.delta_rule.step import DraftRecords
from trtllm_kimi.ops.delta_rule.step.layer_stack import LayerStack

SMALL = dataclasses.replace(GDN, heads=2, key_heads=1)
FORMS = [
    pytest.param(SMALL, id="gdn"),
    pytest.param(TP8, id="k3", marks=pytest.mark.gpu),
    pytest.param(Form(conv=False, norm=False), id="bare", marks=pytest.mark.gpu),
]


def bounds_of(layer, lengths, first=0):
    return layer.indices(list(itertools.accumulate(lengths, initial=first)))


@pytest.mark.emulated
@pytest.mark.parametrize("form", FORMS)
def test_ragged_chains_among_tokens_of_no_request(tuned_backend, form):
    layer, slots, pending = Speculating(form, tuned_backend), [3, -1, 0], [0, 0, 0]
    # A request with no tokens still commits.
    for lengths, kept in ([3, 2, 1], [2, 1, 1]), ([0, 0, 2], [0, 0, 1]):
        tokens = layer.tokens(sum(lengths) + 3)
        tokens[0] = tokens[-2:] = math.nan
        got = layer.verify(tokens, slots, pending, cu_seqlens=bounds_of(layer, lengths, 1))
        layer.assert_pools()
        assert not got[0].any() and not got[-2:].any()
        chains = tokens[1:-2].split(lengths), got[1:-2].split(lengths)
        for slot, keep, chain, out in zip(slots, kept, *chains, strict=True):
            if slot < 0:
                assert not out.any()
            elif len(chain):
                layer.assert_output(out, layer.expect(chain, slot, keep))
        pending = kept
    layer.commit(slots, pending)
    layer.assert_pools()


@pytest.mark.emulated
def test_tokens_past_the_bound_give_zeros(tuned_backend):
    layer = Speculating(SMALL, tuned_backend)
    tokens = layer.tokens(4)
    got = layer.verify(tokens, [1, 2], [0, 0], cu_seqlens=bounds_of(layer, [3, 1]), max_query_len=2)
    expected = [layer.expect(tokens[:2], 1, 0), layer.expect(tokens[3:], 2, 0)]
    layer.assert_output(got[[0, 1, 3]], torch.cat(expected))
    assert not got[2].any() and layer.records.steps[1, :, 2:].isnan().all()


@pytest.mark.emulated
@pytest.mark.parametrize("form", FORMS)
def test_records_by_request_and_a_verify_that_leaves_the_pools(tuned_backend, form):
    layer = Speculating(form, tuned_backend, rows=2)
    table = int32(tuned_backend, [4, 9], [2, 9], [1, 9])
    slots, rows, tokens = table[:, 0], layer.indices([1, 0, 2]), layer.tokens(6)
    before = [pool.clone() for pool in layer.pools[:-2]]
    got = layer.verify(tokens, slots, None, record_indices=rows)
    assert all(map(same_bits, before, layer.pools))
    expected = [layer.expect(tokens[:2], 4, 1), layer.expect(tokens[2:4], 2, 2)]
    layer.assert_output(got[:4], torch.cat(expected))
    assert not got[4:].any()  # a request with no row of records is padding
    layer.commit(slots, [1, 2, 2], record_indices=rows)
    layer.assert_pools()


@pytest.mark.parametrize("form", FORMS)
def test_sixteen_tokens_of_which_thirteen_are_kept(tuned_backend, form):
    layer = Speculating(form, tuned_backend, capacity=16)
    if tuned_backend.interpreted:
        pytest.skip("too slow for Triton's interpreter")
    for pending, keep in (0, 13), (13, 16):
        tokens = layer.tokens(16)
        layer.assert_output(layer.verify(tokens, [2], [pending]), layer.expect(tokens, 2, keep))
    layer.commit([2], [16])
    layer.assert_pools()


@pytest.mark.gpu
@kernel_tiers
def test_a_graph_replays_with_new_chains(tuned_backend):
    layer = Speculating(TP8, tuned_backend, capacity=4)
    tokens, slots, bounds = layer.tokens(8), layer.indices([0, 1]), layer.indices([0, 4, 8])
    graph, out = capture(lambda: layer.verify(tokens, slots, None, cu_seqlens=bounds))
    bounds.copy_(int32(tuned_backend, 0, 1, 4))
    graph.replay()
    expected = [layer.expect(tokens[:1], 0), layer.expect(tokens[1:4], 1)]
    layer.assert_output(out[:4], torch.cat(expected))
    assert not out[4:].any()


def test_bad_chains_change_nothing(backend):
    layer = Speculating(Form(), backend, capacity=2)
    bounds = bounds_of(layer, [1, 1])
    for changes, message in (
        ({"cu_seqlens": bounds[:2]}, "cu_seqlens must have shape"),
        ({"cu_seqlens": bounds, "max_query_len": 3}, "max_query_len must be from 1 to .* 2"),
        ({"max_query_len": 1}, "max_query_len needs cu_seqlens"),
        ({"record_indices": bounds}, "record_indices must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            layer.verify(layer.tokens(2), [0, 1], [1, 1], **changes)
    with pytest.raises(ValueError, match="rows must not be negative"):
        DraftRecords.allocate(2, layer.state, rows=-1)
    layer.assert_pools()


@pytest.mark.emulated
@kernel_tiers
@pytest.mark.parametrize("form", [Form(1, 1), pytest.param(TP8, marks=pytest.mark.gpu)])
def test_a_stack_commits_each_layer_to_its_targets_and_snapshots(tuned_backend, form):
    backend = tuned_backend
    layers = [Speculating(form, backend, slots=7, rows=3) for _ in range(2)]
    slots, rows, kept = (int32(backend, *x) for x in ([0, 1, 2], [2, 0, 1], [3, 2, 0]))
    # Target, snapshot and its position. The first leaves its snapshot in the slot it came from.
    routes = int32(backend, [4, 0, 1], [1, 5, 2], [6, 3, 0])
    for layer in layers:
        tokens = layer.tokens(9)
        layer.verify(tokens, slots, None, record_indices=rows)
        for exact in layer.exact_state, layer.exact_windows:
            exact[[4, 5]] = exact[[0, 1]]
        for chain, slot in (tokens[:3], 4), (tokens[:1], 0), (tokens[3:5], 1), (tokens[3:5], 5):
            layer.expect(chain, slot)
    LayerStack([(x.state, x.windows, x.records) for x in layers]).commit(slots, rows, kept, routes)
    for layer in layers:
        layer.assert_pools()


def test_a_stack_refuses_layers_that_differ(backend):
    layers = [Speculating(Form(), backend) for _ in range(2)]
    layers[1].windows = layers[1].windows.mT.contiguous().mT
    with pytest.raises(ValueError, match="layer 1"):
        LayerStack([(x.state, x.windows, x.records) for x in layers])
