"""The executor on four layers with K3's attention dimensions for a TP8 rank.

The model is the demo's without its experts and attention residuals, whose untuned PyTorch would
take more time than the attention.
"""

import functools
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch

from trtllm_kimi import (
    LLM,
    KvCacheConfig,
    NGramDecodingConfig,
    RequestOutput,
    SamplingParams,
)
from trtllm_kimi.bench.benchmark import Benchmark, Measurement, Options, Row
from trtllm_kimi.bench.compilations import record_compilations
from trtllm_kimi.executor.cross_check import FP8_ROW_LIMIT, row_errors, solo_errors
from trtllm_kimi.model.random_checkpoint import K3_TP8, write_random_checkpoint
from trtllm_kimi.ops.latent import ROW_DIM

_SHARED_PREFIX, _SUFFIX = 8192, 64
_LONG_PROMPT = 262_144
_SOAK_REQUESTS, _SOAK_REQUESTS_A_CALL, _SOAK_CHECK_EVERY = 5000, 250, 50
_MIB = 2**20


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
    write_random_checkpoint(
        Path(folder.name), **K3_TP8, first_k_dense_replace=4, attn_res_block_size=None
    )
    return folder


def _llm(options: Options, cache: dict[str, Any], **settings: Any) -> LLM:
    cache_config = KvCacheConfig(dtype="fp8", **cache)
    return LLM(_checkpoint().name, device=options.device, kv_cache_config=cache_config, **settings)


def _tokens(length: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def _timed(llm: LLM, prompt: list[int], max_tokens: int = 1) -> tuple[float, RequestOutput]:
    params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, return_generation_logits=True)
    start = time.perf_counter()
    result = llm.generate(prompt, params)
    return time.perf_counter() - start, result


def _checked(errors: torch.Tensor) -> float:
    worst = errors.max().item()
    if worst > FP8_ROW_LIMIT:
        raise RuntimeError(f"logits are off by {worst:.3g}, beyond the limit of {FP8_ROW_LIMIT}")
    return worst


@functools.cache
def _reuse_llm(options: Options) -> LLM:
    return _llm(options, {"enable_block_reuse": True}, max_batch_size=8, max_seq_len=16384)


def _prefix_reuse(options: Options) -> list[Row]:
    llm = _reuse_llm(options)
    runs: dict[str, list[tuple[float, RequestOutput]]] = {"miss": [], "hit": []}
    for trial in range(7):
        for suffix, case in enumerate(runs):
            prompt = _tokens(_SHARED_PREFIX, trial) + _tokens(_SUFFIX, 100 + suffix)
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


def _long_prompt(options: Options) -> list[Row]:
    llm, rows = _long_llm(options), list[Row]()
    for length in (_LONG_PROMPT // 10, _LONG_PROMPT):
        # The same last token, first as a decode step and then as the end of a context.
        prompt = _tokens(length - 1, length)
        decoded = _timed(llm, prompt, max_tokens=2)[1].outputs[0]
        torch.cuda.reset_peak_memory_stats()
        seconds, result = _timed(llm, prompt + decoded.token_ids[:1])
        logits = [output.generation_logits for output in (decoded, result.outputs[0])]
        scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        rows.append(
            {
                "tokens": length,
                "ms": 1e3 * seconds,
                "peak scratch MiB": scratch / _MIB,
                "latent cache MiB": length * ROW_DIM / _MIB,
                "decode against context": _checked(
                    row_errors(*(x[-1:] for x in logits if x is not None))
                ),
            }
        )
    return rows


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


def _soak_request(index: int) -> tuple[list[int], SamplingParams]:
    """Half the prompts start with one of 16 stems, and a third of the requests sample."""
    draw = random.Random(index)
    stem = draw.randrange(16)
    prompt = _tokens(48 * (stem + 1), stem) if draw.random() < 0.5 else []
    prompt += _tokens(round(1024 ** draw.random()), 16 + index)
    return prompt, SamplingParams(
        max_tokens=round(64 ** draw.random()),
        temperature=draw.choice([0, 0, 1]),
        seed=index,
        ignore_eos=True,
        return_generation_logits=index % _SOAK_CHECK_EVERY == 0,
    )


def _serve_in_calls(llm: LLM) -> tuple[list[RequestOutput], Counter[str]]:
    """Serve the soak's requests. Each call drains, and so passes through the smaller graphs."""
    results: list[RequestOutput] = []
    counts: Counter[str] = Counter()
    for first in range(0, _SOAK_REQUESTS, _SOAK_REQUESTS_A_CALL):
        indices = range(first, first + _SOAK_REQUESTS_A_CALL)
        prompts, params = zip(*map(_soak_request, indices), strict=True)
        served = llm.generate(prompts, params)
        if [len(r.outputs[0].token_ids) for r in served] != [p.max_tokens for p in params]:
            raise RuntimeError("a request returned the wrong number of tokens")
        results += served
        counts.update({f"steps: {path}": count for path, count in llm.stats.steps.items()})
        counts["drafts verified"] += llm.stats.draft_tokens
        counts["drafts accepted"] += llm.stats.accepted_draft_tokens
        counts["steps with a request waiting for pages"] += llm.stats.cache_waits
        counts["snapshots evicted"] += llm.stats.evicted_snapshots
    return results, counts


def _soak(options: Options) -> list[Row]:
    llm = _soak_llm(options)
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    with record_compilations() as compilations:
        start = time.perf_counter()
        results, counts = _serve_in_calls(llm)
        seconds = time.perf_counter() - start

    sample = results[::_SOAK_CHECK_EVERY]
    figures = {
        "requests": len(results),
        "seconds": seconds,
        "prompt tokens": sum(len(result.prompt_token_ids) for result in results),
        "prompt tokens reused": sum(result.cached_tokens for result in results),
        "generated tokens": sum(len(result.outputs[0].token_ids) for result in results),
        **dict(sorted(counts.items())),
        "kernels built after warm-up": len(compilations),
        "growth of allocated memory, MiB": (torch.cuda.memory_allocated() - allocated) / _MIB,
        "growth of reserved memory, MiB": (torch.cuda.memory_reserved() - reserved) / _MIB,
        "requests checked against solo runs": len(sample),
        "worst row of their logits": _checked(torch.cat([solo_errors(llm, r) for r in sample])),
    }
    return [{"figure": name, "value": value} for name, value in figures.items()]


def _start_up(options: Options) -> list[Row]:
    rows = []
    with tempfile.TemporaryDirectory() as kernels:
        for case in ("cold", "warm"):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                figures = process.submit(_start, _checkpoint().name, kernels, options.device)
                rows.append({"kernel cache": case, **figures.result()})
    return rows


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
