"""`kda_verify` and `kda_commit`. The reference tier is the sequential version."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from tests.conftest import HAS_GPU
from tests.generation import BARE, GDN, K3, OUTPUT_LIMIT, STATE_LIMIT, TP8, Form, Layer, Speculating
from tests.numerics import relative_error, same_bits
from tests.prefill_cases import FLAGS
from tests.properties import seeded
from trtllm_kimi.ops.delta_rule.step import DraftRecords, kda_decode
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier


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
        pytest.param(TP8, id="k3", marks=pytest.mark.gpu),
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


def test_inputs_that_the_caller_has_activated(backend):
    layer = Speculating(
        Form(conv=False, norm=False), dataclasses.replace(backend, dtype=torch.float32)
    )
    tokens = layer.tokens(3)
    call = layer.arguments(tokens, [1])
    activated = {
        **{name: F.normalize(call[name], dim=-1) for name in "qk"},
        "g": -5 * (layer.A_log.exp()[:, None] * (call["g"] + layer.dt_bias.view(2, -1))).sigmoid(),
        "beta": call["beta"].sigmoid(),
        **dict.fromkeys(FLAGS, False),
    }
    layer.assert_output(layer.verify_and_keep(tokens, [1], **activated), layer.expect(tokens, 1))
    layer.assert_pools()


@st.composite
def steps(draw):
    """Draw the tokens to verify, or 0 to decode, and how many each slot keeps. -1 is padding."""
    count = draw(st.integers(0, 8 if HAS_GPU else 3))
    slots = draw(st.lists(st.integers(-1, 3), min_size=1, max_size=4, unique=True))
    return count, {slot: draw(st.integers(0, count)) for slot in slots}


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(TP8 if HAS_GPU else Form(1, 1), id="kda"),
        pytest.param(GDN, id="gdn", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.emulated
@seeded(quick=4, on_gpu=20)
@given(st.lists(steps(), min_size=2, max_size=8 if HAS_GPU else 3))
def test_any_rollbacks_give_the_token_loops_result(tuned_backend, form, schedule):
    """Slot 3 holds a request gone to NaN, which must not reach the others."""
    layer = Speculating(form, tuned_backend, slots=4)
    pending = dict.fromkeys(range(-1, 4), 0)
    for count, kept in schedule:
        slots, before = list(kept), [pool.clone() for pool in layer.pools]
        tokens, accepted = layer.tokens(len(slots) * max(count, 1)), [pending[s] for s in slots]
        rows = dict(zip(slots, tokens.chunk(len(slots)), strict=True))
        if 3 in rows:
            rows[3].fill_(math.nan)
        if count:
            out = layer.verify(tokens, slots, accepted)
        else:
            layer.commit(slots, accepted)
            out = layer.decode(tokens, slots)
        pending |= kept
        for slot, got in zip(slots, out.chunk(len(slots)), strict=True):
            if slot == -1:
                assert not got.any()
            elif slot != 3:
                layer.assert_output(got, layer.expect(rows[slot], slot, kept[slot] if count else 1))
        for slot in set(range(4)).difference(slots):
            assert all(
                same_bits(a[slot], b[slot]) for a, b in zip(layer.pools, before, strict=True)
            )
    layer.commit([0, 1, 2], [pending[slot] for slot in range(3)])
    assert relative_error(layer.state[:3], layer.exact_state[:3]) < STATE_LIMIT
    assert torch.equal(layer.windows[:3].double(), layer.exact_windows[:3])


def test_bad_arguments_change_nothing(backend):
    layer = Speculating(Form(), backend, capacity=2)
    for tokens in 1, 3, 6:
        with pytest.raises(ValueError, match=f"capacity of 2; got {tokens} tokens for 2 requests"):
            layer.verify(layer.tokens(tokens), [0, 1], [1, 1])
    with pytest.raises(ValueError, match="num_accepted must have shape"):
        layer.verify(layer.tokens(2), [0, 1], [1])
    with pytest.raises(ValueError, match="1 to 16 tokens, got 17"):
        DraftRecords.allocate(17, layer.state)
    layer.records = DraftRecords.allocate(2, layer.state)
    with pytest.raises(ValueError, match="must be given together"):
        layer.commit([0], [1])
    layer.records = DraftRecords.allocate(2, layer.state[:4], layer.windows[:4])
    with pytest.raises(ValueError, match=r"records\.steps must have shape"):
        layer.commit([0], [1])
    layer.assert_pools()
