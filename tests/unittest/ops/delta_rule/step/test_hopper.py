"""What only the Hopper tier of decode and verify has: heads in parts, builds by dtype, refusals."""

import dataclasses
import re

import pytest
import torch
import torch.nn.functional as F

from tests.conftest import Backend
from tests.generation import GDN, K3, ROUTES, STATE_LIMIT, Layer, Speculating
from tests.numerics import relative_error
from tests.prefill_cases import FLAGS
from trtllm_kimi.ops.delta_rule.step import kda_decode, kda_verify
from trtllm_kimi.ops.delta_rule.step.hopper import launch
from trtllm_kimi.ops.delta_rule.step.tuning import HOPPER_PARTS
from trtllm_kimi.ops.runtime.cuda.compiler import compile_cubin
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier


@pytest.fixture(params=[1, 2, 4], ids="{}-parts".format)
def parts(request):
    with HOPPER_PARTS.override(request.param):
        yield


@pytest.mark.parametrize(
    "form",
    [
        K3,
        GDN,
        dataclasses.replace(GDN, heads=8, key_heads=1),
        dataclasses.replace(GDN, conv=False, norm=False),
    ],
    ids=["k3", "gdn", "group-of-8", "bare"],
)
def test_decode(hopper, parts, form):
    layer, slots = Layer(form, hopper), [3, 0]
    tokens = layer.tokens(2)
    got = kda_decode(**layer.arguments(tokens, slots))
    rows = zip(tokens.split(1), slots, strict=True)
    layer.assert_output(got, torch.cat([layer.expect(*row) for row in rows]))
    layer.assert_pools()


@pytest.mark.parametrize("form", [K3, GDN], ids=["k3", "gdn"])
def test_verify(hopper, parts, form):
    layer, pending = Speculating(form, hopper), 0
    for count, kept in (5, 4), (2, 1), (1, 0):
        tokens = layer.tokens(count)
        got = layer.verify(tokens, [2], [pending])
        layer.assert_pools()
        layer.assert_output(got, layer.expect(tokens, 2, kept))
        pending = kept


@pytest.mark.parametrize(
    ("heads", "key_heads"),
    [
        (3, 1),
        (9, 1),
        *(pytest.param(*x, marks=pytest.mark.gpu) for x in [(48, 16), (14, 2), (32, 2)]),
    ],
)
def test_any_number_of_heads_may_share_a_key_head(hopper, heads, key_heads):
    layer = Speculating(dataclasses.replace(GDN, heads=heads, key_heads=key_heads), hopper, slots=2)
    tokens = layer.tokens(4)
    layer.assert_output(layer.decode(tokens[:1], [1]), layer.expect(tokens[:1], 1))
    layer.assert_output(layer.verify(tokens[1:3], [1], [0]), layer.expect(tokens[1:3], 1))
    layer.assert_output(layer.verify(tokens[3:], [1], [2]), layer.expect(tokens[3:], 1, 0))
    layer.assert_pools()


@pytest.mark.parametrize(
    "route", [ROUTES["decode"], pytest.param(ROUTES["verify"], marks=pytest.mark.gpu)], ids=ROUTES
)
@pytest.mark.parametrize("shift", [0, *(pytest.param(n, marks=pytest.mark.gpu) for n in (1, 2, 3))])
def test_gates_and_parameters_of_any_dtype_in_rows_of_any_alignment(hopper, route, shift):
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.float64] * 3
    layer = Speculating(K3, hopper)
    for name, dtype in zip(
        ("conv_weight", "A_log", "dt_bias", "norm_weight"), dtypes[shift:], strict=False
    ):
        setattr(layer, name, getattr(layer, name).to(dtype))
    tokens = F.pad(layer.tokens(2), (1, 1))[:, 1:-1]  # at an odd pitch, too
    call = layer.arguments(tokens, [])
    gates = zip(("g", "beta", "output_gate"), dtypes[shift + 1 :], strict=False)
    got = route(layer, tokens, [3, 0], **{name: call[name].to(dtype) for name, dtype in gates})
    layer.assert_output(got, torch.cat([layer.expect(tokens[:1], 3), layer.expect(tokens[1:], 0)]))
    layer.assert_pools()


@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
@pytest.mark.parametrize("flag", [*FLAGS, "dt_bias"])
def test_inputs_that_the_caller_has_prepared(hopper, route, flag):
    ours, theirs = (Speculating(K3, hopper) for _ in range(2))
    tokens = ours.tokens(1).abs().neg() / 8  # fit to be keys and log decays as they are
    changes = {flag: None if flag == "dt_bias" else False}
    got = route(ours, tokens, [1], **changes)
    with force_tier(Tier.REFERENCE):
        ours.assert_output(got, route(theirs, tokens, [1], **changes))
    assert relative_error(ours.state[1], theirs.state[1]) < STATE_LIMIT


@pytest.mark.parametrize(
    ("name", "spoil", "reason"),
    [
        ("state_pool", lambda x: x.double(), "float32 or bf16 pool"),
        ("state_pool", lambda x: x.as_strided(x.shape, x.stride(), 1), "16-byte aligned"),
    ],
)
def test_refusals_say_why(hopper, name, spoil, reason):
    layer = Layer(K3, hopper)
    call = layer.arguments(layer.tokens(1), [0])
    with pytest.raises(ValueError, match=reason):
        kda_decode(**call | {name: spoil(call[name])})


@pytest.mark.parametrize(
    ("capacity", "replay"), [(0, False), (4, False), (4, True), (8, True), (16, True)]
)
def test_builds_without_spills(capacity, replay):
    pytest.importorskip("cuda.bindings")
    layer = Speculating(
        K3, Backend(Tier.HOPPER, torch.device("cpu"), torch.bfloat16), capacity or 1
    )
    call = layer.arguments(layer.tokens(1), [0])
    accepted = call["state_indices"] if replay else None
    step, drafts = kda_verify.__wrapped__(**call, records=layer.records, num_accepted=accepted)
    kernel, *_ = launch.kernels(launch.variant_of(step, drafts if capacity else None)).steps
    _, log = compile_cubin(kernel.source, kernel.defines)
    assert set(re.findall(r"(\d+) bytes spill stores", log)) == {"0"}, log
