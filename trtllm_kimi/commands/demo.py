"""`trtllm-kimi demo`."""

import argparse
import random
import shlex
import shutil
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch

from trtllm_kimi import LLM, KvCacheConfig, RequestOutput, SamplingParams
from trtllm_kimi.attention_backend.mla import MLA
from trtllm_kimi.commands.tables import print_rows, tier_rows
from trtllm_kimi.executor.cross_check import FP8_ROW_LIMIT, solo_errors
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.model.random_checkpoint import (
    K3_TP8,
    SMALL,
    make_empty_folder,
    write_random_checkpoint,
)
from trtllm_kimi.ops.runtime.tiers import Tier, force_tier, record_tiers


@dataclass(frozen=True)
class _Scenario:
    """A model, and a batch whose longer prompts are cut across steps while others generate."""

    summary: str
    sizes: dict[str, int]
    cache_dtype: Literal["auto", "fp8"]
    prompt_lengths: tuple[int, ...]
    max_tokens: int
    max_num_tokens: int
    error_limit: float


_GPU = _Scenario(
    summary="K3's attention dimensions for one TP8 rank, in bf16 with an FP8 cache",
    sizes=K3_TP8,
    cache_dtype="fp8",
    prompt_lengths=(1, 17, 64, 65, 150, 333, 700, 2500),
    max_tokens=128,
    max_num_tokens=1024,
    error_limit=FP8_ROW_LIMIT,
)
_CPU = _Scenario(
    summary="small dimensions, in float32",
    sizes=SMALL,
    cache_dtype="auto",
    prompt_lengths=(1, 17, 65, 150),
    max_tokens=12,
    max_num_tokens=64,
    error_limit=1e-4,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help=LlmArgs.model_fields["device"].description)
    parser.add_argument(
        "--save", type=Path, metavar="DIR", help="Keep the model, with a byte-level tokenizer."
    )


def run(args: argparse.Namespace) -> int:
    device = LlmArgs(device=args.device).device
    if args.save:
        make_empty_folder(args.save)
    scenario = _GPU if device.type == "cuda" else _CPU
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print("The weights are seeded random numbers, so the tokens mean nothing.")
    print(f"Model: 3 KDA layers and 1 MLA layer, {scenario.summary}, on {name}.", flush=True)

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        write_random_checkpoint(folder, **scenario.sizes)
        results = _serve(folder, device, scenario)
        if not _check(folder, device, scenario, results) <= scenario.error_limit:
            return 1
        if args.save:
            _save(folder, args.save)
    return 0


def _save(folder: Path, target: Path) -> None:
    """Copy the model into an empty folder, which stays empty if that fails."""
    files = list(folder.iterdir())
    try:
        for file in files:
            shutil.copyfile(file, target / file.name)
    except BaseException:
        for file in files:
            (target / file.name).unlink(missing_ok=True)
        raise
    # scripts/demo leaves the command off PATH, and installs no transformers for a text prompt.
    command = (
        ["trtllm-kimi"] if shutil.which("trtllm-kimi") else [sys.executable, "-m", "trtllm_kimi"]
    )
    command += ["generate", str(target), "--token-ids", "1,2,3"]
    print(f"\nSaved the model. Try: {shlex.join(command)}")


def _load(folder: Path, device: torch.device, scenario: _Scenario, **settings: Any) -> LLM:
    longest = max(scenario.prompt_lengths) + scenario.max_tokens
    return LLM(folder, device=device, max_seq_len=longest, **settings)


def _serve(folder: Path, device: torch.device, scenario: _Scenario) -> list[RequestOutput]:
    generator = random.Random(0)
    prompts = [generator.choices(range(256), k=length) for length in scenario.prompt_lengths]
    params = SamplingParams(
        max_tokens=scenario.max_tokens, ignore_eos=True, return_generation_logits=True
    )
    with record_tiers() as tiers:
        llm = _load(
            folder,
            device,
            scenario,
            max_batch_size=len(prompts),
            max_num_tokens=scenario.max_num_tokens,
            kv_cache_config=KvCacheConfig(dtype=scenario.cache_dtype),
        )
        start = time.perf_counter()
        results = llm.generate(prompts, params)
        seconds = time.perf_counter() - start

    lengths = ", ".join(map(str, scenario.prompt_lengths))
    print(f"Batch: prompts of {lengths} tokens, in steps of {scenario.max_num_tokens} at most.")
    print_rows("Steps", [(path, str(count)) for path, count in llm.stats.steps.items()])
    print_rows("MLA libraries", _attention_libraries(llm))
    print_rows("Kernels", tier_rows(tiers))
    read, written = sum(scenario.prompt_lengths), len(prompts) * scenario.max_tokens
    speeds = [
        ("time", f"{seconds:.3f} s for {read} prompt tokens and {written} generated"),
        ("all tokens a second", f"{(read + written) / seconds:,.0f}"),
        ("generated tokens a second", f"{written / seconds:,.0f}"),
    ]
    print_rows("Speed", speeds)
    return results


def _attention_libraries(llm: LLM) -> list[tuple[str, str]]:
    layers = [module for module in llm._engine.runner.model.modules() if isinstance(module, MLA)]
    return sorted({choice for layer in layers for choice in layer.fmha_manager.selections})


def _check(
    folder: Path, device: torch.device, scenario: _Scenario, results: list[RequestOutput]
) -> float:
    """Print the errors of the generated tokens' logits, and return the worst."""
    with force_tier(Tier.REFERENCE):
        reference = _load(
            folder,
            device,
            scenario,
            dtype="float32",
            max_batch_size=1,
            max_num_tokens=512,
            cuda_graph_config=None,
        )
        errors = torch.cat([solo_errors(reference, result) for result in results])
    worst = errors.max().item()
    verdict = "within" if worst <= scenario.error_limit else "FAILED: beyond"
    rows = [
        ("median row", f"{errors.median():.2g}"),
        ("worst row", f"{worst:.2g} ({verdict} the limit of {scenario.error_limit:g})"),
    ]
    print_rows("Relative error of the logits, against the float32 reference run alone", rows)
    return worst
