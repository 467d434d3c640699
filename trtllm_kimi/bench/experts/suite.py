"""`routed_experts` beside Humming, on the same weights and routing."""

import functools
import itertools
import logging
import random
import re
import statistics
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch

from trtllm_kimi.bench import timing
from trtllm_kimi.bench.benchmark import Benchmark, Findings, Measurement, Options, Row
from trtllm_kimi.bench.experts import problem
from trtllm_kimi.bench.experts.humming import Humming
from trtllm_kimi.bench.experts.problem import Layer, Step
from trtllm_kimi.ops import Mxfp4Experts, routed_experts

logger = logging.getLogger(__name__)

TP8, TP16 = Layer("TP8", 896, 384), Layer("TP16", 896, 192)
# One rank alone with its share of the pairs, and the same rank given all 16 ids of each token.
EP8, EP8_MAPPED = Layer("EP8", 112, 3072, top_k=2), Layer("EP8 mapped", 112, 3072, ranks=8)
EP32_MAPPED = Layer("EP32 mapped", 28, 3072, ranks=32)
_OURS, _HUMMING, _OURS_FP8, _HUMMING_FP8 = "ours", "Humming", "ours FP8", "Humming FP8"
_ERROR_LIMITS = {_OURS: 0.005, _HUMMING: 0.02, _OURS_FP8: 0.05, _HUMMING_FP8: 0.1}
_CHECKED_TOKENS = 6


class Case(NamedTuple):
    layer: Layer
    tokens: int
    routing: str = "uniform"

    def __str__(self) -> str:
        return f"{self.layer.name}, {self.tokens}, {self.routing}"


def benchmarks() -> list[Benchmark]:
    """Return the suite's tables."""
    sizes = (1, 8, 32, 128, 256, 512, 2000, 8192, 32768)
    skewed = [
        Case(layer, tokens, routing)
        for layer in (TP8, EP8_MAPPED)
        for routing in ("zipf", "hot")
        for tokens in (32, 512, 8192)
    ]
    bf16 = [_OURS, _HUMMING]
    tables = {
        "k3": ([Case(layer, n) for layer in (TP8, EP8) for n in sizes], list(_ERROR_LIMITS)),
        "skewed": (skewed, bf16),
        "drawn": (_drawn_cases(), bf16),
    }
    return [
        Measurement(
            name, f"Routed experts, {name} (µs a call)", functools.partial(_measure, *table)
        )
        for name, table in tables.items()
    ]


def _drawn_cases() -> list[Case]:
    """One token, and then token counts drawn from four bands up to 32,768, on other deployments."""
    draw = random.Random(0)
    layers = (TP16, Layer("448 x 256", 448, 256, top_k=8), EP8_MAPPED, EP32_MAPPED)
    bands = ((0, 0), (1, 5), (5, 9), (9, 12), (12, 15))
    return [
        Case(layer, round(2 ** draw.uniform(*band)), draw.choice(("uniform", "zipf", "hot")))
        for layer in layers
        for band in bands
    ]


@torch.no_grad()
def _measure(cases: list[Case], names: list[str], options: Options) -> Findings:
    cases = [case for case in cases if re.search(options.cases, str(case))]
    names = [name for name in names if re.search(options.contenders, name)]
    found = Findings([], [])
    for layer, its_cases in itertools.groupby(cases, lambda case: case.layer):
        _measure_layer(layer, its_cases, names, options, found)
    ratios = [ratio for row in found.rows if isinstance(ratio := row.get("speed-up"), float)]
    if len(ratios) == len(cases) > 1:
        found.rows.append({"case": "geometric mean", "speed-up": statistics.geometric_mean(ratios)})
        found.rows.append({"case": "least", "speed-up": min(ratios)})
    return found


def _measure_layer(
    layer: Layer, cases: Iterable[Case], names: list[str], options: Options, found: Findings
) -> None:
    checkpoint = layer.checkpoint(options.device)
    experts, expert_map = Mxfp4Experts.pack(*checkpoint), layer.expert_map(options.device)

    def ours(step: Step, fp8: bool) -> torch.Tensor:
        x, ids, weights = step
        return routed_experts(x, experts, ids, weights, expert_map=expert_map, fp8_activations=fp8)

    contenders: dict[str, Any] = {}
    for name in names:
        fp8 = name in (_OURS_FP8, _HUMMING_FP8)
        try:
            if name in (_OURS, _OURS_FP8):
                contenders[name] = functools.partial(ours, fp8=fp8)
            else:
                contenders[name] = Humming(layer, checkpoint, fp8=fp8)
        except ImportError as error:
            logger.warning("%s is left out: %s", name, error)
    del checkpoint

    for case in cases:
        draw = functools.partial(problem.draw_step, *case, device=options.device)
        first = draw(0)
        bytes_read = problem.bytes_read(experts, first)
        # Other routings, so that no call finds its experts in L2.
        steps = [first, *map(draw, range(1, timing.copies_past_l2(bytes_read, options.device)))]
        rows = torch.linspace(0, case.tokens - 1, _CHECKED_TOKENS, device=options.device).long()
        expected = problem.exact_rows(experts, first, rows)
        floor = statistics.mean(problem.floor_microseconds(experts, step) for step in steps)
        times, errors = {}, {}
        for name, contender in contenders.items():
            errors[name] = ((contender(first)[rows] - expected).norm() / expected.norm()).item()
            if errors[name] <= _ERROR_LIMITS[name]:
                calls = [functools.partial(contender, step) for step in steps]
                times[name] = timing.graph_microseconds(calls, bytes_read)
            else:
                found.failures.append(f"{case}, {name}: wrong result, error {errors[name]:.2%}")
        row: Row = {"case": str(case), "floor": floor, **times}
        if _OURS in times and _HUMMING in times:
            row["speed-up"] = times[_HUMMING] / times[_OURS]
            humming = contenders[_HUMMING]
            theirs = humming.workspace_bytes(first) + _scratch_bytes(humming, first)
            row["scratch share"] = _scratch_bytes(contenders[_OURS], first) / theirs
        row["errors, %"] = " / ".join(f"{100 * error:.2f}" for error in errors.values())
        logger.info("timed %s", row)
        found.rows.append(row)


def _scratch_bytes(call: Callable[[Step], torch.Tensor], step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    result = call(step)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del result
    return scratch
