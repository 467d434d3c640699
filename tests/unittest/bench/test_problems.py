"""The suites' inputs, exact results and calls of our ops, at sizes that a CPU can check."""

from functools import partial

import pytest
import torch

from tests.numerics import relative_error
from trtllm_kimi.bench.delta_rule.prefill import contenders as kda_contenders
from trtllm_kimi.bench.delta_rule.prefill import pipeline as kda_pipeline
from trtllm_kimi.bench.delta_rule.prefill import problem as kda_problem
from trtllm_kimi.bench.delta_rule.prefill import suite as kda_prefill
from trtllm_kimi.bench.mla.decode import contenders as mla_contenders
from trtllm_kimi.bench.mla.decode import problem as mla_problem
from trtllm_kimi.bench.mla.decode import suite as mla_decode
from trtllm_kimi.ops.delta_rule.inputs import activate
from trtllm_kimi.ops.mla.latent import FP8

CPU = torch.device("cpu")
SMALL = kda_problem.Shape(2, (70, 0, 3), head_size=16)
ONE_ROW = kda_problem.Shape(1, (20,), head_size=16)


@pytest.mark.parametrize("regime", ["FAST", "PARALLEL_KEYS", "SOFTPLUS"])
def test_chunked_float64_results_equal_the_token_loop(regime):
    shape = kda_problem.Shape(2, (1100, 0, 3), head_size=8)
    problem = kda_problem.make_problem(shape, getattr(kda_problem, regime), CPU, torch.float64)
    problem = problem._replace(states=problem.states.double())
    exact = kda_problem.exact_results(problem)
    for got, expected in zip(exact, kda_contenders.ours(problem)(), strict=True):
        assert relative_error(got, expected) < 1e-12


@pytest.mark.parametrize(
    ("regime", "first_channel", "last_channel"),
    [("FAST", -2.5, -2.5), ("SLOW", -2.3e-4, -0.09), ("VERY_SLOW", -5e-5, -5e-5)],
)
def test_regimes_decay_as_documented(regime, first_channel, last_channel):
    shape = kda_problem.Shape(1, (1024,), head_size=8)
    problem = kda_problem.make_problem(shape, getattr(kda_problem, regime), CPU, torch.float64)
    log_decay = activate(problem.inputs).decay.log().mean((0, 1))
    assert log_decay[[0, -1]].tolist() == pytest.approx([first_channel, last_channel], rel=0.05)


@pytest.mark.parametrize(
    ("case", "prepare"),
    [
        (kda_problem.kda_case(SMALL, kda_problem.SLOW), kda_contenders.ours_with_plan),
        (kda_problem.kda_case(SMALL, kda_problem.FAST), kda_contenders.ours_preactivated),
        (kda_pipeline.pipeline_case(SMALL), kda_pipeline.ours),
        (kda_pipeline.pipeline_case(SMALL), kda_pipeline.THREE_OPS.prepare),
        (
            kda_problem.kda_case(ONE_ROW, kda_problem.SLOW),
            partial(kda_contenders.ours_with_snapshots, count=3),
        ),
        (mla_problem.mla_case(mla_problem.Shape(3, (70, 5), 2, 16)), mla_contenders.ours),
    ],
    ids=["planned", "preactivated", "pipeline", "three ops", "snapshots", "mla"],
)
def test_our_calls_solve_their_cases(case, prepare):
    expected = case.expected(case.make_inputs(CPU))
    for got, wanted in zip(prepare(case.make_inputs(CPU))(), expected, strict=True):
        assert relative_error(got, wanted) < 0.01


def test_floors_count_the_bytes_of_the_tensors():
    kda = kda_problem.make_problem(SMALL, kda_problem.SLOW, CPU)
    read = sum(tensor.nbytes for tensor in (*kda.inputs[:5], kda.states))
    assert SMALL.bytes_moved == read + sum(t.nbytes for t in kda_contenders.ours(kda)())

    shape = mla_problem.Shape(3, (128, 64), query_tokens=2)
    mla = mla_problem.make_problem(shape, FP8, CPU)
    [out] = mla_contenders.ours(mla)()
    assert shape.bytes_moved(FP8) == mla.q.nbytes + mla.kv_cache.nbytes + out.nbytes


@pytest.mark.parametrize("suite", [kda_prefill, mla_decode])
def test_no_case_hides_another_of_the_same_name(suite):
    for comparison in suite.benchmarks():
        names = [case.name for case in comparison.cases]
        assert len(set(names)) == len(names), comparison.name
