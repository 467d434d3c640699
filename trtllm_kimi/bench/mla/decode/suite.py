"""`mla_decode` beside FlashInfer, and vLLM's FlashMLA, FlashAttention-3 and Triton kernels."""

import functools
import itertools
import random
from collections.abc import Iterable

import torch

from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Case, Comparison, Traffic, each_tier
from trtllm_kimi.bench.mla.decode.contenders import (
    FLASH_ATTENTION_BF16,
    FLASH_MLA_BF16,
    FLASH_MLA_FP8,
    FLASHINFER_BF16,
    VLLM_TRITON,
    apart,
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
_PAGES = tuple(Shape(12, (4096,) * 64, tokens_per_block=rows) for rows in (16, 64, 272, 768))
_CONTEXTS = tuple(Shape(12, (context,) * 8) for context in (256, 4096, 32768))

# Kernels that round probabilities to FP8 come to 2%.
_compare = functools.partial(Comparison, tolerance=0.03, traffic=Traffic.READ)


def benchmarks() -> list[Benchmark]:
    """Return the suite's tables."""
    tiers = each_tier(ours)
    with_fp8 = [*tiers, FLASH_MLA_FP8]
    bf16_peers = [FLASH_MLA_BF16, FLASH_ATTENTION_BF16, FLASHINFER_BF16]
    everyone = [*with_fp8, *bf16_peers, VLLM_TRITON]
    to_fp8 = ("hopper", FLASH_MLA_FP8.name)
    to_bf16 = [("hopper", peer.name) for peer in bf16_peers]
    against_fp8 = functools.partial(_compare, contenders=with_fp8, ratios=[to_fp8])
    kept_apart = functools.partial(against_fp8, contenders=[*map(apart, with_fp8)])
    against_fa3 = functools.partial(
        _compare,
        contenders=[*tiers, FLASH_ATTENTION_BF16],
        ratios=[("hopper", FLASH_ATTENTION_BF16.name)],
    )
    return [
        _compare(
            "fp8",
            "MLA decode, FP8 cache",
            _cases(SHAPES),
            everyone,
            ratios=[to_fp8, *to_bf16, ("triton", VLLM_TRITON.name), ("hopper", "floor")],
        ),
        against_fp8("random", "MLA decode, FP8 cache, random shapes", _cases(random_shapes())),
        kept_apart("fp8-apart", "MLA decode, FP8 cache, calls kept apart", _cases(SHAPES)),
        kept_apart(
            "random-apart",
            "MLA decode, FP8 cache, random shapes, calls kept apart",
            _cases(random_shapes()),
        ),
        against_fp8("ragged", "MLA decode, FP8 cache, ragged batches", _cases(_ragged_shapes())),
        against_fp8("heads", "MLA decode, FP8 cache, other head counts", _cases(_HEAD_COUNTS)),
        against_fp8("chains", "MLA decode, FP8 cache, causal query tokens", _cases(_CHAINS)),
        against_fa3("mixed", "MLA decode, FP8 cache, ragged chains", _cases(mixed_shapes())),
        against_fa3(
            "mixed-bf16",
            "MLA decode, bf16 cache, ragged chains",
            _cases(mixed_shapes(), torch.bfloat16),
        ),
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


def random_shapes(count: int = 24, seed: int = 0) -> list[Shape]:
    """Head counts in turn, with 1 to 256 requests and 2^16 to 2^20 rows in all, both log-uniform.

    In half of the batches, on average, lengths spread by 90% either side of their mean.
    """
    draw, shapes = random.Random(seed), []
    for heads in itertools.islice(itertools.cycle((6, 12, 16, 24, 48, 96)), count):
        batch, rows = round(2 ** draw.uniform(0, 8)), 2 ** draw.uniform(16, 20)
        spread = draw.choice((0, 0.9))
        lengths = (rows / batch * draw.uniform(1 - spread, 1 + spread) for _ in range(batch))
        shapes.append(Shape(heads, tuple(map(round, lengths))))
    return shapes


def mixed_shapes() -> list[Shape]:
    """Steps of a server: drafts of uneven length, and prompts extended after a prefix hit."""
    draw = random.Random(0)
    drafts = [
        Shape(heads, (context,) * batch, (most, *(draw.randint(1, most) for _ in range(batch - 1))))
        for heads, batch, context, most in (
            (12, 64, 4096, 4), (12, 8, 65536, 4), (12, 32, 16384, 8), (16, 32, 8192, 4),
        )
    ]  # fmt: skip
    extensions = [
        Shape(heads, (context, *(others,) * decodes), (tokens, *(1,) * decodes))
        for heads, tokens, context, decodes, others in (
            (12, 16, 131072, 0, 0), (12, 128, 65536, 0, 0), (16, 512, 32768, 0, 0),
            (12, 32, 32768, 7, 32768), (12, 128, 8192, 100, 4096), (16, 100, 100_000, 31, 8192),
        )
    ]  # fmt: skip
    return drafts + extensions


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
