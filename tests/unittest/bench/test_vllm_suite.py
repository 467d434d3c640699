import contextlib
import itertools
from concurrent.futures import Future

import pytest

from trtllm_kimi.bench.benchmark import Options
from trtllm_kimi.bench.hosts.vllm import agreement, suite, turns
from trtllm_kimi.bench.hosts.vllm.steps import Step, Timing, covered


def test_busy_time_counts_overlapping_kernels_once():
    assert covered([(20, 25), (0, 10), (2, 4), (8, 12)]) == 17


def test_answers_are_compared_up_to_their_first_different_token():
    expected = [[(1, -1.0), (2, -2.0), (3, -3.0)], [(4, -1.0), (5, -1.0), (6, -1.0)]]
    got = [[(1, -1.25), (9, -9.0), (3, -9.0)], [(4, -1.0), (5, -1.75), (6, -1.0)]]
    assert list(agreement.compare(expected, got).values()) == ["1 of 2", "4 of 6", 0.25, 0.75]


def test_a_table_has_ratios_and_fails_if_our_kernels_did_not_run_or_were_built_late(monkeypatch):
    def fake_engine(work, engine, *arguments, plugin):
        timings = {Step(1, 0, 512): Timing(50.0 if plugin else 100.0, 200.0, 1.0, {})}
        return suite.Run(timings | {Step(128, 4096): "too many"}, {}, {}, ["sum"] * plugin)

    monkeypatch.setattr(suite, "in_new_process", fake_engine)
    [benchmark] = [each for each in suite.benchmarks() if each.name == "k3-ep8"]
    table = benchmark.measure(Options("cpu"))
    assert [row.get("vLLM's busy / this") for row in table.rows] == [None, 2.0]
    assert table.notes == [f"decode 128 x 4,096, {name}: too many" for name in ("vLLM", "ours")]
    assert table.failures == [
        "ours: none of our kernels ran; vLLM's log says why",
        "ours: built after warm-up: sum",
    ]


def test_turns_compare_engines_on_a_host_whose_speed_drifts(monkeypatch):
    clock = itertools.count()

    class FakeProcess(contextlib.AbstractContextManager):
        def __init__(self, plugin):
            self.cost = 110.0 if plugin else 100.0

        def submit(self, work, *arguments):
            done = Future()
            done.set_result(self.cost * (1 + next(clock) // 7 % 3))
            return done

        def __exit__(self, *error):
            pass

    monkeypatch.setattr(suite, "new_process", FakeProcess)
    [benchmark] = [each for each in suite.benchmarks() if each.name == "k3-turns"]
    _, ours = benchmark.measure(Options("cpu", cases="128 x", contenders="vLLM|ours$")).rows
    assert next(clock) == 2 * (2 + turns.TURNS)
    assert ours["vLLM's wall / this"] == pytest.approx(1 / 1.1)
    assert ours["95% between"] == "0.909 and 0.909"


def test_prompts_need_a_checkpoint_and_a_checkpoint_its_config(monkeypatch, tmp_path):
    monkeypatch.setattr(suite, "_require_vllm", lambda: None)
    benchmark = suite.benchmarks()[-1]
    with pytest.raises(ValueError, match="need --checkpoint"):
        benchmark.check(Options("cpu", prompts=tmp_path))
    with pytest.raises(ValueError, match="no config"):
        benchmark.check(Options("cpu", checkpoint=tmp_path))
