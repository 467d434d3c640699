"""The executor on four layers with the widths of one TP8 rank of K3, experts included."""

import functools
import gc
import multiprocessing
import os
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch

from trtllm_kimi import (
    LLM,
    KvCacheConfig,
    NGramDecodingConfig,
    RequestOutput,
    SamplingParams,
)
from trtllm_kimi.bench.benchmark import Benchmark, Findings, Measurement, Options, Row
from trtllm_kimi.bench.compilations import record_compilations
from trtllm_kimi.bench.executor.soak import Soak, exceeded, random_tokens, soak_failures
from trtllm_kimi.executor.cross_check import row_errors, solo_errors
from trtllm_kimi.model.random_checkpoint import K3_TP8, write_random_checkpoint
from trtllm_kimi.ops.mla.latent import ROW_DIM

_FEED_FORWARD = {
    "intermediate_size": 4224,
    "routed_expert_hidden_size": 3584,
    "moe_intermediate_size": 384,
    "num_experts": 224,  # A quarter of K3's, so that the checkpoint to write is 2 GB and not 7.
    "num_experts_per_token": 16,
}
_SHARED_PREFIX, _SUFFIX = 8192, 64
_LONG_PROMPT = 262_144
_MIB = 2**20
_ROW_LIMIT = 0.03  # Twice the worst measured. Long contexts average FP8's rounding out.


def benchmarks() -> list[Benchmark]:
    reuse = f"first token of a prompt of {_SHARED_PREFIX} shared tokens and {_SUFFIX} of its own"
    return [
        Measurement("prefix-reuse", reuse, _prefix_reuse, _reuse_llm),
        Measurement("long-prompt", "one prompt, in steps of 8192 tokens", _long_prompt, _long_llm),
        Measurement("soak", "random requests through a cache that is too small", _soak, _soak_llm),
        Measurement("start-up", "LLM(...) in a new process, with default limits", _start_up),
    ]


@functools.cache
def _checkpoint() -> tempfile.TemporaryDirectory[str]:
    folder = tempfile.TemporaryDirectory()
    write_random_checkpoint(Path(folder.name), **K3_TP8, **_FEED_FORWARD)
    return folder


def _llm(options: Options, cache: dict[str, Any], **settings: Any) -> LLM:
    cache_config = KvCacheConfig(dtype="fp8", **cache)
    return LLM(_checkpoint().name, device=options.device, kv_cache_config=cache_config, **settings)


def _bytes(moment: str) -> int:
    """Return the "current" or "peak" bytes of tensors, without the allocator's rounding."""
    return torch.cuda.memory_stats()[f"requested_bytes.all.{moment}"]


def _timed(llm: LLM, prompt: list[int], max_tokens: int = 1) -> tuple[float, RequestOutput]:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, return_generation_logits=True)
    start = time.perf_counter()
    result = llm.generate(prompt, params)
    return time.perf_counter() - start, result


def _checked(errors: torch.Tensor) -> float:
    worst = errors.max().item()
    if worst > _ROW_LIMIT:
        raise RuntimeError(f"logits are off by {worst:.3g}, beyond the limit of {_ROW_LIMIT}")
    return worst


@functools.cache
def _reuse_llm(options: Options) -> LLM:
    return _llm(options, {"enable_block_reuse": True}, max_batch_size=8, max_seq_len=16384)


def _prefix_reuse(options: Options) -> list[Row]:
    llm = _reuse_llm(options)
    runs: dict[str, list[tuple[float, RequestOutput]]] = {"miss": [], "hit": []}
    for trial in range(7):
        for suffix, case in enumerate(runs):
            prompt = random_tokens(_SHARED_PREFIX, trial) + random_tokens(_SUFFIX, 100 + suffix)
            runs[case].append(_timed(llm, prompt))
    return [
        {
            "case": case,
            "tokens reused": min(result.cached_tokens for _, result in timed),
            "ms": 1e3 * statistics.median(seconds for seconds, _ in timed),
            "error against a cold run": _checked(solo_errors(llm, timed[-1][1])),
        }
        for case, timed in runs.items()
    ]


