"""The tables: which engines start, and which steps they time."""

import contextlib
import dataclasses
import functools
import importlib.util
import json
import re
import shlex
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trtllm_kimi import SamplingParams
from trtllm_kimi.bench.benchmark import Benchmark, Options, Row, Table
from trtllm_kimi.bench.hosts.vllm import agreement, models, turns
from trtllm_kimi.bench.hosts.vllm.process import in_new_process, new_process
from trtllm_kimi.bench.hosts.vllm.steps import DoesNotFitError, Step, Timer, Timing
from trtllm_kimi.commands.prompt_file import read_prompts

_HIT = 67584  # A whole number of vLLM's blocks for each of these models and caches.
_LONG_DECODE, _WIDE_DECODE, _PREFILL = Step(8, 131072), Step(128, 4096), Step(1, 0, 8192)
_DECODES = (Step(1, 1024), Step(32, 8192), _WIDE_DECODE, _LONG_DECODE)
_ALL_STEPS = (
    *(Step(1, 0, 512), _PREFILL, Step(1, 0, 32768), Step(1, _HIT, 64), Step(1, _HIT, 400)),
    *_DECODES,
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


class Engine(NamedTuple):
    """One way to start a model. The first of a table is the one that the others are held to."""

    name: str
    plugin: bool
    arguments: dict[str, Any]


class Run(NamedTuple):
    """What an engine gave. A step that did not fit has the reason for a timing."""

    timings: dict[Step, Timing | str]
    calls: dict[str, dict[str, int]]
    answers: dict[str, list[agreement.Answer]]
    built_late: Sequence[str] = ()  # Our kernels that the warm-up missed.


_STOCK, _OURS = Engine("vLLM", False, {}), Engine("ours", True, {})
_OURS_FP8 = Engine("ours, FP8 cache", True, {"kv_cache_dtype": "fp8"})
_DRAFTING = (
    Engine("vLLM", False, _DRAFTS),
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
            with self._arguments() as arguments:
                runs = _run_engines(self.engines, options, (), arguments, steps)
        return _step_table(self.name, self.title, self.engines, runs)

    @contextlib.contextmanager
    def _arguments(self) -> Iterator[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(self.config()), encoding="utf-8")
            yield _RANK | {"model": folder}


class RankTurns(RankSteps):
    """Wall times of decodes, from engines that are all on the GPU at once."""

    def measure(self, options: Options) -> Table:
        table = Table(self.name, f"{self.title}, in {turns.TURNS} turns (µs a step)", [])
        engines = [each for each in self.engines if re.search(options.contenders, each.name)]
        steps = _chosen(self.steps, options)
        if options.checkpoint is not None or not steps or not engines:
            return table
        torch.cuda.empty_cache()
        with self._arguments() as arguments, contextlib.ExitStack() as stack:
            processes = {e.name: stack.enter_context(new_process(e.plugin)) for e in engines}
            starts = [
                processes[e.name].submit(turns.start, arguments | e.arguments) for e in engines
            ]
            for start in starts:
                start.result()
            for step in steps:
                table.rows += turns.compare(processes, step)
        return table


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
            return _step_table(self.name, f"{options.checkpoint}", (_STOCK, _OURS), runs)
        answers = {name: each for run in runs.values() for name, each in run.answers.items()}
        expected = answers.pop(_STOCK.name, [])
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
        RankTurns("k3-turns", "K3 TP8 with 128 experts", models.k3_few_experts, caches, _DECODES),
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
    command_line = shlex.split(options.engine_args)
    # Stock vLLM cannot start these models with an FP8 cache on Hopper.
    engines = (_STOCK._replace(arguments={"kv_cache_dtype": "auto"}), _OURS)
    arguments = {"model": str(options.checkpoint)}
    return _run_engines(engines, options, command_line, arguments, _chosen(_ALL_STEPS, options))


def _run_engines(
    engines: Sequence[Engine],
    options: Options,
    command_line: Sequence[str],
    arguments: dict[str, Any],
    steps: Sequence[Step],
) -> dict[str, Run]:
    records = read_prompts(options.prompts, SamplingParams()) if options.prompts else []
    prompts = [record.prompt for record in records]
    torch.cuda.empty_cache()  # vLLM wants nearly all of the GPU.
    return {
        engine.name: in_new_process(
            _run, engine, command_line, arguments, steps, prompts, plugin=engine.plugin
        )
        for engine in engines
        if re.search(options.contenders, engine.name)
    }


def _run(
    engine: Engine,
    command_line: Sequence[str],
    arguments: dict[str, Any],
    steps: Sequence[Step],
    prompts: Sequence[Any],
) -> Run:
    from trtllm_kimi.hosts.vllm.harness import start

    llm, answers = start(command_line, **arguments | engine.arguments), {}
    warm = llm.collective_rpc("kernel_use")[0]
    if arguments.get("load_format") == "dummy":
        llm.collective_rpc("spread_routes")
    if prompts:
        answers[engine.name] = agreement.answer(llm, prompts)
        if not engine.plugin:  # How far vLLM differs from itself is the yardstick.
            singly = [agreement.answer(llm, [prompt])[0] for prompt in prompts]
            answers[f"{engine.name}, one prompt at a time"] = singly
    timer, timings = Timer(llm), dict[Step, Timing | str]()
    for step in steps:
        try:
            timings[step] = timer.time(step)
        except DoesNotFitError as error:
            timings[step] = str(error)
    used = llm.collective_rpc("kernel_use")[0]
    return Run(timings, used["calls"], answers, sorted({*used["builds"]} - {*warm["builds"]}))


def _step_table(name: str, title: str, engines: Sequence[Engine], runs: dict[str, Run]) -> Table:
    table = Table(name, f"{title} (µs a step)", [])
    for step in next(iter(runs.values())).timings if runs else ():
        stock = runs[_STOCK.name].timings[step] if _STOCK.name in runs else None
        for engine, run in runs.items():
            timing = run.timings[step]
            if isinstance(timing, str):
                table.notes.append(f"{step}, {engine}: {timing}")
                continue
            row: Row = {"step": str(step), "engine": engine, "busy": timing.busy}
            row |= {"wall": timing.wall, "KDA": timing.kda}
            if isinstance(stock, Timing) and timing is not stock:
                row["vLLM's busy / this"] = stock.busy / timing.busy
                row["vLLM's wall / this"] = stock.wall / timing.wall
            table.rows.append(row)
            table.details.append({"step": str(step), "engine": engine, "kernels": timing.kernels})
    idle = [e.name for e in engines if e.plugin and e.name in runs and not runs[e.name].calls]
    table.failures = [f"{each}: none of our kernels ran; vLLM's log says why" for each in idle]
    for engine, run in runs.items():
        table.failures += [f"{engine}: built after warm-up: {each}" for each in run.built_late]
    return table
