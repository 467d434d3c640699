"""Kinds of fault reported in other decode and verify kernels, each with its right value."""

import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F

from tests.conftest import HAS_GPU
from tests.generation import GDN, K3, ROUTES, STATE_LIMIT, STEPS, TP8, Form, Probe, Speculating
from tests.layouts import far_apart
from tests.numerics import relative_error, same_bits
from trtllm_kimi.ops.delta_rule.step import DraftRecords
from trtllm_kimi.ops.runtime.tiers import force_tier

pytestmark = pytest.mark.emulated

FORMS = {
    "fused": K3,
    "bare": dataclasses.replace(K3, conv=False, norm=False),
    "gdn": dataclasses.replace(GDN, heads=2, key_heads=1),
}


def sized(form, backend):
    """The interpreter's time goes by the tile, so it gets small heads."""
    return dataclasses.replace(form, key_size=32, value_size=32) if backend.interpreted else form


@pytest.fixture(params=FORMS)
def make_probe(request, tuned_backend):
    if tuned_backend.interpreted and request.param != "fused":
        pytest.skip("too slow for Triton's interpreter")
    form = sized(FORMS[request.param], tuned_backend)

    def make(bound=form.lower_bound, **options):
        return Probe(dataclasses.replace(form, lower_bound=bound), tuned_backend, **options)

    return make


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


def trace(probe, route, xs, beta=0.0):
    """Feed slot 0 in steps as long as the route takes, and return s after each."""
    values = []
    for tokens in probe.tokens_of(xs, beta).split(1 if route is Probe.decode else 8):
        assert route(probe, tokens, [0]).isfinite().all()
        values.append(probe.s())
    return values


def near(value):
    return pytest.approx(value, rel=1e-5, abs=1e-5)


def short_and_long(short, long):
    return pytest.mark.parametrize("tokens", [short, pytest.param(long, marks=pytest.mark.gpu)])


@short_and_long(2, 64)
def test_huge_decay_forgets_everything_and_stays_finite(make_probe, route, tokens):
    probe = make_probe(bound=None)
    probe.set_log_decay(-2048.0)
    values = trace(probe, route, [2] * tokens)
    assert values == near([1] * len(values))


@short_and_long(3, 64)
def test_decay_at_the_bound(make_probe, route, tokens):
    probe = make_probe()
    probe.set_log_decay(-5.0)
    assert trace(probe, route, [2] * tokens)[-1] == near(1.00338)


@short_and_long(1, 32)
def test_slow_decay_survives_after_huge_decay(make_probe, route, tokens):
    probe = make_probe(bound=None)
    for g, beta in (-2048.0, 0.0), (-(2**-9), -30.0):
        probe.set_log_decay(g)
        trace(probe, route, [2] * tokens, beta)
    assert probe.s() == near(math.exp(-tokens / 512))  # 0.9394 after 32


@pytest.mark.parametrize(("bound", "s"), [(-5.0, 0.08208), (None, 0.5)])
def test_bound_selects_a_formula_and_is_no_clamp(make_probe, route, bound, s):
    probe = make_probe(bound, start=1.0)
    probe.dt_bias.zero_()
    assert trace(probe, route, [2], beta=-30.0) == near([s])


@short_and_long(2, 4096)
def test_slow_channels_still_forget(make_probe, route, tokens):
    probe = make_probe(start=1.0)
    probe.set_log_decay(-(2**-14))
    expected = math.exp(-tokens * 2**-14)  # 0.7788 after 4,096
    assert trace(probe, route, [2] * tokens, beta=-30.0)[-1] == near(expected)


@pytest.mark.gpu
def test_slow_channels_stick_in_a_bf16_pool(tuned_backend, route):
    probe = Probe(K3, tuned_backend, start=1.0, state_dtype=torch.bfloat16)
    probe.set_log_decay(-(2**-14))
    assert set(trace(probe, route, [2] * 64, beta=-30.0)) == {1}


def test_state_keeps_the_pools_precision(make_probe, route):
    assert trace(make_probe(start=1 + 2**-12), route, [2], beta=-30.0) == [1 + 2**-12]


@pytest.mark.parametrize(("slots", "real"), [([-1, 3], 3), ([0, -1], 0)])
def test_padding_does_not_wrap_and_slot_zero_is_real(make_probe, route, slots, real):
    probe = make_probe(start=4.0)
    before = [pool.clone() for pool in probe.pools]
    route(probe, probe.tokens_of([2, 2]), slots)
    assert probe.s(real) == near(3)
    others = [slot for slot in range(5) if slot != real]
    assert all(same_bits(a[others], b[others]) for a, b in zip(probe.pools, before, strict=True))


@pytest.mark.parametrize("flushed", [True, False], ids=["commit and decode", "verify one token"])
def test_a_step_without_drafts_sees_the_accepted_tokens(make_probe, flushed):
    probe, slots, kept = make_probe(), [0, 1, 2, 3], [1, 2, 3, 4]
    probe.verify(probe.tokens_of([2, 4, 6, 8] * 4), slots, [0] * 4)
    tokens = probe.tokens_of([10] * 4)
    if flushed:
        probe.commit(slots, kept)
        probe.decode(tokens, slots)
    else:
        probe.verify(tokens, slots, kept)
        probe.commit(slots, [1] * 4)
    assert list(map(probe.s, slots)) == near([5.5, 6.25, 7.125, 8.0625])
    if probe.form.conv:
        windows = [[0, 2, 10], [2, 4, 10], [4, 6, 10], [6, 8, 10]]
        assert list(map(probe.latest_xs, slots)) == windows


