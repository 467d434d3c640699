"""The tables: which engines start, and which steps they time."""

import dataclasses
import functools
import importlib.util
import json
import re
import shlex
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from trtllm_kimi import SamplingParams
from trtllm_kimi.bench.benchmark import Benchmark, Options, Row, Table
from trtllm_kimi.bench.hosts.vllm import agreement, models
from trtllm_kimi.bench.hosts.vllm.engine import Engine
from trtllm_kimi.bench.hosts.vllm.runs import STOCK, Run, run_alone, run_beside_stock, step_table
from trtllm_kimi.bench.hosts.vllm.steps import Step
from trtllm_kimi.commands.prompt_file import read_prompts

_HIT = 67584  # A whole number of vLLM's blocks for each of these models and caches.
_LONG_DECODE, _WIDE_DECODE, _PREFILL = Step(8, 131072), Step(128, 4096), Step(1, 0, 8192)
_ALL_STEPS = (
    *(Step(1, 0, 512), _PREFILL, Step(1, 0, 32768), Step(1, _HIT, 64), Step(1, _HIT, 400)),
    *(Step(1, 1024), Step(32, 8192), _WIDE_DECODE, _LONG_DECODE),
)
_RANK = {
    "load_format": "dummy",
    "skip_tokenizer_init": True,
    "language_model_only": True,
    "max_num_batched_tokens": 8192,
    "max_num_seqs": 128,
    "max_model_len": 133120,
    "kv_cache_memory_bytes": 7 << 29,
    "gpu_memory_utilization": 0.02,  # With the cache's size given, only a check at the start.
    "compilation_config": {  # Of vLLM's default graphs, those that these steps use.
        "prefill_cudagraph_capture_token_sizes": [40, 64, 400, 512],
        "decode_cudagraph_capture_request_sizes": [1, 8, 32, 64, 128],
    },
}
_DRAFTS = {
    "scheduler_cls": "trtllm_kimi.hosts.vllm.harness.RaggedScheduler",
    "speculative_config": {
        "method": "ngram",
        "num_speculative_tokens": 3,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_length": 2.5,
    },
}
_STOCK, _OURS = Engine(STOCK, False, {}), Engine("ours", True, {})
_OURS_FP8 = Engine("ours, FP8 cache", True, {"kv_cache_dtype": "fp8"})
_DRAFTING = (
    Engine(STOCK, False, _DRAFTS),
    Engine("ours", True, _DRAFTS),
    Engine("vLLM, replayssm", False, _DRAFTS | {"use_replayssm": True}),
    Engine("ours, replayssm", True, _DRAFTS | {"use_replayssm": True}),
)


@dataclasses.dataclass
class RankSteps:
    """A table of one rank's steps, on dummy weights."""

    name: str
    title: str
    config: Callable[[], models.Config]
    engines: Sequence[Engine]
    steps: Sequence[Step]

    def check(self, options: Options) -> None:
        _require_vllm()

    def measure(self, options: Options) -> Table:
        steps = _chosen(self.steps, options)
        runs: dict[str, Run] = {}
        if options.checkpoint is None and steps:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(self.config()), encoding="utf-8")
                engines = _engines(self.engines, options, _RANK | {"model": folder})
                runs = run_beside_stock(engines, steps)
        return step_table(self.name, self.title, steps, runs)


class CheckpointSteps:
    """The same steps on the user's checkpoint, or with `agreement` its answers to their prompts."""

    def __init__(self, name: str) -> None:
        self.name = name

    def check(self, options: Options) -> None:
        _require_vllm()
        if options.checkpoint is None and (options.prompts or options.engine_args):
            raise ValueError("--prompts and --engine-args need --checkpoint")
        if options.checkpoint is not None and not (options.checkpoint / "config.json").is_file():
            raise ValueError(f"{options.checkpoint} is not a checkpoint folder: no config.json")

    def measure(self, options: Options) -> Table:
        runs = {} if options.checkpoint is None else _checkpoint_runs(options)
        if self.name == "checkpoint":
            return step_table(
                self.name, f"{options.checkpoint}", _chosen(_ALL_STEPS, options), runs
            )
        answers = {name: each for run in runs.values() for name, each in run.answers.items()}
        expected = answers.pop(STOCK, [])
        rows: list[Row] = [
            {"against vLLM": name, **agreement.compare(expected, got)}
            for name, got in answers.items()
            if expected
        ]
        return Table(self.name, f"{agreement.TOKENS} greedy tokens for each prompt", rows)


def benchmarks() -> list[Benchmark]:
    both, drafts = (_STOCK, _OURS), (Step(64, 4096), Step(16, 32768, ragged=True))
    caches, ep8_steps = (*both, _OURS_FP8), (Step(1, 0, 512), _PREFILL, _WIDE_DECODE)
    linear_steps = (_PREFILL, _WIDE_DECODE, _LONG_DECODE)
    return [
        RankSteps("k3-tp8", "K3 TP8", models.k3_tp8, caches, _ALL_STEPS),
        RankSteps("k3-drafts", "K3 TP8 with three drafts", models.k3_tp8, _DRAFTING, drafts),
        RankSteps("k3-ep8", "K3 EP8", models.k3_ep8, both, ep8_steps),
        RankSteps("linear-tp2", "Kimi Linear TP2", models.kimi_linear_tp2, both, linear_steps),
        CheckpointSteps("checkpoint"),
        CheckpointSteps("agreement"),
    ]


def _require_vllm() -> None:
    if importlib.util.find_spec("vllm") is None:
        raise ValueError("the vllm suite needs vLLM, which is not installed")


def _chosen(steps: Sequence[Step], options: Options) -> list[Step]:
    return [step for step in steps if re.search(options.cases, str(step))]


@functools.cache
def _checkpoint_runs(options: Options) -> dict[str, Run]:
    """Both tables come from one start of each engine, which takes minutes for a real model."""
    records = read_prompts(options.prompts, SamplingParams()) if options.prompts else []
    # Stock vLLM cannot start these models with an FP8 cache on Hopper.
    both = _STOCK._replace(arguments={"kv_cache_dtype": "auto"}), _OURS
    engines = _engines(both, options, {"model": str(options.checkpoint)})
    return run_alone(engines, _chosen(_ALL_STEPS, options), [each.prompt for each in records])


def _engines(engines: Sequence[Engine], options: Options, common: dict[str, Any]) -> list[Engine]:
    """Return the chosen engines with all their arguments, and leave the GPU's memory to them."""
    torch.cuda.empty_cache()
    command_line = shlex.split(options.engine_args)
    return [
        engine._replace(arguments=common | engine.arguments, command_line=command_line)
        for engine in engines
        if re.search(options.contenders, engine.name)
    ]
