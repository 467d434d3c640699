"""A remembered launch is made only for calls that the checks would treat alike."""

import dataclasses
import gc
import weakref
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch

from tests.numerics import same_bits
from tests.op_calls import tensors_of, valid_calls
from trtllm_kimi.ops.runtime import Cuda, Reference, call_counts, dispatch, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import check_float
from trtllm_kimi.ops.runtime.cuda import F32, POINTER, SM90, Kernel, Scratch, Source, Struct
from trtllm_kimi.ops.runtime.tuning import Rule, Table

CODE = """
#include <ptx.cuh>
struct Params { const float *x, *bias; float* out; float scale; };
KERNEL(32, 1) affine(PARAMS(Params) p) {
  p.out[threadIdx.x] = p.x[threadIdx.x] * p.scale + (p.bias ? p.bias[threadIdx.x] : 0.f);
}
"""
PARAMS = Struct({"x bias out": POINTER, "scale": F32})
SIGN = Table(Rule(1, "a choice that shows in the result"))
checked, kernels = [], []


@dataclasses.dataclass
class Weights:
    rows: torch.Tensor
    row: int


class Call(NamedTuple):
    x: torch.Tensor
    weights: Weights
    scale: float
    out: torch.Tensor


def launches(call):
    """Scale into scratch, then add a row of the weights, which is a view of an argument."""
    where, between = (call.x.device, (1, 1, 1)), Scratch(256) + 128
    bias, sign = call.weights.rows[call.weights.row], SIGN.choose()
    return [
        kernels[-1].bind(*where, x=call.x, bias=None, out=between, scale=call.scale),
        kernels[-1].bind(*where, x=between, bias=bias, out=call.out, scale=sign),
    ]


@op(
    Cuda("hopper", SM90, launches, lambda call: "misaligned" if call.x.data_ptr() % 16 else None),
    Reference(print),
    writes=("out",),
    returns="out",
)
def affine(x: torch.Tensor, weights, scale: float, *, out: torch.Tensor | None = None) -> Call:
    checked.append(None)
    out = x.new_empty(32) if out is None else out
    check_apart(out, ("x",), (x,), in_place=("x",))
    return Call(x.contiguous(), weights, check_float("scale", scale), out)


@pytest.fixture(scope="module", autouse=True)
def kernel(tmp_path_factory):
    (path := tmp_path_factory.mktemp("memo") / "affine.cu").write_text(CODE)
    kernels.append(Kernel(Source(path, SM90, {"affine": PARAMS}), "affine", 32))


@pytest.fixture
def draw(hopper_device):
    checked.clear()
    return lambda *shape: torch.randint(-9, 9, shape, device=hopper_device).float()


def test_later_calls_skip_the_checks_and_use_their_own_tensors(draw):
    before = call_counts().get("affine", {}).get("hopper", 0)
    calls = [(draw(32), Weights(draw(3, 32), 2), 2.0) for _ in range(3)]
    results = [affine(*call) for call in calls]
    assert len(checked) == 1
    assert call_counts()["affine"] == {"hopper": before + 3}
    for (x, weights, _), result in zip(calls, results, strict=True):
        assert torch.equal(result, 2 * x + weights.rows[2])


def test_scalars_at_any_depth_and_overrides_take_effect(draw):
    x, rows = draw(32), draw(3, 32)
    for scale, row in ((2.0, 0), (3.0, 0), (3.0, 1), (np.float32(4), 1), (np.float32(5), 1)):
        assert torch.equal(affine(x, Weights(rows, row), scale), float(scale) * x + rows[row])
    with SIGN.override(-1):
        assert torch.equal(affine(x, Weights(rows, 0), 2.0), rows[0] - 2 * x)
    assert torch.equal(affine(x, Weights(rows, 0), 2.0), rows[0] + 2 * x)


def test_values_that_the_checks_copied_are_copied_again(draw):
    weights, scale = Weights(draw(1, 32), 0), torch.ones(())
    for _ in range(2):
        x, strided = draw(32), draw(32, 2)[:, 0]
        assert torch.equal(affine(x, weights, scale.add_(1)), scale.item() * x + weights.rows[0])
        assert torch.equal(affine(strided, weights, 1.0), strided + weights.rows[0])


def test_running_in_place_is_not_mistaken_for_running_apart_or_overlapping(draw):
    weights, both = Weights(0 * draw(1, 32), 0), draw(64)
    x, expected = both[:32], 4 * both[:32]
    assert all(affine(x, weights, scale, out=x) is x for scale in (1.0, 1.0, 2.0))
    assert len(checked) == 2
    out = affine(x, weights, 2.0, out=both[32:])
    assert torch.equal(out, expected) and torch.equal(2 * x, expected)
    with pytest.raises(ValueError, match="shares memory"):
        affine(x, weights, 2.0, out=both[4:36])
    with pytest.raises(ValueError, match="misaligned"):
        affine(both[1:33], weights, 2.0, out=draw(32))


def test_no_tensor_is_kept(draw):
    x, weights = draw(32), Weights(draw(1, 32), 0)
    kept = [weakref.ref(each) for each in (x, weights.rows, affine(x, weights, 1.0))]
    del x, weights
    gc.collect()
    assert [each() for each in kept] == [None] * 3


def test_compiled_calls_use_their_own_tensors(draw):
    torch.compiler.reset()
    compiled = torch.compile(affine, fullgraph=True, backend="aot_eager")
    for _ in range(3):
        x, weights = draw(32), Weights(draw(2, 32), 1)
        assert torch.equal(compiled(x, weights, 2.0), 2 * x + weights.rows[1])


@pytest.mark.parametrize("function", valid_calls(size=4), ids=lambda function: function.__name__)
def test_every_tuned_op_is_remembered(hopper_device, function):
    first, second = (valid_calls(hopper_device, torch.bfloat16)[function] for _ in range(2))
    with mock.patch.object(dispatch, "_run_plainly") as plain:
        function(**first)
    if plain.called:
        pytest.skip("it has no CUDA kernel")
    with mock.patch.object(dispatch, "choose_kernel", side_effect=AssertionError("not remembered")):
        function(**second)
    for name, tensor in tensors_of(second).items():
        assert name == "workspace" or same_bits(tensor, tensors_of(first)[name]), name
