"""The benchmark's calls into the host's kernels fit their signatures and pose the right problem."""

import dataclasses
import functools
import inspect

import pytest
import torch

from tests.host_double import kda as double
from trtllm_kimi.bench.benchmark import Options
from trtllm_kimi.bench.delta_rule.prefill import problem as kda_problem
from trtllm_kimi.bench.delta_rule.step.problem import StepShape, step_case
from trtllm_kimi.bench.hosts import tensorrt_llm as suite
from trtllm_kimi.bench.results import Metric

SMALL_CASES = {
    "kda-prefill": kda_problem.kda_case(kda_problem.Shape(1, (5, 2)), kda_problem.SLOW),
    "kda-decode": step_case(StepShape(1, 2)),
}


def host_result(name):
    [table] = [each for each in suite.benchmarks() if each.name == name]
    table = dataclasses.replace(table, cases=[SMALL_CASES[name]], metric=Metric.ERROR)
    options = Options(torch.device("cpu"), contenders="TensorRT-LLM")
    table.check(options)
    [result] = table.measure(options).details
    return result


@pytest.mark.parametrize("name", SMALL_CASES)
def test_a_host_that_falls_back_to_fla_is_not_timed(name):
    assert "falls back to FLA" in host_result(name)["absence"]


@pytest.mark.parametrize("name", SMALL_CASES)
def test_a_native_kernel_gets_the_hosts_arguments(monkeypatch, name):
    """The plugin's own dispatch stands in for the native kernels, behind their signatures."""
    from trtllm_kimi_plugin import kda_decode, kda_prefill

    def behind(host_function, stand_in):
        @functools.wraps(host_function)
        def call(**keywords):
            inspect.signature(host_function).bind(**keywords)
            return stand_in(**keywords)

        return staticmethod(call)

    class Native:
        prefill_kernel_path = decode_kernel_path = "optimized"
        prefill_chunk_kda = behind(
            double.KDAKernelDispatch().prefill_chunk_kda, kda_prefill.Prefill().prefill_chunk_kda
        )
        decode_kda = behind(double.run_kda_decode_fusion_cuda, kda_decode.Decode().decode_kda)

    path = "tensorrt_llm._torch.modules.kimi_kda._kda_kernels.KDAKernelDispatch"
    monkeypatch.setattr(path, Native)
    result = host_result(name)
    assert result["absence"] is None and result["failure"] is None
    assert len(result["errors"]) == 2
