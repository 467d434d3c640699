"""`kda_decode` and `kda_verify`, beside flash-linear-attention and vLLM."""

import functools

import torch

from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Call, Comparison, Contender
from trtllm_kimi.bench.delta_rule.prefill import problem as kda_problem
from trtllm_kimi.bench.delta_rule.prefill.problem import KdaProblem, Shape, kda_case
from trtllm_kimi.bench.delta_rule.step.contenders import (
    FLA,
    FLA_THREE_KERNELS,
    OURS,
    SEQUENTIAL,
    VLLM_FUSED,
)
from trtllm_kimi.bench.delta_rule.step.problem import StepShape, step_case
from trtllm_kimi.bench.results import Metric
from trtllm_kimi.ops.delta_rule.step import kda_decode

# Largest first: FLA keeps the tiles that won on its first shape, and at batch 1 any tile may win.
_BATCHES = [(heads, batch) for heads in (12, 96) for batch in (256, 64, 16, 1)]
_VERIFIED = [(12, 1, 4), (12, 16, 4), *((12, 64, count) for count in (1, 4, 8, 16)), (96, 64, 4)]
_REGIMES = {"fast": kda_problem.FAST, "slow": kda_problem.SLOW, "very slow": kda_problem.VERY_SLOW}

# Above the rounding of a bf16 convolution result, state and output together.
_compare = functools.partial(Comparison, tolerance=0.01)


def benchmarks() -> list[Benchmark]:
    """Return the suite's tables."""
    return [
        _compare(
            "bare",
            "KDA decode, the recurrence alone",
            [step_case(StepShape(*size, fused=False)) for size in _BATCHES],
            [*OURS, FLA],
            ratios=[("hopper", "FLA"), ("triton", "FLA")],
        ),
        _compare(
            "fused",
            "KDA decode with the convolution and the gated norm",
            [step_case(StepShape(*size)) for size in _BATCHES],
            [*OURS, FLA_THREE_KERNELS, VLLM_FUSED],
            ratios=[("hopper", "FLA x3"), ("hopper", "vLLM")],
        ),
        _compare(
            "bf16-pool",
            "Fused KDA decode on a bf16 pool",
            [step_case(StepShape(heads, 64, state_dtype=torch.bfloat16)) for heads in (12, 96)],
            OURS,
        ),
        Comparison(
            "pool-errors",
            "2,048 decode steps against float64, H12, output / state",
            [kda_case(Shape(12, (2048,)), regime, name) for name, regime in _REGIMES.items()],
            [
                Contender("fp32 pool", functools.partial(_token_by_token, torch.float32)),
                Contender("bf16 pool", functools.partial(_token_by_token, torch.bfloat16)),
            ],
            tolerance=0.25,
            metric=Metric.ERROR,
        ),
        _compare(
            "verify",
            "Fused KDA verify of Q tokens, after committing Q",
            [step_case(StepShape(heads, batch, verified=n)) for heads, batch, n in _VERIFIED],
            [*OURS, SEQUENTIAL],
        ),
    ]


def _token_by_token(pool_dtype: torch.dtype, problem: KdaProblem) -> Call:
    inputs, pool = problem.inputs, problem.states.to(pool_dtype)
    slots = torch.zeros(1, dtype=torch.int32, device=pool.device)
    decode = functools.partial(
        kda_decode,
        state_pool=pool,
        state_indices=slots,
        A_log=inputs.A_log,
        dt_bias=inputs.dt_bias,
        lower_bound=inputs.lower_bound,
    )
    return lambda: (torch.cat([*map(decode, *(x.split(1) for x in inputs[:5]))]), pool)
