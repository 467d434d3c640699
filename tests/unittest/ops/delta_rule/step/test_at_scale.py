"""Faults of decode, verify and the convolution that only a GPU, or a large size, can show."""

import dataclasses
import functools

import pytest
import torch

from tests.generation import (
    K3,
    ROUTES,
    STEPS,
    TP8,
    Layer,
    Probe,
    Speculating,
    capture,
    kernel_tiers,
)
from tests.layouts import int32
from tests.numerics import same_bits
from trtllm_kimi.ops.delta_rule.step import DraftRecords, kda_decode, kda_verify
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

pytestmark = [pytest.mark.gpu, kernel_tiers]

GROUPED = dataclasses.replace(K3, heads=32, key_heads=16, lower_bound=None, gdn=True)


@pytest.fixture
def gpu(tuned_backend):
    return tuned_backend


@pytest.mark.parametrize("form", [TP8, GROUPED], ids=["kda", "gdn"])
@pytest.mark.parametrize("verify", [False, True], ids=["decode", "verify"])
def test_no_block_shifts_a_window_that_another_has_yet_to_read(gpu, form, verify):
    layer, slots = Layer(form, gpu, slots=256), list(range(256))
    state, window, tokens = layer.state[0].clone(), layer.windows[0].clone(), layer.tokens(2)
    records = DraftRecords.allocate(1, layer.state, layer.windows)
    expected, first = layer.expect(tokens, 0, keep=2 - verify)[1], None
    for _ in range(20):
        layer.state[:], layer.windows[:] = state, window
        for index, token in enumerate(tokens):
            call = layer.arguments(layer.tokens(256).copy_(token), slots)
            if verify:
                out = kda_verify(**call, records=records, num_accepted=layer.indices([index] * 256))
            else:
                out = kda_decode(**call)
        first = first or (out[0].clone(), layer.state[0].clone())
        assert (out == first[0]).all() and (layer.state == first[1]).all()
        assert (layer.windows == layer.exact_windows[0]).all()
    layer.assert_output(first[0], expected)


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_identical_rows_agree_and_each_window_moves_one_place(gpu, step):
    layer, first = Speculating(TP8, gpu, slots=256), None
    state, window = layer.state[0].clone(), layer.windows[0].clone()
    tokens, slots = layer.tokens(256).copy_(layer.tokens(1)), layer.indices(range(256))
    shifted = torch.cat([window[:, 1:], tokens[0, : len(window), None]], 1)
    for _ in range(20):
        layer.state[:], layer.windows[:] = state, window
        out = step(layer, tokens, slots)
        first = first or (out[0].clone(), layer.state[0].clone())
        assert (out == first[0]).all() and (layer.state == first[1]).all()
        assert (layer.windows == shifted).all()


@pytest.mark.parametrize("slot", [2731, 10923])
def test_slots_beyond_32_bit_offsets(gpu, slot):
    probe = Probe(TP8, gpu, slots=1)
    probe.state = probe.state.new_empty(slot + 1, 12, 128, 128)
    probe.windows = probe.windows.new_empty(slot + 1, 4608, 3)
    probe.records = DraftRecords.allocate(1, probe.state, probe.windows)
    for route in ROUTES.values():
        probe.state[[0, slot]] = probe.windows[[0, slot]] = 7
        probe.reset([slot])
        route(probe, probe.tokens_of([2]), [slot])
        assert probe.s(slot) == pytest.approx(1, abs=1e-5) and probe.latest_xs(slot) == [0, 0, 2]
        assert probe.state[slot].count_nonzero() == 12
        assert (probe.state[0] == 7).all() and (probe.windows[0] == 7).all()


def test_more_blocks_than_a_secondary_grid_axis_holds(gpu):
    probe = Probe(dataclasses.replace(K3, heads=96, key_heads=96), gpu, capacity=1, slots=1)
    tokens, slots = probe.tokens_of([2] * 683), probe.indices([-1] * 682 + [0])

    def first_token(step):
        probe.reset(slots)
        return step(probe, tokens, slots)

    for name, step in STEPS.items():
        graph, out = capture(functools.partial(first_token, step))
        probe.state[:] = probe.windows[:] = 7
        graph.replay()
        assert probe.s() == pytest.approx(1 if name in ROUTES else 0, abs=1e-5), name
        assert probe.latest_xs() == [0, 0, 2], name
        assert not out[:-1].any() and out[-1].view(-1, 128)[:, 0].all(), name
    normed = probe.norm(tokens, slots)
    assert normed[0, :, 0].all() and (normed == normed[0]).all()


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_a_graph_replays_with_new_slots(gpu, step):
    replayed, eager = (Speculating(TP8, gpu) for _ in range(2))
    tokens, slots = eager.tokens(2), eager.indices([0, 1])
    graph, out = capture(lambda: step(replayed, tokens, slots))
    for pool, original in zip(replayed.pools, eager.pools, strict=True):
        pool.copy_(original)
    slots.copy_(int32(gpu, 3, 2))
    tokens.copy_(eager.tokens(2))
    graph.replay()
    assert torch.equal(out, step(eager, tokens, [3, 2]))
    assert all(map(same_bits, replayed.pools, eager.pools))


@pytest.mark.parametrize("sequential", [False, True], ids=["fused", "sequential"])
def test_a_graph_replays_with_new_slots_and_counts(gpu, sequential):
    layer = Layer(TP8, gpu)
    records = DraftRecords.allocate(8, layer.state, layer.windows)
    tokens, slots, kept = layer.tokens(6), layer.indices([0, 1]), layer.indices([0, 0])
    call = layer.arguments(tokens, slots) | {"records": records, "num_accepted": kept}
    with force_tier(Tier.REFERENCE if sequential else gpu.tier):
        graph, out = capture(lambda: kda_verify(**call))
    slots.copy_(int32(gpu, 3, 2))
    for counts in (2, 1), (0, 3), (0, 0):
        tokens.copy_(layer.tokens(6))
        graph.replay()
        layer.assert_pools()
        rows = zip(tokens.split(3), (3, 2), counts, strict=True)
        layer.assert_output(out, torch.cat([layer.expect(*row) for row in rows]))
        kept.copy_(int32(gpu, *counts))
