"""What only the Hopper tier of decode and verify has: heads cut into parts, and its refusals."""

import dataclasses

import pytest
import torch

from tests.generation import GDN, K3, Layer, Speculating
from trtllm_kimi.ops.delta_rule.step import kda_decode
from trtllm_kimi.ops.delta_rule.step.hopper import launch
from trtllm_kimi.ops.delta_rule.step.tuning import HOPPER_PARTS
from trtllm_kimi.ops.runtime.cuda.compiler import compile_cubin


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
    ("name", "spoil", "reason"),
    [
        ("beta", lambda x: x.float(), "bf16 activations"),
        ("dt_bias", lambda x: None, "raw inputs"),
        ("conv_weight", lambda x: x.bfloat16(), "float32 parameters"),
        ("state_pool", lambda x: x.as_strided(x.shape, x.stride(), 1), "16-byte aligned"),
    ],
)
def test_refusals_say_why(hopper, name, spoil, reason):
    layer = Layer(K3, hopper)
    call = layer.arguments(layer.tokens(1), [0])
    with pytest.raises(ValueError, match=reason):
        kda_decode(**call | {name: spoil(call[name])})


@pytest.mark.parametrize("capacity", [0, 4, 8])
def test_builds_without_spills(capacity):
    pytest.importorskip("cuda.bindings")
    kernel, *_ = launch.kernels(launch.Variant(True, True, capacity, False, 1))
    _, log = compile_cubin(kernel.source, kernel.defines)
    assert " 0 bytes spill stores" in log, log
