"""`kda_prefill` beside vLLM's FlashKDA, cuDNN and flash-linear-attention."""

import dataclasses
import functools
import math
import random
from collections.abc import Sequence

from trtllm_kimi.bench.benchmark import Benchmark
from trtllm_kimi.bench.comparison import Case, Comparison, Contender, each_tier
from trtllm_kimi.bench.delta_rule.prefill import pipeline as kda_pipeline
from trtllm_kimi.bench.delta_rule.prefill import problem as kda_problem
from trtllm_kimi.bench.delta_rule.prefill.contenders import (
    CUDNN,
    FLA,
    FLASH_KDA,
    FLASH_KDA_BOUNDED,
    ours,
    ours_preactivated,
    ours_with_plan,
    ours_with_snapshots,
)
from trtllm_kimi.bench.delta_rule.prefill.problem import (
    FAST,
    SLOW,
    SOFTPLUS,
    Regime,
    Shape,
    kda_case,
)
from trtllm_kimi.bench.results import Metric
from trtllm_kimi.ops.runtime.tiers import Tier

SHAPES = (
    Shape(96, (8192,)),
    Shape(96, (1300, 547, 2048, 963, 271, 3063)),
    Shape(96, (1024,) * 8),
    Shape(12, (8192,)),
    Shape(12, (32768,)),
    Shape(12, (1024,) * 8),
    Shape(12, (64,) * 128),
    Shape(12, (512,)),
    Shape(16, (16384,) * 2),
    Shape(16, (2048,) * 4),
    Shape(64, (4096,) * 4),
)
_ONE_PROMPT = (Shape(96, (8192,)), Shape(12, (8192,)))
_SAMPLE = (*_ONE_PROMPT, Shape(12, (1024,) * 8))
_HEAD_SIZES = (Shape(32, (2048,) * 8, head_size=256), Shape(8, (1024,) * 8, head_size=64))
_REGIMES = {
    "fast": FAST,
    "slow": SLOW,
    "very slow": kda_problem.VERY_SLOW,
    "parallel keys": kda_problem.PARALLEL_KEYS,
}
_ONE_KEY = {
    "one key": kda_problem.ONE_KEY,
    "one key, flipping values": dataclasses.replace(kda_problem.ONE_KEY, flipping=True),
}
# Every token all but mirrors the state in its key, so no error ever fades.
_REFLECTING = {
    f"one key, beta 1.999, {name}": dataclasses.replace(regime, key_cosine=1.0, beta=1.999)
    for name, regime in _REGIMES.items()
    if "slow" in name
}

# Above any sound bf16 kernel's error, with near-parallel keys too.
_compare = functools.partial(Comparison, tolerance=0.02)


def benchmarks() -> list[Benchmark]:
    """Return the suite's tables."""
    tiers = each_tier(ours)
    everyone = [*tiers, FLASH_KDA, CUDNN, FLA]
    to_peers = [("hopper", "FlashKDA"), ("hopper", "cuDNN"), ("triton", "FLA")]
    to_fla = [("hopper", "FLA"), ("triton", "FLA")]
    return [
        _compare("slow", "KDA prefill, slow gates", _cases(SHAPES), everyone, ratios=to_peers),
        _compare(
            "fast", "KDA prefill, fast gates", _cases(SHAPES, FAST), everyone, ratios=to_peers
        ),
        _compare(
            "random",
            "KDA prefill, random shapes",
            _cases(random_shapes(12)),
            [*tiers, FLASH_KDA],
            ratios=[("hopper", "FlashKDA")],
        ),
        _compare(
            "softplus",
            "KDA prefill, softplus gate",
            _cases(SHAPES, SOFTPLUS),
            [*tiers, FLASH_KDA_BOUNDED, FLA],
            ratios=[("hopper", FLASH_KDA_BOUNDED.name), *to_fla],
        ),
        _compare(
            "head-sizes",
            "KDA prefill, head sizes 256 and 64",
            _cases(_HEAD_SIZES),
            [*tiers, FLA],
            ratios=to_fla,
        ),
        _compare(
            "preactivated",
            "KDA prefill, raw and pre-activated inputs",
            _cases(_SAMPLE),
            [*tiers, *each_tier(ours_preactivated, " pre-activated")],
        ),
        _compare(
            "pipeline",
            "KDA from projected inputs to normed output",
            [kda_pipeline.pipeline_case(shape) for shape in SHAPES],
            [
                *each_tier(kda_pipeline.ours),
                kda_pipeline.THREE_OPS,
                kda_pipeline.BARE_FLASH_KDA,
                kda_pipeline.FLA,
            ],
            ratios=[("hopper", kda_pipeline.BARE_FLASH_KDA.name), *to_fla],
        ),
        _compare(
            "snapshots",
            "KDA prefill by the number of snapshots",
            _cases([Shape(12, (131072,))]),
            [
                Contender(
                    f"hopper, {count}",
                    functools.partial(ours_with_snapshots, count=count),
                    Tier.HOPPER,
                )
                for count in (16, 512, 2048)
            ],
        ),
        _compare(
            "errors",
            "KDA prefill against float64, H12 2048, output / state",
            [kda_case(Shape(12, (2048,)), regime, name) for name, regime in _REGIMES.items()],
            everyone,
            metric=Metric.ERROR,
        ),
        Comparison(
            "one-key",
            "KDA prefill where bf16 rounding adds up, 12 heads, output / state",
            [kda_case(Shape(12, (2048,)), regime, name) for name, regime in _ONE_KEY.items()]
            + [kda_case(Shape(12, (1024,)), regime, name) for name, regime in _REFLECTING.items()],
            everyone,
            tolerance=math.inf,
            metric=Metric.ERROR,
        ),
        _compare("scratch", "KDA prefill", _cases(_ONE_PROMPT), everyone, metric=Metric.SCRATCH),
        _compare(
            "host",
            "KDA prefill, ours with a plan",
            _cases([Shape(12, (512,)), Shape(12, (8192,))]),
            [*each_tier(ours_with_plan), FLASH_KDA, CUDNN, FLA],
            metric=Metric.HOST_TIME,
        ),
    ]


def random_shapes(count: int) -> list[Shape]:
    """Draw steps as ranks see them: a prompt of 256 to 16,384 tokens, among up to 15 shorter."""
    draw = random.Random(0)
    shapes = []
    for index in range(count):
        heads = (6, 12, 24, 32, 48, 96)[index % 6]
        longest = draw.uniform(8, 14)
        others = [draw.uniform(0, min(longest, 11)) for _ in range(draw.choice((0, 1, 3, 7, 15)))]
        lengths = [int(2**exponent) for exponent in (longest, *others)]
        draw.shuffle(lengths)
        shapes.append(Shape(heads, tuple(lengths)))
    return shapes


def _cases(shapes: Sequence[Shape], regime: Regime = SLOW) -> list[Case]:
    return [kda_case(shape, regime) for shape in shapes]
