"""Gated DeltaNet prefill at Qwen3-Next's sizes, beside flash-linear-attention."""

import functools

import torch

from trtllm_kimi.bench import peers
from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Call, Case, Comparison, Contender, each_tier
from trtllm_kimi.bench.delta_rule.prefill import problem as kda_problem
from trtllm_kimi.bench.delta_rule.prefill.contenders import fla_keywords, ours
from trtllm_kimi.bench.delta_rule.prefill.problem import KdaProblem, Shape

_HEADS, _KEY_HEADS = 32, 16


def benchmarks() -> list[Benchmark]:
    """Return the suite's table."""
    return [
        Comparison(
            "prefill",
            "GDN prefill, 16 key heads",
            [_case(Shape(_HEADS, lengths)) for lengths in ((8192,), (1024,) * 8)],
            [*each_tier(ours), Contender("FLA", _fla)],
            tolerance=0.02,
            ratios=[("hopper", "FLA"), ("triton", "FLA")],
        )
    ]


def _case(shape: Shape) -> Case:
    size = shape.head_size
    token = 2 * (2 * _KEY_HEADS * size + 2 * _HEADS * (size + 1))
    moved = sum(shape.lengths) * token + len(shape.lengths) * _HEADS * 2 * size * size * 4
    return Case(str(shape), functools.partial(_problem, shape), kda_problem.exact_results, moved)


def _problem(shape: Shape, device: torch.device) -> KdaProblem:
    """Cut a KDA problem down to grouped keys and one gate a head, from slow to fast."""
    problem = kda_problem.make_problem(shape, kda_problem.SOFTPLUS, device)
    q, k, _, g = problem.inputs[:4]
    inputs = problem.inputs._replace(
        q=q[:, :_KEY_HEADS].contiguous(),
        k=k[:, :_KEY_HEADS].contiguous(),
        g=g[..., 0].contiguous(),
        dt_bias=torch.linspace(-10, 2, _HEADS, device=device),
    )
    return problem._replace(inputs=inputs)


def _fla(problem: KdaProblem) -> Call:
    run, keywords = peers.fla("ops.gated_delta_rule").chunk_gated_delta_rule, fla_keywords(problem)
    del keywords["safe_gate"], keywords["lower_bound"]
    tokens = [tensor[None] for tensor in problem.inputs[:5]]
    return lambda: run(*tokens, **keywords)