@functools.cache
def _long_llm(options: Options) -> LLM:
    return _llm(options, {}, max_batch_size=1, max_seq_len=_LONG_PROMPT + 64)


def _long_prompt(options: Options) -> Findings:
    llm, rows, scratches = _long_llm(options), list[Row](), list[int]()
    for length in (_LONG_PROMPT // 10, _LONG_PROMPT):
        # The same last token, first as a decode step and then as the end of a context.
        prompt = random_tokens(length - 1, length)
        decoded = _timed(llm, prompt, max_tokens=2)[1].outputs[0]
        gc.collect()  # A discarded model that went during the run would count as scratch.
        torch.cuda.reset_peak_memory_stats()
        seconds, result = _timed(llm, prompt + decoded.token_ids[:1])
        logits = [output.generation_logits for output in (decoded, result.outputs[0])]
        scratches.append(_bytes("peak") - _bytes("current"))
        rows.append(
            {
                "tokens": length,
                "ms": 1e3 * seconds,
                "peak scratch MiB": scratches[-1] / _MIB,
                "latent cache MiB": length * ROW_DIM / _MIB,
                "decode against context": _checked(
                    row_errors(*(x[-1:] for x in logits if x is not None))
                ),
            }
        )
    return Findings(rows, ["scratch grows with the prompt"] if scratches[1] > scratches[0] else [])


def _soak_llm(options: Options) -> LLM:
    """Built anew for the measurement, so that memory is counted from the end of warm-up."""
    cache = {"enable_block_reuse": True, "max_tokens": 32768, "max_snapshot_bytes": 64 * _MIB}
    return _llm(
        options,
        cache | {"mamba_state_cache_interval": 256},
        max_batch_size=128,
        max_num_tokens=4096,
        max_seq_len=2048,
        speculative_config=NGramDecodingConfig(),
    )


def _soak(options: Options) -> Findings:
    gc.collect()  # A discarded model that went during the run would hide any growth.
    torch.cuda.reset_peak_memory_stats()
    llm = _soak_llm(options)
    gc.collect()
    held, peak, reserved = _bytes("current"), _bytes("peak"), torch.cuda.memory_reserved()
    with record_compilations() as compilations:
        figures = Soak().run(llm)
    growth = {
        "kernels built after warm-up": len(compilations),
        "growth of allocated memory, MiB": (_bytes("current") - held) / _MIB,
        "growth of its peak, MiB": (_bytes("peak") - peak) / _MIB,
    }
    failures = soak_failures(figures) + exceeded(growth, dict.fromkeys(growth, 0))
    if not any(name.endswith("graph") for name in figures):
        failures.append("no step was replayed from a graph")
    figures |= growth
    figures["growth of reserved memory, MiB"] = (torch.cuda.memory_reserved() - reserved) / _MIB
    return Findings([{"figure": name, "value": value} for name, value in figures.items()], failures)


def _start_up(options: Options) -> Findings:
    """Files in the kernel cache prove that the cold start compiled and the warm one did not."""
    rows, files = list[Row](), list[set[Path]]()
    with tempfile.TemporaryDirectory() as kernels:
        for case in ("cold", "warm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(_start, _checkpoint().name, kernels, options.device)
                rows.append({"kernel cache": case, **figures.result()})
            files.append(set(Path(kernels).rglob("*cubin*")))
    failures = [] if files[0] else ["the cold start stored no kernel, so it found them elsewhere"]
    if added := files[1] - files[0]:
        failures.append(f"the warm start compiled {len(added)} kernels")
    return Findings(rows, failures)


def _start(model_dir: str, kernel_cache: str, device: torch.device) -> Row:
    """Runs in a process of its own."""
    for name in ("TRITON_CACHE_DIR", "TRTLLM_KIMI_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = os.path.join(kernel_cache, name)
    start = time.perf_counter()
    with record_compilations() as compilations:
        llm = LLM(model_dir, device=device, kv_cache_config=KvCacheConfig(dtype="fp8"))
    return {
        "kernels": len(compilations),
        "warm-up s": llm.warm_up_seconds,
        "with loading s": time.perf_counter() - start,
    }
