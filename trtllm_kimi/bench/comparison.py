"""Several implementations of one op on the same cases: each is checked, then timed."""

import dataclasses
import enum
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from trtllm_kimi.bench import timing
from trtllm_kimi.bench.benchmark import Options, Table
from trtllm_kimi.bench.results import Metric, Result, tabulate_results
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier, record_tiers

logger = logging.getLogger(__name__)

# The work to time. It returns the tensors that the case's `expected` describes.
Call = Callable[[], Sequence[torch.Tensor]]


class Unavailable(Exception):
    """A contender does not take this case, or does not run on this machine."""


class Traffic(enum.Enum):
    """Which measured bandwidth sets a case's floor."""

    COPY = enum.auto()
    READ = enum.auto()


@dataclasses.dataclass(frozen=True)
class Contender:
    """One implementation.

    Attributes:
        prepare: Does the untimed work on a case's inputs, and returns the timed work.
        tier: The tier, if this is one of the project's own kernels.
        is_yardstick: It does other work than the case asks for, so its results are not compared.
    """

    name: str
    prepare: Callable[[Any], Call]
    tier: Tier | None = None
    is_yardstick: bool = False


def each_tier(prepare: Callable[[Any], Call], suffix: str = "") -> list[Contender]:
    """Return one of the project's ops as the contenders "hopper" and "triton"."""
    return [Contender(tier.value + suffix, prepare, tier) for tier in (Tier.HOPPER, Tier.TRITON)]


@dataclasses.dataclass(frozen=True)
class Case:
    """One problem.

    Attributes:
        make_inputs: Returns new tensors on a device, with the same values every time.
        expected: Returns the exact results for those inputs, without changing them.
        bytes_moved: What any implementation must read and write.
        in_place: It writes what it reads, so it takes up only half of those bytes in L2.
    """

    name: str
    make_inputs: Callable[[torch.device], Any]
    expected: Callable[[Any], Sequence[torch.Tensor]]
    bytes_moved: int
    in_place: bool = False


@dataclasses.dataclass
class Comparison:
    """A table of cases by contenders.

    Attributes:
        tolerance: The relative error above which a result is wrong, and is not timed.
        ratios: Pairs (ours, theirs) of contenders, each shown as their figure over ours.
    """

    name: str
    title: str
    cases: Sequence[Case]
    contenders: Sequence[Contender]
    tolerance: float
    ratios: Sequence[tuple[str, str]] = ()
    metric: Metric = Metric.DEVICE_TIME
    traffic: Traffic = Traffic.COPY
    _results: dict[tuple[str, str], Result] = dataclasses.field(default_factory=dict, init=False)

    @torch.no_grad()
    def check(self, options: Options) -> None:
        for case, contenders in self._selection(options):
            expected = case.expected(case.make_inputs(options.device))
            for contender in contenders:
                result = Result(case.name, contender.name, ours=contender.tier is not None)
                self._results[case.name, contender.name] = result
                inputs = case.make_inputs(options.device)
                _attempt(result, _check, contender, inputs, expected, self.tolerance)
                logger.info("checked %s/%s", self.name, result)

    @torch.no_grad()
    def measure(self, options: Options) -> Table:
        if self.metric in (Metric.DEVICE_TIME, Metric.HOST_TIME):
            for case, contenders in self._selection(options):
                self._time_case(case, contenders, options.device)
        results = list(self._results.values())
        return tabulate_results(self.name, self.title, results, self.metric, self.ratios)

    def _selection(self, options: Options) -> Iterator[tuple[Case, list[Contender]]]:
        contenders = [each for each in self.contenders if re.search(options.contenders, each.name)]
        for case in self.cases:
            if contenders and re.search(options.cases, case.name):
                yield case, contenders

    def _time_case(self, case: Case, contenders: list[Contender], device: torch.device) -> None:
        on_device = self.metric is Metric.DEVICE_TIME
        floor = case.bytes_moved / timing.bandwidth(device, read_only=self.traffic is Traffic.READ)
        footprint = case.bytes_moved // 2 if case.in_place else case.bytes_moved
        count = timing.copies_past_l2(footprint, device) if on_device else 1
        copies = [case.make_inputs(device) for _ in range(count)]

        def time(result: Result, contender: Contender) -> None:
            with _tier_of(contender):
                calls = [contender.prepare(inputs) for inputs in copies]
                if on_device:
                    result.microseconds = timing.graph_microseconds(calls, case.bytes_moved)
                else:
                    result.microseconds = timing.host_microseconds(calls[0])

        for contender in contenders:
            result = self._results[case.name, contender.name]
            result.floor_microseconds = floor
            if result.is_correct:
                _attempt(result, time, contender)
                logger.info("timed %s/%s", self.name, result)


def _tier_of(contender: Contender) -> AbstractContextManager[None]:
    # The tuned tier is not forced: its column shows only calls that take it by default.
    return force_tier(Tier.TRITON if contender.tier is Tier.TRITON else None)


def _attempt(result: Result, step: Callable[..., None], *arguments: Any) -> None:
    """Run a step, so that one contender's trouble costs only its own cell."""
    try:
        step(result, *arguments)
    except (Unavailable, ImportError) as error:
        result.absence = str(error)
    except Exception as error:
        logger.exception("%s failed on %s", result.contender, result.case)
        result.failure = f"{type(error).__name__}: {error}".splitlines()[0]


def _check(
    result: Result,
    contender: Contender,
    inputs: Any,
    expected: Sequence[torch.Tensor],
    tolerance: float,
) -> None:
    with _tier_of(contender), record_tiers() as taken:
        got = contender.prepare(inputs)()
    if contender.tier is not None and not any(contender.tier in tiers for tiers in taken.values()):
        raise Unavailable("the op does not take this tier here")
    if contender.is_yardstick:
        return
    result.errors = [_relative_error(*pair) for pair in zip(got, expected, strict=True)]
    if not all(error <= tolerance for error in result.errors):
        errors = ", ".join(f"{error:.2%}" for error in result.errors)
        result.failure = f"wrong result: error {errors}, limit {tolerance:.2%}"
    elif got[0].is_cuda:
        with _tier_of(contender):
            result.scratch_bytes = _scratch_bytes(contender, inputs)


def _relative_error(got: torch.Tensor, expected: torch.Tensor) -> float:
    difference = got.reshape(expected.shape).to(torch.float64, copy=True).sub_(expected)
    return (difference.norm() / expected.double().norm()).item()


def _scratch_bytes(contender: Contender, inputs: Any) -> int:
    """Return the peak of what preparing and making a call allocates, less its results."""
    torch.cuda.reset_peak_memory_stats()
    got = contender.prepare(inputs)()
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del got
    return scratch
