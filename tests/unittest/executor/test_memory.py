"""Warm-up's reach, the bounds on a step's memory, and refusals before anything is allocated."""

import json
from pathlib import Path

import pytest
import torch

from tests.cross_compile import compile_in_subprocess
from tests.serving import DEVICES, ROW_LIMITS, make_llm, output_ids, random_prompt, with_logits
from trtllm_kimi import LLM
from trtllm_kimi.executor import memory, sampler
from trtllm_kimi.executor.cross_check import row_errors


def test_warm_up_reaches_every_portable_variant_and_the_peak_of_memory(model_dir):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("outrun_warm_up.py")
    assert compile_in_subprocess("sm90", str(script), str(model_dir)) == []


@pytest.mark.parametrize("device", DEVICES)
def test_context_logits_leave_the_device_in_slices(model_dir, device, monkeypatch):
    llm = make_llm(model_dir, device, max_num_tokens=64, max_seq_len=64)
    prompts = [random_prompt(3), random_prompt(21, 1), random_prompt(9, 2)]
    params = [with_logits(1, return_context_logits=len(prompt) != 9) for prompt in prompts]
    whole, rows = llm.generate(prompts, params), []
    head = llm._engine.runner.model.lm_head
    head.register_forward_hook(lambda *call: rows.append(len(call[-1])))
    monkeypatch.setattr("trtllm_kimi.executor.settings._LOGIT_SLICE", 10)
    sliced = llm.generate(prompts, params)

    def logits(results):
        parts = [result.context_logits for result in results[:2]]
        return torch.cat(parts + [result.outputs[0].generation_logits for result in results])

    assert rows == [10, 10, 7]
    assert row_errors(logits(sliced), logits(whole)).max() < ROW_LIMITS[device]


def test_drawing_in_slices_changes_no_token(model_dir, monkeypatch):
    llm = make_llm(model_dir)
    params = [with_logits(2, temperature=min(seed, 1), seed=seed) for seed in range(4)]
    whole = output_ids(llm.generate([[1]] * 4, params))
    monkeypatch.setattr(sampler, "MAX_DRAWN_LOGITS", 2 * 258)
    assert output_ids(llm.generate([[1]] * 4, params)) == whole
    assert len(set(map(tuple, whole))) == 4


@pytest.mark.parametrize(
    ("meminfo", "container_limit"),
    [("MemTotal: 99999999 kB\nMemAvailable:    9766 kB\n", "max\n"), ("", "10000000\n")],
)
def test_the_cpus_memory_is_what_the_process_may_take(
    model_dir, tmp_path, monkeypatch, meminfo, container_limit
):
    for name, text in (("_MEMINFO", meminfo), ("_CGROUP_LIMIT", container_limit)):
        (tmp_path / name).write_text(text)
        monkeypatch.setattr(memory, name, tmp_path / name)
    with pytest.raises(ValueError, match=r"logits and sampling .* but cpu has 0\.01 GB available"):
        make_llm(model_dir)


def test_mxfp4_experts_are_charged_for_one_copy_of_their_pairs(model_copy, monkeypatch):
    """8,192 tokens' 16 pairs of 384 + 3,584 values are 1.04 GB in bf16; the rest is 0.15 GB."""
    config = json.loads((model_copy / "config.json").read_text())
    sizes = {"moe_intermediate_size": 384, "routed_expert_hidden_size": 3584}
    config["text_config"] |= {"num_experts": 16, "num_experts_per_token": 16, **sizes}
    (model_copy / "config.json").write_text(json.dumps(config))
    (model_copy / "model.safetensors").unlink()
    monkeypatch.setattr(memory, "_available_bytes", lambda device: 0)
    with pytest.raises(ValueError, match=r"a step's activations 1\.19 GB"):
        LLM(model_copy, device="cpu", dtype="bfloat16", max_num_tokens=8192)
