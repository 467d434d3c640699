import contextlib
import itertools
import random

import pytest

from trtllm_kimi.bench.benchmark import Options
from trtllm_kimi.bench.hosts.vllm import agreement, runs, suite
from trtllm_kimi.bench.hosts.vllm.engine import Worker
from trtllm_kimi.bench.hosts.vllm.steps import DoesNotFitError, Step, Trace, covered


def test_busy_time_counts_overlapping_kernels_once():
    assert covered([(20, 25), (0, 10), (2, 4), (8, 12)]) == 17


def test_answers_are_compared_up_to_their_first_different_token():
    expected = [[(1, -1.0), (2, -2.0), (3, -3.0)], [(4, -1.0), (5, -1.0), (6, -1.0)]]
    got = [[(1, -1.25), (9, -9.0), (3, -9.0)], [(4, -1.0), (5, -1.75), (6, -1.0)]]
    assert list(agreement.compare(expected, got).values()) == ["1 of 2", "4 of 6", 0.25, 0.75]


@pytest.fixture
def events(monkeypatch):
    """Fake engines, on a host whose speed drifts. Ours is faster on the GPU and slower there."""
    clock, events = itertools.count(), []

    @contextlib.contextmanager
    def started(engine):
        def ask(method, *arguments):
            events.append((engine.name, method))
            if method is Worker.enter and arguments[0].requests > 100:
                raise DoesNotFitError("too many")
            if method is Worker.turn:
                return (110.0 if engine.plugin else 100.0) * (1 + next(clock) // 7 % 3)
            if method is Worker.trace:
                return Trace(50.0 if engine.plugin else 100.0, 1.0, {})
            return False, ["sum"] * engine.plugin

        yield ask
        events.append((engine.name, "ended"))

    monkeypatch.setattr(runs, "started", started)
    return events


def measure(name, **options):
    [benchmark] = [each for each in suite.benchmarks() if each.name == name]
    return benchmark.measure(Options("cpu", **options))


def test_a_table_has_ratios_and_fails_if_our_kernels_did_not_run_or_were_built_late(events):
    table = measure("k3-ep8", cases="512|decode")
    assert [row.get("vLLM's busy / this") for row in table.rows] == [None, 2.0]
    assert table.notes == [f"decode 128 x 4,096, {name}: too many" for name in ("vLLM", "ours")]
    assert table.failures == [
        "ours: none of our kernels ran; vLLM's log says why",
        "ours: built after warm-up: sum",
    ]


def test_turns_compare_engines_on_a_host_whose_speed_drifts(events):
    _, *ours = measure("k3-tp8", cases="decode 1 x").rows
    assert [row["vLLM's wall / this"] for row in ours] == pytest.approx([1 / 1.1] * 2)
    assert {row["95% between"] for row in ours} == {"0.909 and 0.909"}
    for name in ("vLLM", "ours"):
        own = [method for engine, method in events if engine == name]
        assert Worker.turn not in own[own.index(Worker.trace) :]


@pytest.mark.parametrize(("noise", "turns"), [(0.01, 40), (0.5, 120)])
def test_noisy_turns_go_on_for_more_rounds(noise, turns):
    draw = random.Random(0)
    engines = [(lambda *_: 1 + noise * draw.random(), runs.Run()) for _ in range(2)]
    assert len(runs._ratios(Step(1, 1024), *engines)) == turns


def test_a_checkpoints_engines_are_never_on_the_gpu_together(events, tmp_path):
    _, ours = measure("checkpoint", cases="prefill 512", checkpoint=tmp_path).rows
    assert events.index(("vLLM", "ended")) < events.index(("ours", Worker.enter))
    assert ours["vLLM's wall / this"] == pytest.approx(1 / 1.1) and "95% between" not in ours


def test_prompts_need_a_checkpoint_and_a_checkpoint_its_config(monkeypatch, tmp_path):
    monkeypatch.setattr(suite, "_require_vllm", lambda: None)
    benchmark = suite.benchmarks()[-1]
    with pytest.raises(ValueError, match="need --checkpoint"):
        benchmark.check(Options("cpu", prompts=tmp_path))
    with pytest.raises(ValueError, match="no config"):
        benchmark.check(Options("cpu", checkpoint=tmp_path))
