"""Each argument of each op, spoiled in each way, is named in an error, and nothing is written."""

import inspect
import math
import re

import pytest
import torch

from tests.numerics import same_bits
from tests.op_calls import tensors_of, valid_calls

OPS = {op.__name__: op for op in valid_calls(size=4)}
POOLS = {"state_pool", "conv_pool", "recurrent_states", "conv_states", "kv_cache"}
WRITTEN = {*POOLS, "out", "lse", "quant_q", "records.steps", "records.conv_inputs"}


def shorter(axis):
    return lambda x: x.narrow(axis, 0, x.shape[axis] - 1).contiguous() if axis < x.dim() else x


TENSOR_FAULTS = {
    "a string": lambda x: "tensor",
    "two more axes": lambda x: x[None, None],
    "no axes": lambda x: x.flatten()[0],
    **{f"short axis {axis}": shorter(axis) for axis in range(4)},
    "dtype": lambda x: torch.zeros(x.shape, dtype=torch.int8),
    "device": lambda x: x.to("meta"),
    "gaps": lambda x: x.new_zeros(*x.shape, 2)[..., 0],
    "expanded": lambda x: x[:1].expand_as(x),
}
NUMBER_FAULTS = {
    "text": lambda x: "much",
    "NaN": lambda x: math.nan,
    "beyond float32": lambda x: math.copysign(1e39, x),
    "two values": lambda x: torch.full((2,), x).numpy(),
    "sign": lambda x: -x,
}
OTHER_FAULTS = {"text": lambda x: "false", "a list": lambda x: [x]}

# What is still a valid call, as patterns of "op argument fault".
VALID = (
    r"(kda_\w+ scale|mla_decode bmm1_scale) sign",
    r"kda_commit conv_pool short axis 2",
    r"attention_residual blocks short axis 0",
    r"routed_experts (expert_(ids|weights) gaps|expert_map short axis 0)",
    r"\w+ conv_(pool|states) gaps",
    r"kda_(decode|verify|commit) (state|record)_indices gaps",
    r"\w+ (kv_cache short axis [01]|block_table short axis 1)",
    r"causal_conv_\w+ conv_pool short axis 0",
    r"reset_\w+ \w+_states short axis [123]",
    r"(quantize_rows x (short axis \d|device)|fp8_linear x short axis 0)",
    r"mla_decode (q gaps|bmm2_scale (two more axes|no axes|gaps))",
)
# Arguments that set a size or the device for the others. Which of two that disagree is wrong
# cannot be known, so the error may name the other one.
LEADS = (
    r"\w+ (q|x|hidden|latent|recurrent_states) (short axis \d|device)",
    r"kda_\w+ (v short axis [12]|state_pool short axis 0)",
    r"kda_commit (state_pool (short axis \d|device)|conv_pool short axis 1)",
    r"reset_\w+ recurrent_states two more axes",
    r"kda_\w+ records.steps short axis [02]",
    r"\w+ (state_indices|block_table|weight) short axis 0",
    r"\w+ (snapshot_positions|weight|conv_weight|expert_ids) short axis 1",
    r"mla_context (out|kv_b_weight) short axis 2",
    r"mla_\w+ (kv_cache short axis 2|norm_weight short axis 0)",
)


def faults_of(name, value):
    if not isinstance(value, torch.Tensor):
        return NUMBER_FAULTS if type(value) in (int, float) else OTHER_FAULTS
    # Rows that are only read may repeat.
    return {k: f for k, f in TENSOR_FAULTS.items() if k != "expanded" or name in WRITTEN}


def replaced(call, name, value):
    if name.startswith("records."):
        return call | {"records": call["records"]._replace(**{name[len("records.") :]: value})}
    return call | {name: value}


def is_among(patterns, case):
    return any(re.fullmatch(pattern, case) for pattern in patterns)


@pytest.mark.parametrize("op_name", OPS)
def test_every_spoiled_argument_is_named_before_anything_is_written(op_name):
    op = OPS[op_name]
    call = valid_calls(size=4, snapshots=True)[op]
    # A plan has its own faults, in kda_prefill/test_bad_input.py.
    assert call.keys() == inspect.signature(op).parameters.keys() - {"plan"}
    op(**call)
    tensors, wrong = tensors_of(call), []
    for name, value in (call | tensors).items():
        for fault, spoil in faults_of(name, value).items():
            if (spoiled := spoil(value)) is value:
                continue
            case, bad_call = f"{op_name} {name} {fault}", replaced(call, name, spoiled)
            if is_among(VALID, case):
                op(**bad_call)
                continue
            before = {key: tensors[key].clone() for key in tensors.keys() & WRITTEN}
            try:
                op(**bad_call)
                wrong.append(f"{case}: accepted")
            except (ValueError, TypeError) as error:
                named = call | tensors if is_among(LEADS, case) else [name]
                if not re.search(rf"\b({'|'.join(named).replace('_', '[_ ]')})\b", str(error)):
                    wrong.append(f"{case}: {error}")
                assert all(same_bits(tensors[key], x) for key, x in before.items()), case
    assert wrong == []


@pytest.mark.parametrize("op_name", OPS)
def test_required_argument_may_not_be_none(op_name):
    op = OPS[op_name]
    call = valid_calls(size=4, snapshots=True)[op]
    for name, parameter in inspect.signature(op).parameters.items():
        if parameter.default is not None:
            with pytest.raises((ValueError, TypeError), match=name.replace("_", "[_ ]")):
                op(**call | {name: None})
