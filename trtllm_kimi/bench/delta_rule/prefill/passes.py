"""The two passes over memory around `kda_prefill`: the convolution and the gated norm."""

import functools
from typing import Any

import torch

from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Call, Case, Comparison, Contender
from trtllm_kimi.bench.delta_rule.prefill.problem import Shape
from trtllm_kimi.ops.delta_rule.conv import causal_conv_prefill
from trtllm_kimi.ops.delta_rule.norm import gated_rms_norm
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier

_SHAPES = (
    Shape(12, (2048,)),
    Shape(12, (8192,)),
    Shape(12, (64,) * 128),
    Shape(96, (8192,)),
    Shape(96, (1300, 547, 2048, 963, 271, 3063)),
)
Keywords = dict[str, Any]


def benchmarks() -> list[Benchmark]:
    """Return the suite's tables."""
    convs = [_case(shape, _conv_inputs, causal_conv_prefill, 6) for shape in _SHAPES]
    norms = [_case(s, _norm_inputs, gated_rms_norm, 3) for s in _SHAPES if len(s.lengths) == 1]
    return [
        Comparison("conv", "Causal convolution, prefill", convs, _ours(causal_conv_prefill), 0.005),
        Comparison("norm", "Gated RMSNorm, prefill", norms, _ours(gated_rms_norm), 0.005),
    ]


def _case(shape: Shape, make: Any, op: Any, vectors_moved: int) -> Case:
    def expected(keywords: Keywords) -> list[torch.Tensor]:
        wide = {name: keywords[name].float() for name in keywords.keys() & {"x", "conv_pool"}}
        with force_tier(Tier.REFERENCE):
            return [op(**keywords | wide)]

    size = 2 * vectors_moved * shape.head_size * shape.heads * sum(shape.lengths)
    return Case(str(shape), functools.partial(make, shape), expected, size)


def _ours(op: Any) -> list[Contender]:
    def prepare(keywords: Keywords) -> Call:
        return lambda: [op(**keywords)]

    return [Contender("triton", prepare, Tier.TRITON)]


def _projection(shape: Shape, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the q, k, v part and the output gate of one merged projection."""
    torch.manual_seed(0)
    width = shape.heads * shape.head_size
    packed = torch.randn(sum(shape.lengths), 4 * width + 256, dtype=torch.bfloat16, device=device)
    return packed[:, : 3 * width], packed[:, 3 * width : 4 * width].unflatten(1, (shape.heads, -1))


def _conv_inputs(shape: Shape, device: torch.device) -> Keywords:
    x, _ = _projection(shape, device)
    rows, channels = len(shape.lengths), x.shape[1]
    bounds = torch.tensor([0, *shape.lengths], device=device).cumsum(0, dtype=torch.int32)
    return {
        "x": x,
        "weight": torch.randn(channels, 4, device=device),
        "conv_pool": torch.randn(rows, channels, 3, dtype=x.dtype, device=device),
        "state_indices": torch.arange(rows, dtype=torch.int32, device=device),
        "cu_seqlens": bounds,
        "has_initial_states": torch.ones(rows, dtype=torch.bool, device=device),
    }


def _norm_inputs(shape: Shape, device: torch.device) -> Keywords:
    _, gate = _projection(shape, device)
    x = torch.randn(gate.shape, dtype=gate.dtype, device=device)
    return {"x": x, "gate": gate, "weight": torch.randn(shape.head_size, device=device)}
