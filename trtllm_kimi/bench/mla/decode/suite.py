"""`mla_decode` beside FlashInfer, and vLLM's FlashMLA and Triton kernels."""

import functools
import random
from collections.abc import Iterable

import torch

from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Case, Comparison, Traffic, each_tier
from trtllm_kimi.bench.mla.decode.contenders import (
    FLASH_MLA_BF16,
    FLASH_MLA_FP8,
    FLASHINFER_BF16,
    VLLM_TRITON,
    ours,
)
from trtllm_kimi.bench.mla.decode.problem import Shape, mla_case
from trtllm_kimi.bench.results import Metric
from trtllm_kimi.ops.mla.latent import FP8

SHAPES = tuple(
    Shape(heads, (context,) * batch)
    for heads in (12, 96)
    for batch, context in ((1, 131072), (8, 32768), (64, 4096), (128, 8192))
)
_HEAD_COUNTS = tuple(
    Shape(heads, (context,) * batch)
    for heads in (6, 24, 32, 48, 128)
    for batch, context in ((1, 131072), (64, 4096))
)
_CHAINS = tuple(
    Shape(heads, (8192,) * 32, query_tokens=tokens)
    for heads, tokens in ((12, 1), (12, 2), (12, 4), (12, 8), (24, 4), (96, 2))
)
_PAGES = tuple(Shape(12, (4096,) * 64, tokens_per_block=rows) for rows in (16, 32, 64, 128))
_CONTEXTS = tuple(Shape(12, (context,) * 8) for context in (256, 4096, 32768))

# Kernels that round probabilities to FP8 come to 2%.
_compare = functools.partial(Comparison, tolerance=0.03, traffic=Traffic.READ)


def benchmarks() -> list[Benchmark]:
    """Return the suite's tables."""
    tiers = each_tier(ours)
    with_fp8 = [*tiers, FLASH_MLA_FP8]
    bf16_peers = [FLASH_MLA_BF16, FLASHINFER_BF16]
    everyone = [*with_fp8, *bf16_peers, VLLM_TRITON]
    to_fp8 = ("hopper", FLASH_MLA_FP8.name)
    to_bf16 = [("hopper", peer.name) for peer in bf16_peers]
    against_fp8 = functools.partial(_compare, contenders=with_fp8, ratios=[to_fp8])
    return [
        _compare(
            "fp8",
            "MLA decode, FP8 cache",
            _cases(SHAPES),
            everyone,
            ratios=[to_fp8, *to_bf16, ("triton", VLLM_TRITON.name), ("hopper", "floor")],
        ),
        against_fp8("ragged", "MLA decode, FP8 cache, ragged batches", _cases(_ragged_shapes())),
        against_fp8("heads", "MLA decode, FP8 cache, other head counts", _cases(_HEAD_COUNTS)),
        against_fp8("chains", "MLA decode, FP8 cache, causal query tokens", _cases(_CHAINS)),
        _compare("pages", "MLA decode, FP8 cache, page sizes", _cases(_PAGES), tiers),
        _compare(
            "bf16",
            "MLA decode, bf16 cache",
            _cases(SHAPES, torch.bfloat16),
            [*tiers, *bf16_peers],
            ratios=to_bf16,
        ),
        _compare(
            "errors",
            "MLA decode against float64 on the same FP8 inputs",
            _cases([*_CONTEXTS, SHAPES[0], SHAPES[4]]),
            everyone,
            metric=Metric.ERROR,
        ),
    ]


def _ragged_shapes() -> list[Shape]:
    """Lengths spread over two decades, one long request among short ones, and a small step."""
    draw = random.Random(0)
    batches = (
        tuple(int(2 ** draw.uniform(8, 15)) for _ in range(64)),
        (*(draw.randint(100, 1000) for _ in range(31)), 200_000),
        tuple(draw.randint(200, 4000) for _ in range(8)),
    )
    return [Shape(heads, lengths) for heads in (12, 96) for lengths in batches]


def _cases(shapes: Iterable[Shape], dtype: torch.dtype = FP8) -> list[Case]:
    return [mla_case(shape, dtype) for shape in shapes]
