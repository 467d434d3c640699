"""An output may be one of some inputs, or interleave with any. Other shared memory is refused."""

import itertools

import pytest
import torch

from tests.numerics import same_bits
from tests.op_calls import tensors_of, valid_calls
from tests.prefill_cases import make_case, run
from trtllm_kimi.ops import KdaPrefillPlan, kda_decode, kda_prefill, kda_verify, mla_decode
from trtllm_kimi.ops.delta_rule.conv import causal_conv_decode, causal_conv_prefill
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.mla.context import mla_context
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.tiers import Tier

STEP_INPUTS = ("q", "k", "v", "g", "beta", "output_gate", "state_pool", "conv_pool")
READ = {
    kda_prefill: STEP_INPUTS,
    kda_decode: STEP_INPUTS,
    kda_verify: STEP_INPUTS,
    causal_conv_prefill: ("x", "conv_pool"),
    causal_conv_decode: ("x", "conv_pool"),
    gated_rms_norm: ("x", "gate"),
    mla_context: ("q", "kv_cache"),
    mla_decode: ("q", "kv_cache", "workspace"),
}
IN_PLACE = {
    kda_prefill: ("g", "output_gate"),
    kda_decode: ("v", "output_gate"),
    kda_verify: ("v", "output_gate"),
    gated_rms_norm: ("x", "gate"),
}


def name_of(op):
    return op.__name__


def test_check_agrees_with_a_list_of_the_elements():
    addresses = torch.arange(32)
    layouts = itertools.product((0, 1, 3), (1, 2), (0, 2, 3, 5), range(0, 7, 2))
    views = [addresses.as_strided((n, width), (pitch, 1), at) for n, width, pitch, at in layouts]
    for a, b in itertools.product(views, repeat=2):
        if set(a.flatten().tolist()) & set(b.flatten().tolist()):
            with pytest.raises(ValueError, match="out shares memory with x"):
                check_apart(a, ["x"], [b])
        else:
            check_apart(a, ["x"], [b])


def sharing_memory(call, name):
    """Return the call with `out` starting 8 bytes into a copy of the argument."""
    x, out = call[name], call["out"]
    memory = torch.zeros(x.nbytes + out.nbytes + 8, dtype=torch.uint8, device=x.device)
    return call | {
        name: memory[: x.nbytes].view(x.dtype).view(x.shape).copy_(x),
        "out": memory[8 : 8 + out.nbytes].view(out.dtype).view(out.shape),
    }


@pytest.mark.parametrize("op", READ, ids=name_of)
def test_output_that_partly_covers_an_argument_is_refused(op):
    call = valid_calls()[op]
    for name in READ[op]:
        bad_call = sharing_memory(call, name)
        before = {key: x.clone() for key, x in tensors_of(bad_call).items()}
        with pytest.raises(ValueError, match=f"out shares memory with {name},"):
            op(**bad_call)
        assert all(same_bits(x, before[key]) for key, x in tensors_of(bad_call).items())


@pytest.mark.parametrize("op", [kda_decode, kda_verify], ids=name_of)
@pytest.mark.parametrize("name", "qkg")
def test_step_cannot_overwrite_what_several_programs_read(op, name):
    call = valid_calls()[op]
    with pytest.raises(ValueError, match=f"{name}, on which the op cannot run in place"):
        op(**call | {"out": call[name]})


@pytest.mark.parametrize("name", "qkv")
def test_prefill_overwrites_q_k_or_v_only_without_a_convolution(name):
    call = valid_calls()[kda_prefill]
    with pytest.raises(ValueError, match=f"{name}, on which the op cannot run in place"):
        kda_prefill(**call | {"out": call[name]})
    bare = {"conv_weight": None, "conv_pool": None}
    expected = kda_prefill(**valid_calls()[kda_prefill] | bare)
    assert same_bits(kda_prefill(**call | bare | {"out": call[name]}), expected)


@pytest.mark.parametrize(("op", "name"), [(causal_conv_decode, "x"), (kda_decode, "q")])
def test_compiled_call_cannot_run_in_place_either(op, name):
    call = valid_calls(size=4)[op]
    with pytest.raises(ValueError, match=f"{name}, on which the op cannot run in place"):
        torch.compile(lambda: op(**call | {"out": call[name]}), backend="aot_eager")()


def test_remembered_launch_checks_its_output_too(hopper_device):
    call = valid_calls(hopper_device, torch.bfloat16)[kda_prefill]
    call["plan"] = KdaPrefillPlan.build([3, 4], hopper_device)
    kda_prefill(**call)
    with pytest.raises(ValueError, match="out shares memory with v"):
        kda_prefill(**sharing_memory(call, "v"))


@pytest.mark.emulated
@pytest.mark.parametrize("op", IN_PLACE, ids=name_of)
def test_in_place_call_gives_the_same_bits(tuned_backend, op):
    if op is gated_rms_norm and tuned_backend.tier is Tier.HOPPER:
        pytest.skip("it has no tuned kernel")
    call = valid_calls(tuned_backend.device, tuned_backend.dtype)[op]
    expected = op(**call)
    for name in IN_PLACE[op]:
        again = valid_calls(tuned_backend.device, tuned_backend.dtype)[op]
        # Another view of the same memory, as slicing a projection twice gives.
        assert same_bits(op(**again | {"out": again[name][:]}), expected), name
        # Windows and records hold raw inputs, which must be taken before they are overwritten.
        for key, x in tensors_of(call).items():
            assert key in (name, "out") or same_bits(tensors_of(again)[key], x), (name, key)


@pytest.mark.gpu
@pytest.mark.parametrize("name", "qkvg")
def test_long_prefill_runs_in_place_while_its_pieces_run_side_by_side(tuned_backend, name):
    if tuned_backend.tier is Tier.REFERENCE:
        pytest.skip("nothing runs side by side")
    case = make_case(tuned_backend, [4099, 70, 5], heads=2)
    expected, pool = run(case)
    assert same_bits(kda_prefill(**case, out=case[name]), expected)
    assert same_bits(case["state_pool"], pool)
