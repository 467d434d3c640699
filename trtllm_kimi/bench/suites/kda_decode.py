"""`kda_decode` and `kda_verify`, beside flash-linear-attention and vLLM."""

import functools

import torch

from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Comparison
from trtllm_kimi.bench.step_contenders import FLA, FLA_THREE_KERNELS, OURS, SEQUENTIAL, VLLM_FUSED
from trtllm_kimi.bench.step_problem import StepShape, step_case

_BATCHES = [(heads, batch) for heads in (12, 96) for batch in (1, 16, 64, 256)]
_VERIFIED = [(12, 1, 4), (12, 16, 4), *((12, 64, count) for count in (1, 2, 4, 8)), (96, 64, 4)]

# Above the rounding of a bf16 convolution result, state and output together.
_compare = functools.partial(Comparison, tolerance=0.01)


def benchmarks() -> list[Benchmark]:
    """Return the suite's tables."""
    return [
        _compare(
            "bare",
            "KDA decode, the recurrence alone",
            [step_case(StepShape(*size, fused=False)) for size in _BATCHES],
            [OURS, FLA],
            ratios=[("triton", "FLA")],
        ),
        _compare(
            "fused",
            "KDA decode with the convolution and the gated norm",
            [step_case(StepShape(*size)) for size in _BATCHES],
            [OURS, FLA_THREE_KERNELS, VLLM_FUSED],
            ratios=[("triton", "FLA x3"), ("triton", "vLLM")],
        ),
        _compare(
            "bf16-pool",
            "Fused KDA decode on a bf16 pool",
            [step_case(StepShape(heads, 64, state_dtype=torch.bfloat16)) for heads in (12, 96)],
            [OURS],
        ),
        _compare(
            "verify",
            "Fused KDA verify of Q tokens, after committing Q",
            [step_case(StepShape(heads, batch, verified=n)) for heads, batch, n in _VERIFIED],
            [OURS, SEQUENTIAL],
        ),
    ]
