"""Faults of decode, verify and the convolution that only a GPU, or a large size, can show."""

import dataclasses

import pytest
import torch

from tests.generation import K3, Layer, capture, int32, probe
from trtllm_kimi.ops.conv import causal_conv_decode, causal_conv_prefill
from trtllm_kimi.ops.kda_decode import kda_decode
from trtllm_kimi.ops.kda_verify import DraftRecords, kda_commit, kda_verify
from trtllm_kimi.ops.norm import gated_rms_norm
from trtllm_kimi.ops.state_reset import reset_recurrent_state_rows
from trtllm_kimi.ops.tiers import Tier, force_tier

TIERS = ["triton", pytest.param("hopper", marks=pytest.mark.hopper)]
pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("tuned_backend", TIERS, indirect=True)]

TP8 = dataclasses.replace(K3, heads=12, key_heads=12)
GROUPED = dataclasses.replace(K3, heads=32, key_heads=16, lower_bound=None, gdn=True)


@pytest.fixture
def gpu(tuned_backend):
    return tuned_backend


def _raw_probe(gpu, count, heads):
    """Return the probe with x = 2 in the raw form that every tier takes."""
    call = probe(gpu, [2] * count, heads=heads, g=-30.0, beta=0.0)
    zeros = torch.zeros(heads * 128, device=gpu.device)
    return {name: call[name] for name in ("q", "k", "v", "g", "beta")} | {
        "A_log": zeros[:heads],
        "dt_bias": zeros,
        "output_gate": call["beta"].new_zeros(call["v"].shape),
        "norm_weight": zeros[:128] + 1,
    }


def _verify_and_commit(call, records):
    kept = torch.zeros_like(call["state_indices"])
    out = kda_verify(**call, records=records, num_accepted=kept)
    pools = {name: call.get(name) for name in ("state_pool", "conv_pool", "state_indices")}
    kda_commit(**pools, records=records, num_accepted=kept + 1)
    return out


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


@pytest.mark.parametrize("slot", [2731, 10923])
def test_slots_beyond_32_bit_offsets(gpu, slot):
    pool = torch.empty(slot + 1, 12, 128, 128, device=gpu.device)
    pool[0] = 7
    call = _raw_probe(gpu, 1, 12) | {
        "state_pool": pool,
        "state_indices": int32(gpu, slot),
    }
    records = DraftRecords.allocate(1, pool)
    for step in (lambda: kda_decode(**call), lambda: _verify_and_commit(call, records)):
        pool[slot] = 7
        reset_recurrent_state_rows(pool, call["state_indices"], int32(gpu, 0).bool())
        step()
        assert pool[slot, :, 0, 0].tolist() == pytest.approx([1] * 12, abs=1e-5)
        assert pool[slot].count_nonzero() == 12 and (pool[0] == 7).all()


def test_rows_beyond_32_bit_offsets(gpu):
    """Three tokens, and three slots of windows, at a pitch of 2^30 elements."""
    wide, compact = Layer(K3, gpu, slots=3), Layer(K3, gpu, slots=3)
    memory = torch.empty(2**31 + 4096, dtype=gpu.dtype, device=gpu.device)
    tokens = compact.tokens(3)
    spread = memory.as_strided(tokens.shape, (2**30, 1)).copy_(tokens)
    wide.windows = memory.as_strided((3, 384, 3), (2**30, 3, 1), 1024).copy_(wide.windows)

    def run(layer, tokens):
        call = layer.arguments(tokens, [1, 2, 0])
        conv = {"conv_pool": layer.windows, "state_indices": call["state_indices"]}
        x, bounds = tokens[:, :384], int32(gpu, 0, 1, 2, 3)
        return (
            kda_decode(**call),
            _verify_and_commit(call, DraftRecords.allocate(1, layer.state, layer.windows)),
            causal_conv_decode(x, layer.conv_weight, **conv),
            causal_conv_prefill(x, layer.conv_weight, cu_seqlens=bounds, **conv),
            gated_rms_norm(call["v"], call["output_gate"], layer.norm_weight),
            layer.windows,
        )

    for got, expected in zip(run(wide, spread), run(compact, tokens), strict=True):
        assert torch.equal(got, expected)


def test_more_blocks_than_a_secondary_grid_axis_holds(gpu):
    pool = torch.zeros(1, 96, 128, 128, device=gpu.device)
    slots = int32(gpu, *[-1] * 682, 0)
    call = _raw_probe(gpu, 683, 96) | {"state_pool": pool, "state_indices": slots}
    records = DraftRecords.allocate(1, pool)
    for step in (lambda: kda_decode(**call), lambda: _verify_and_commit(call, records)):
        graph, out = capture(step)
        pool.zero_()
        graph.replay()
        assert pool[0, :, 0, 0].tolist() == pytest.approx([1] * 96, abs=1e-5)
        assert not out[:-1].any() and out[-1, :, 0].all()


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
