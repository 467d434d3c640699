"""`kda_verify` and `kda_commit`. The reference tier is the sequential version."""

import dataclasses
import math

import pytest
import torch

from tests.generation import BARE, GDN, K3, OUTPUT_LIMIT, Form, Layer, Speculating, int32, probe
from tests.numerics import relative_error
from trtllm_kimi.ops.kda_decode import kda_decode
from trtllm_kimi.ops.kda_verify import DraftRecords, kda_commit, kda_verify
from trtllm_kimi.ops.tiers import Tier, force_tier


@pytest.mark.parametrize("form", [K3, BARE, GDN], ids=["k3", "bare", "gdn"])
def test_verify_equals_repeated_decode_and_commits_nothing(tuned_backend, form):
    layer, decoding = Speculating(form, tuned_backend), Layer(form, tuned_backend)
    tokens = layer.tokens(3)
    got = layer.verify(tokens, [2], [0])
    expected = torch.cat([kda_decode(**decoding.arguments(token[None], [2])) for token in tokens])
    assert relative_error(got, expected) < OUTPUT_LIMIT[tuned_backend.dtype] / 4
    assert torch.equal(layer.state.double(), layer.exact_state)
    layer.assert_pools()
    layer.commit([2], [3])
    assert relative_error(layer.state, decoding.state) < 1e-6
    assert torch.equal(layer.windows, decoding.windows)


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(Form(heads=1, key_heads=1), id="kda"),
        pytest.param(dataclasses.replace(GDN, heads=2, key_heads=1), id="gdn"),
        pytest.param(
            dataclasses.replace(K3, heads=12, key_heads=12), id="k3", marks=pytest.mark.gpu
        ),
    ],
)
@pytest.mark.emulated
def test_fused_equals_sequential_over_rounds(tuned_backend, form):
    layer, sequential = (Speculating(form, tuned_backend) for _ in range(2))
    pending = {0: 0, 3: 0}
    # Tokens a request, and what each slot then keeps. The requests change places.
    for count, kept in (2, {3: 1, 0: 2}), (8, {0: 8, 3: 0}), (1, {3: 1, 0: 0}), (3, {3: 2, 0: 3}):
        tokens, slots = layer.tokens(2 * count), list(kept)
        step = (tokens, slots, [pending[slot] for slot in slots])
        got = layer.verify(*step)
        with force_tier(Tier.REFERENCE):
            assert (
                relative_error(got, sequential.verify(*step))
                < OUTPUT_LIMIT[tuned_backend.dtype] / 4
            )
        assert relative_error(layer.state, sequential.state) < 1e-6
        layer.assert_pools()
        rows = zip(tokens.split(count), slots, strict=True)
        layer.assert_output(got, torch.cat([layer.expect(x, s, kept[s]) for x, s in rows]))
        pending = kept
    layer.commit(list(pending), list(pending.values()))
    layer.assert_pools()


@pytest.mark.emulated
def test_padding_rows_and_padding_tokens_affect_nothing(tuned_backend):
    layer = Speculating(GDN, tuned_backend)
    tokens = layer.tokens(6)
    tokens[:2] = tokens[3:] = math.nan
    got = layer.verify(tokens, [-1, 4, 5], [2, 0, 1])
    assert not got[:2].any() and not got[4:].any()
    layer.assert_output(got[2:3], layer.expect(tokens[2:3], 4))
    assert layer.records.steps[:4].isnan().all() and layer.records.conv_inputs[:4].isnan().all()
    layer.commit([-1, 4, 5], [2, 1, 2])
    layer.assert_pools()


def test_bf16_pool(tuned_backend):
    layer = Speculating(Form(), tuned_backend, slots=1, state_dtype=torch.bfloat16)
    tokens = layer.tokens(3)
    layer.assert_output(layer.verify(tokens, [0], [0]), layer.expect(tokens, 0, 2))
    layer.commit([0], [2])
    assert relative_error(layer.state, layer.exact_state) < 2**-8


def _probe_pools(backend, slots, size=32):
    pool = torch.zeros(slots, 1, size, size, device=backend.device)
    records = DraftRecords.allocate(4, pool)
    return {"state_pool": pool, "state_indices": int32(backend, *range(slots)), "records": records}


def test_a_step_without_drafts_sees_the_accepted_tokens(backend):
    pools = _probe_pools(backend, 4)
    drafts = probe(backend, [2, 4, 6, 8] * 4, size=32)
    kda_verify(**drafts, **pools, num_accepted=int32(backend, 0, 0, 0, 0))
    kda_commit(**pools, num_accepted=int32(backend, 1, 2, 3, 4))
    del pools["records"]
    kda_decode(**probe(backend, [10] * 4, size=32), **pools)
    expected = [5.5, 6.25, 7.125, 8.0625]
    assert pools["state_pool"][:, 0, 0, 0].tolist() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("folded", [False, True], ids=["flushed", "folded"])
def test_a_discarded_step_leaves_its_state_as_it_was(backend, folded):
    pools = _probe_pools(backend, 2)
    pool = pools["state_pool"]
    before = pool[1].normal_().clone()
    drafts = probe(backend, [2, 4, 6, 8] * 2, size=32)
    kda_verify(**drafts, **pools, num_accepted=int32(backend, 0, 0))
    if folded:
        kda_verify(**drafts, **pools, num_accepted=int32(backend, 2, 0))
    else:
        kda_commit(**pools, num_accepted=int32(backend, 2, 0))
    assert pool[0, 0, 0, 0].item() == pytest.approx(2.5, rel=1e-5)
    assert torch.equal(pool[1], before)


@pytest.mark.parametrize(("bound", "expected"), [(-5.0, 0.08208), (None, 0.5)])
def test_the_bound_selects_a_gate_and_is_not_a_clamp(backend, bound, expected):
    pools = _probe_pools(backend, 1)
    pool = pools["state_pool"].fill_(1)
    call = probe(backend, [0], size=32, beta=0.0) | {"use_gate_in_kernel": True}
    gate = {"A_log": pool.new_zeros(1), "lower_bound": bound}
    kda_verify(**call, **pools, **gate, num_accepted=int32(backend, 0))
    kda_commit(**pools, num_accepted=int32(backend, 1))
    assert pool[0, 0, 0, 0].item() == pytest.approx(expected, abs=1e-5)


def test_bad_arguments_change_nothing(backend):
    layer = Speculating(Form(), backend, capacity=2)
    for tokens in 1, 3, 6:
        with pytest.raises(ValueError, match=f"capacity of 2; got {tokens} tokens for 2 requests"):
            layer.verify(layer.tokens(tokens), [0, 1], [1, 1])
    with pytest.raises(ValueError, match="num_accepted must have shape"):
        layer.verify(layer.tokens(2), [0, 1], [1])
    with pytest.raises(ValueError, match="1 to 8 tokens, got 9"):
        DraftRecords.allocate(9, layer.state)
    layer.records = DraftRecords.allocate(2, layer.state)
    with pytest.raises(ValueError, match="must be given together"):
        layer.commit([0], [1])
    layer.records = DraftRecords.allocate(2, layer.state[:4], layer.windows[:4])
    with pytest.raises(ValueError, match=r"records\.steps must have shape"):
        layer.commit([0], [1])
    layer.assert_pools()
