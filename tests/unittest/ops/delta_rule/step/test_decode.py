"""`kda_decode`, bare and fused, against a float64 model."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from tests.generation import BARE, GDN, K3, Form, Layer
from tests.numerics import relative_error
from trtllm_kimi.ops.delta_rule.step import kda_decode
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

FORMS = {
    "k3": K3,
    "bare": BARE,
    "gdn": GDN,
    "bare-gdn": dataclasses.replace(GDN, conv=False, norm=False),
    "conv-only": Form(norm=False),
    "norm-only": Form(conv=False),
    "size-256": Form(heads=1, key_heads=1, key_size=256, value_size=256),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_matches_the_model(tuned_backend, form):
    layer, slots = Layer(form, tuned_backend), [3, 0]
    for _ in range(2):
        tokens = layer.tokens(2)
        got = kda_decode(**layer.arguments(tokens, slots))
        expected = [layer.expect(tokens[[row]], slot) for row, slot in enumerate(slots)]
        layer.assert_output(got, torch.cat(expected))
    layer.assert_pools()


@pytest.mark.parametrize(
    ("l2_norm", "gate", "sigmoid"), list(itertools.product([False, True], repeat=3))
)
def test_each_flag_takes_over_its_part_of_the_preamble(backend, l2_norm, gate, sigmoid):
    layer = Layer(Form(conv=False, norm=False), dataclasses.replace(backend, dtype=torch.float32))
    tokens = layer.tokens(1)
    call = layer.arguments(tokens, [1])
    if not l2_norm:
        call |= {name: F.normalize(call[name], dim=-1) for name in "qk"}
    if not gate:
        biased = call["g"] + layer.dt_bias.view(2, -1)
        call["g"] = -5 * torch.sigmoid(layer.A_log.exp()[:, None] * biased)
    if not sigmoid:
        call["beta"] = call["beta"].sigmoid()
    got = kda_decode(
        **call,
        use_qk_l2norm_in_kernel=l2_norm,
        use_gate_in_kernel=gate,
        use_beta_sigmoid_in_kernel=sigmoid,
    )
    layer.assert_output(got, layer.expect(tokens, 1))
    layer.assert_pools()


def test_bf16_pool_costs_one_rounding_a_step(tuned_backend):
    layer = Layer(Form(), tuned_backend, slots=1, state_dtype=torch.bfloat16)
    tokens = layer.tokens(1)
    layer.assert_output(kda_decode(**layer.arguments(tokens, [0])), layer.expect(tokens, 0))
    assert relative_error(layer.state, layer.exact_state) < 2**-8


@pytest.mark.parametrize("form", [GDN, BARE], ids=["fused", "bare"])
@pytest.mark.parametrize("slots", [[-1, 3], [0, -1], [5, 4], [-1, 2**32]])
@pytest.mark.emulated
def test_padding_touches_no_slot_and_gives_zeros(tuned_backend, form, slots):
    layer = Layer(form, tuned_backend)
    state, windows, tokens = layer.state.clone(), layer.windows.clone(), layer.tokens(2)
    call = layer.arguments(tokens, layer.indices(slots, torch.int64))
    out = kda_decode(**call, out=torch.full_like(call["v"], math.nan))
    for row, slot in enumerate(slots):
        if 0 <= slot < 5:
            layer.assert_output(out[[row]], layer.expect(tokens[[row]], slot))
        else:
            assert not out[row].any()
    others = [slot for slot in range(5) if slot not in slots]
    assert torch.equal(layer.state[others], state[others])
    assert torch.equal(layer.windows[others], windows[others])
    layer.assert_pools()


@pytest.mark.emulated
def test_rows_sharing_a_dummy_slot_leave_the_others_alone(tuned_backend):
    layer = Layer(Form(), tuned_backend)
    layer.state[4] = math.nan
    tokens = layer.tokens(3)
    got = kda_decode(**layer.arguments(tokens, [4, 1, 4]))
    layer.assert_output(got[[1]], layer.expect(tokens[[1]], 1))
    assert relative_error(layer.state[:4], layer.exact_state[:4]) < 1e-5


@pytest.mark.emulated
def test_empty_batch(tuned_backend):
    layer = Layer(Form(), tuned_backend)
    assert kda_decode(**layer.arguments(layer.tokens(0), [])).shape[:2] == (0, 2)
    layer.assert_pools()


def test_float64_is_exact(backend):
    layer = Layer(GDN, dataclasses.replace(backend, dtype=torch.float64), state_dtype=torch.float64)
    layer.exact_state, layer.exact_windows = layer.state.clone(), layer.windows.clone()
    tokens = layer.tokens(1)
    with force_tier(None):
        got = kda_decode(**layer.arguments(tokens, [2]))
    assert relative_error(got, layer.expect(tokens, 2)) < 1e-12


@pytest.mark.parametrize(
    ("form", "reason"), [(Form(width=3), "width 4"), (Form(key_size=48), "head sizes")]
)
def test_shapes_without_a_kernel_take_the_reference(backend, form, reason):
    layer = Layer(form, backend)
    tokens = layer.tokens(1)
    with force_tier(Tier.TRITON), pytest.raises(ValueError, match=reason):
        if backend.tier is Tier.REFERENCE:
            pytest.skip("the reference refuses nothing")
        kda_decode(**layer.arguments(tokens, [2]))
    with force_tier(None):
        layer.assert_output(kda_decode(**layer.arguments(tokens, [2])), layer.expect(tokens, 2))
    layer.assert_pools()


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("state_indices", lambda x: x[:1], "state_indices must have shape"),
        ("state_indices", lambda x: x.float(), "state_indices must have dtype"),
        ("state_pool", lambda x: x.mT, "state_pool must be contiguous"),
        ("conv_pool", lambda x: x[:4], "conv_pool has 4 slots"),
        ("conv_pool", lambda x: x.double(), "conv_pool must have dtype"),
        ("conv_pool", lambda x: None, "must be given together"),
        ("conv_weight", lambda x: x[1:], "conv weight must have shape"),
        ("norm_weight", lambda x: None, "must be given together"),
        ("output_gate", lambda x: x[:1], "output gate must have shape"),
        ("gate_activation", lambda x: "tanh", "'sigmoid' or 'silu'"),
    ],
)
def test_bad_arguments_change_nothing(backend, name, spoil, message):
    layer = Layer(Form(), backend)
    call = layer.arguments(layer.tokens(2), [0, 1])
    with pytest.raises(ValueError, match=message):
        kda_decode(**call | {name: spoil(call[name])})
    assert torch.equal(layer.state.double(), layer.exact_state)
    layer.assert_pools()


def test_torch_compile_holds_the_op(backend):
    layer = Layer(Form(), backend)
    tokens = layer.tokens(1)
    compiled = torch.compile(kda_decode, fullgraph=True, backend="aot_eager")
    layer.assert_output(compiled(**layer.arguments(tokens, [2])), layer.expect(tokens, 2))
    layer.assert_pools()
