"""The harness must never give a figure to a result that it has not found right."""

import math

import pytest
import torch

from trtllm_kimi.bench import timing
from trtllm_kimi.bench.benchmark import Options
from trtllm_kimi.bench.comparison import Case, Comparison, Contender, Unavailable
from trtllm_kimi.bench.results import Metric
from trtllm_kimi.ops.fp8_linear import quantize_rows
from trtllm_kimi.ops.runtime.tiers import Tier

CPU = Options(torch.device("cpu"))


def doubling(name, size=8):
    def make_inputs(device):
        return torch.arange(1.0, size + 1, device=device)

    return Case(name, make_inputs, lambda x: (2 * x.double(),), bytes_moved=8 * size)


def peer(name, function):
    return Contender(name, lambda x: lambda: (function(x),))


def own(name, function, tier=Tier.REFERENCE):
    def call(x):
        quantize_rows(torch.ones(1, 1))
        return function(x)

    return Contender(name, peer(name, call).prepare, tier)


def raising(error):
    def function(x):
        raise error

    return function


def run(contenders, cases=None, options=CPU, **keywords):
    comparison = Comparison("t", "T", cases or [doubling("a")], contenders, 0.01, **keywords)
    comparison.check(options)
    return comparison.measure(options)


@pytest.fixture
def scripted_times(monkeypatch):
    """Stand in for the GPU's clock: each timing takes the list's next figure."""
    times = []
    monkeypatch.setattr(timing, "bandwidth", lambda device, read_only: 16.0)
    monkeypatch.setattr(timing, "copies_past_l2", lambda bytes_moved, device: 2)
    monkeypatch.setattr(timing, "graph_microseconds", lambda calls, bytes_moved: times.pop(0))
    return times


@pytest.mark.parametrize("factor", [2.05, math.nan])
def test_wrong_result_is_not_timed(scripted_times, factor):
    scripted_times.append(5.0)
    table = run([own("wrong", lambda x: factor * x), peer("right", lambda x: 2 * x)])
    assert table.rows == [{"case": "a", "floor": 4.0, "wrong": "failed", "right": 5.0}]
    assert len(table.failures) == 1
    assert "wrong result" in table.failures[0]


def test_troubles_of_peers_are_notes():
    contenders = [
        peer("missing", raising(ImportError("not installed"))),
        peer("declines", raising(Unavailable("Hopper only"))),
        peer("crashes", raising(RuntimeError("out of memory\nat length"))),
        peer("close", lambda x: 2.01 * x),
    ]
    table = run(contenders, metric=Metric.ERROR)
    assert table.rows == [{"case": "a", "crashes": "failed", "close": "0.50"}]
    assert table.failures == []
    assert table.notes == [
        "missing: not installed",
        "declines: Hopper only",
        "a, crashes: RuntimeError: out of memory",
    ]


def test_fallback_is_not_shown_as_the_tuned_tier():
    table = run([own("hopper", lambda x: 2 * x, Tier.HOPPER)], metric=Metric.ERROR)
    assert table.rows == [{"case": "a"}]
    assert table.notes == ["hopper: the op does not take this tier here"]


def test_each_contender_is_checked_on_untouched_inputs():
    table = run([peer(name, lambda x: x.mul_(2)) for name in "pq"], metric=Metric.ERROR)
    assert table.rows == [{"case": "a", "p": "0.00", "q": "0.00"}]


def test_ratios_and_their_summary(scripted_times):
    scripted_times.extend([1.0, 2.0, 1.0, 8.0])
    contenders = [peer(name, lambda x: 2 * x) for name in "pq"]
    table = run(contenders, [doubling("a"), doubling("b")], ratios=[("p", "q")])
    ratios = {row["case"]: row["q / p"] for row in table.rows}
    assert ratios == pytest.approx({"a": 2, "b": 8, "geometric mean": 4, "least": 2})


def test_no_mean_over_a_column_with_a_failure(scripted_times):
    scripted_times.extend([1.0] * 5)
    contenders = [own("p", lambda x: 2 * x * (len(x) > 3)), peer("q", lambda x: 2 * x)]
    cases = [doubling("a"), doubling("b"), doubling("c", size=3)]
    table = run(contenders, cases, ratios=[("p", "q")])
    assert [row["case"] for row in table.rows] == ["a", "b", "c"]


def test_patterns_select_cases_and_contenders():
    contenders = [peer(name, lambda x: 2 * x) for name in ("hopper", "triton")]
    options = Options(CPU.device, cases="12", contenders="^t")
    table = run(contenders, [doubling("H12"), doubling("H96")], options, metric=Metric.ERROR)
    assert table.rows == [{"case": "H12", "triton": "0.00"}]


@pytest.mark.gpu
def test_scratch_counts_temporaries_and_not_results():
    contenders = [peer("direct", lambda x: 2 * x), peer("detour", lambda x: (x + 0) * 2)]
    options = Options(torch.device("cuda", 0))
    table = run(contenders, [doubling("a", 2**18)], options, metric=Metric.SCRATCH)
    assert table.rows == [{"case": "a", "direct": 0.0, "detour": 1.0}]


@pytest.mark.gpu
def test_graph_replays_every_copy_equally_often():
    counters = [torch.zeros((), device="cuda") for _ in range(3)]
    timing.graph_microseconds([lambda c=c: c.add_(1) for c in counters], bytes_moved=2**30)
    # One eager call, one replay to warm up, then the timed replays.
    assert [counter.item() for counter in counters] == [2 + timing.REPLAYS] * 3
