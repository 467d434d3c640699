from typing import NamedTuple

import pytest
import torch

from tests.numerics import same_bits
from tests.op_calls import tensors_of, valid_calls
from trtllm_kimi.ops import kda_decode, kda_prefill, mla_decode
from trtllm_kimi.ops.runtime import Reference
from trtllm_kimi.ops.runtime import op as declare


class Accumulation(NamedTuple):
    total: torch.Tensor
    x: torch.Tensor
    scale: float


def run(call):
    # Through NumPy and a branch on data, which no tracer could follow.
    if call.x.numpy().any():
        call.total.add_(call.x, alpha=call.scale)


@declare(Reference(run), writes=("total",))
def accumulate(total, x, scale) -> Accumulation:
    return Accumulation(total, x, scale)


def test_eager_call_bypasses_the_dispatcher():
    total = torch.ones(3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        accumulate(total, torch.ones(3), scale=2.0)
    assert total.tolist() == [3.0] * 3
    names = {event.name for event in profile.events()}
    assert "aten::add_" in names
    assert "trtllm_kimi::accumulate" not in names


def test_compiled_graph_holds_one_node_and_sees_its_write():
    targets = []

    def backend(graph, example_inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return torch._dynamo.lookup_backend("aot_eager")(graph, example_inputs)

    @torch.compile(backend=backend, fullgraph=True)
    def step(total, x):
        accumulate(total, x, 2.0)
        return total * 10

    total = torch.ones(3)
    assert step(total, torch.ones(3)).tolist() == [30.0] * 3
    assert total.tolist() == [3.0] * 3
    assert targets.count("trtllm_kimi.accumulate.default") == 1


@pytest.mark.parametrize("op", [kda_prefill, kda_decode])
def test_parameters_that_want_gradients_do_not_tie_the_pools_into_a_graph(op):
    call = valid_calls(size=4)[op]
    op(**call | {"A_log": torch.nn.Parameter(call["A_log"])})
    assert not any(x.requires_grad for x in tensors_of(call).values())
    assert torch.is_grad_enabled()


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("op", [kda_prefill, kda_decode])
def test_op_runs_on_its_tensors_gpu_whichever_is_current(op):
    first, second = (op(**valid_calls(f"cuda:{i}", torch.float16)[op]) for i in range(2))
    assert torch.equal(first.cpu(), second.cpu())


def test_references_ignore_the_callers_autocast():
    expected = mla_decode(**valid_calls(size=4)[mla_decode])
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(mla_decode(**valid_calls(size=4)[mla_decode]), expected)
        assert torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("op", valid_calls(size=4), ids=lambda op: op.__name__)
def test_every_op_gives_the_same_when_compiled(op):
    eager, compiled = (valid_calls(size=4, snapshots=True)[op] for _ in range(2))
    op(**eager)
    torch.compiler.reset()
    torch.compile(op, fullgraph=True, backend="aot_eager")(**compiled)
    for name, tensor in tensors_of(compiled).items():
        assert same_bits(tensor, tensors_of(eager)[name]), name
