"""Gated DeltaNet prefill at Qwen3-Next's sizes, beside flash-linear-attention."""

import functools

import torch

from trtllm_kimi.bench import peers
from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Call, Case, Comparison, Contender, each_tier
from trtllm_kimi.bench.delta_rule.prefill import problem as kda_problem
from trtllm_kimi.bench.delta_rule.prefill.contenders import fla_keywords, ours
from trtllm_kimi.bench.delta_rule.prefill.problem import KdaProblem, Shape

# Key and value heads: the whole layer, and a rank of eight.
_HEADS = ((16, 32), (2, 8))
_LENGTHS = ((1024,) * 8, (8192,), (32768,), (512,))


def benchmarks() -> list[Benchmark]:
    """Return the suite's table."""
    return [
        Comparison(
            "prefill",
            "GDN prefill, by key / value heads",
            [_case(keys, Shape(heads, lengths)) for keys, heads in _HEADS for lengths in _LENGTHS],
            [*each_tier(ours), Contender("FLA", _fla)],
            tolerance=0.02,
            ratios=[("hopper", "FLA"), ("triton", "FLA")],
        )
    ]


def _case(key_heads: int, shape: Shape) -> Case:
    heads, size = shape.heads, shape.head_size
    token = 2 * (2 * key_heads * size + 2 * heads * (size + 1))
    moved = sum(shape.lengths) * token + len(shape.lengths) * heads * 2 * size * size * 4
    name, make = (
        str(shape).replace("H", f"H{key_heads}/"),
        functools.partial(_problem, key_heads, shape),
    )
    return Case(name, make, kda_problem.exact_results, moved)


def _problem(key_heads: int, shape: Shape, device: torch.device) -> KdaProblem:
    """Cut a KDA problem down to grouped keys and one gate a head, from slow to fast."""
    problem = kda_problem.make_problem(shape, kda_problem.SOFTPLUS, device)
    q, k, _, g = problem.inputs[:4]
    inputs = problem.inputs._replace(
        q=q[:, :key_heads].contiguous(),
        k=k[:, :key_heads].contiguous(),
        g=g[..., 0].contiguous(),
        dt_bias=torch.linspace(-10, 2, shape.heads, device=device),
    )
    return problem._replace(inputs=inputs)


def _fla(problem: KdaProblem) -> Call:
    run, keywords = peers.fla("ops.gated_delta_rule").chunk_gated_delta_rule, fla_keywords(problem)
    del keywords["safe_gate"], keywords["lower_bound"]
    tokens = [tensor[None] for tensor in problem.inputs[:5]]
    return lambda: run(*tokens, **keywords)