@pytest.mark.parametrize("flushed", [True, False], ids=["commit", "next verify"])
def test_a_discarded_step_leaves_its_slot_as_it_was(make_probe, flushed):
    probe = make_probe()
    state, window = probe.state[1].normal_().clone(), probe.windows[1].normal_().clone()
    drafts = probe.tokens_of([2, 4, 6, 8] * 2)
    probe.verify(drafts, [0, 1], [0, 0])
    if flushed:
        probe.commit([0, 1], [2, 0])
    else:
        probe.verify(drafts, [0, 1], [2, 0])
    assert probe.s(0) == near(2.5)
    assert not probe.form.conv or probe.latest_xs(0) == [0, 2, 4]
    assert same_bits(probe.state[1], state) and same_bits(probe.windows[1], window)


def test_a_one_token_prompt_in_a_recycled_slot(make_probe, route):
    probe = make_probe(start=4.0)
    probe.state[2] = probe.windows[2] = math.nan
    probe.reset([2])
    route(probe, probe.tokens_of([2, 2, 2]), [2, 0, 1])
    assert list(map(probe.s, [2, 0, 1])) == near([1, 3, 3])
    assert probe.state[2].count_nonzero() == probe.form.heads
    assert not probe.form.conv or probe.latest_xs(2) == [0, 0, 2]


@pytest.mark.parametrize("heads", [6, 12] if HAS_GPU else [3])
def test_beta_and_slots_need_no_alignment(tuned_backend, route, heads):
    form = TP8 if heads == 12 else Form(heads, heads)
    strided, compact = (Speculating(form, tuned_backend) for _ in range(2))
    tokens = strided.tokens(2)
    call = strided.arguments(tokens, [2, 1])
    copies = {name: call[name].clone() for name in ("q", "k", "v", "g", "beta", "output_gate")}
    expected = route(compact, tokens, call["state_indices"].clone(), **copies)
    got = route(strided, tokens, call["state_indices"], beta=F.pad(call["beta"], (1, 0))[:, 1:])
    assert torch.equal(got, expected) and all(map(same_bits, strided.pools, compact.pools))


def test_rows_beyond_32_bit_offsets(tuned_backend):
    """Three tokens, their outputs, and three slots of every pool, each 2^31 bytes apart."""
    wide, compact = (Speculating(sized(K3, tuned_backend), tuned_backend, slots=3) for _ in "ab")
    tokens, slots = compact.tokens(3), [1, 2, 0]
    spread, outputs, wide.state, wide.windows, *records = far_apart(tokens, tokens, *wide.pools)
    wide.records = DraftRecords(*records)
    for step in (*STEPS.values(), Speculating.norm):
        expected = step(compact, tokens, slots)
        out = outputs[:, : expected[0].numel()].view(expected.shape).fill_(math.nan)
        assert torch.equal(step(wide, spread, slots, out=out), expected), step.__name__
        assert all(map(same_bits, wide.pools, compact.pools)), step.__name__
    for layer in wide, compact:
        layer.reset([2])
    assert all(map(same_bits, wide.pools, compact.pools)) and not wide.state[2].any()


@pytest.mark.parametrize("bound", [-5.0, None])
def test_a_nan_gate_reaches_its_own_request_and_no_other(tuned_backend, route, bound):
    form = dataclasses.replace(sized(K3, tuned_backend), lower_bound=bound)
    layer = Speculating(form, tuned_backend)
    tokens = layer.tokens(2)
    layer.arguments(tokens, [])["g"][0, 0, 5] = math.nan
    got = route(layer, tokens, [0, 1])
    assert got[0].isnan().all() and layer.state[0].isnan().any()
    layer.assert_output(got[1:], layer.expect(tokens[1:], 1))
    assert relative_error(layer.state[1:], layer.exact_state[1:]) < STATE_LIMIT


@pytest.mark.filterwarnings("ignore:overflow encountered")  # in Triton's interpreter
@pytest.mark.parametrize("A_log", [-100.0, 100.0])
@pytest.mark.parametrize("bound", [-5.0, None])
def test_a_rate_beyond_float32(tuned_backend, route, bound, A_log):
    form = dataclasses.replace(sized(K3, tuned_backend), lower_bound=bound)
    layer = Speculating(form, tuned_backend)
    tokens = layer.tokens(1)
    layer.A_log.fill_(A_log)
    # Neither gate may multiply infinity by zero.
    layer.dt_bias[:2] = 0
    layer.arguments(tokens, [])["g"][0, 0, :2] = tokens.new_tensor([0, -200])
    layer.assert_output(route(layer, tokens, [0]), layer.expect(tokens, 0))
    layer.assert_pools()


def test_a_float32_state_beyond_the_range_of_fp16_activations(backend, route):
    layer = Speculating(Form(norm=False), dataclasses.replace(backend, dtype=torch.float16))
    layer.exact_state.copy_(layer.state.mul_(3e4))
    tokens = layer.tokens(1)
    layer.assert_output(route(layer, tokens, [0]), layer.expect(tokens, 0))
    layer.assert_pools()


@pytest.mark.parametrize(("key_size", "value_size"), [(2, 2), (24, 10), (96, 96)])
def test_any_head_size_has_a_tier(backend, route, key_size, value_size):
    layer = Speculating(Form(key_size=key_size, value_size=value_size), backend)
    tokens = layer.tokens(1)
    with force_tier(None):
        layer.assert_output(route(layer, tokens, [3]), layer.expect(tokens, 3))
    layer.assert_pools()
