"""Both golden checkpoints, end to end: logits and greedy tokens."""

import pytest
import torch
from safetensors.torch import load_file

from tests.numerics import relative_error
from tests.serving import make_llm
from trtllm_kimi import CudaGraphConfig, NGramDecodingConfig, SamplingParams
from trtllm_kimi.executor.cross_check import row_errors
from trtllm_kimi.mamba import ProjectionConfig

CASES = range(6)
PARAMS = SamplingParams(
    max_tokens=16, temperature=0, return_context_logits=True, return_generation_logits=True
)
# The worst relative error of a row of logits, and of a whole case.
LIMITS = {"float32": (1e-4, 1e-4), "auto": (0.05, 0.03), "fp8": (0.13, 0.065)}


@pytest.fixture(params=["kimi-k3-tiny", "kimi-linear-tiny"])
def golden_dir(request, shared_dir):
    return shared_dir / "golden" / request.param


def check_golden(golden_dir, batching, limits, cache_dtype="auto", **settings):
    expected = load_file(golden_dir / "expected.safetensors")
    prompts = [expected[f"case{i}.input_ids"].tolist() for i in CASES]
    llm = make_llm(
        golden_dir,
        cache={"dtype": cache_dtype, "tokens_per_block": 64},
        max_batch_size=len(CASES),
        max_num_tokens=37 if batching == "cut" else 512,
        **settings,
    )
    if batching == "alone":
        results = [llm.generate(prompt, PARAMS) for prompt in prompts]
    else:
        results = llm.generate(prompts, PARAMS)

    worst_row = worst_case = 0.0
    for i, result in zip(CASES, results, strict=True):
        completion, logits = result.outputs[0], expected[f"case{i}.logits"]
        assert completion.token_ids == expected[f"case{i}.greedy_ids"].tolist(), f"case {i}"
        got = torch.cat([result.context_logits, completion.generation_logits[1:]])
        first = row_errors(completion.generation_logits[:1], logits[[len(prompts[i]) - 1]])
        worst_row = max(worst_row, row_errors(got, logits).max().item(), first.item())
        worst_case = max(worst_case, relative_error(got, logits))
    print(f"worst row {worst_row:.2g}, worst case {worst_case:.2g}")
    assert worst_row < limits[0]
    assert worst_case < limits[1]
    return llm.stats.steps


@pytest.mark.parametrize("batching", ["alone", "batched", "cut"])
def test_float32_on_the_cpu(golden_dir, batching):
    steps = check_golden(golden_dir, batching, LIMITS["float32"], device="cpu")
    assert ("mixed, eager" in steps) == (batching == "cut")


@pytest.mark.gpu
@pytest.mark.parametrize("batching", ["alone", "batched", "cut"])
@pytest.mark.parametrize("path", ["eager", "graph"])
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_bf16_on_the_gpu(golden_dir, cache_dtype, path, batching):
    graphs = CudaGraphConfig() if path == "graph" else None
    steps = check_golden(
        golden_dir,
        batching,
        LIMITS[cache_dtype],
        cache_dtype,
        device="cuda",
        cuda_graph_config=graphs,
    )
    assert {name for name in steps if name.startswith("decode")} == {f"decode, {path}"}


@pytest.mark.gpu
@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_speculation_on_the_gpu(golden_dir, cache_dtype):
    steps = check_golden(
        golden_dir,
        "cut",
        LIMITS[cache_dtype],
        cache_dtype,
        device="cuda",
        speculative_config=NGramDecodingConfig(),
    )
    assert "verify, graph" in steps


@pytest.mark.gpu
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("strategy", ["merged_low_rank", "composed"])
def test_projection_strategies_on_the_gpu(golden_dir, strategy, overlap):
    projection = ProjectionConfig(strategy=strategy, overlap=overlap)
    check_golden(golden_dir, "cut", LIMITS["auto"], device="cuda", kda_projection_config=projection)
