"""Helpers for tests that go through `LLM`."""

import random

import pytest
import torch

from trtllm_kimi import LLM, KvCacheConfig, SamplingParams
from trtllm_kimi.executor.cross_check import count_leaks, solo_errors

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]

# The worst relative error of a row of logits: in float32, and in bf16 with a bf16 cache.
ROW_LIMITS = {"cpu": 1e-4, "cuda": 0.05}


def make_llm(model_dir, device="cpu", cache=None, **settings):
    """Return a small `LLM`; `cache` holds the fields of its `KvCacheConfig`."""
    cache_config = KvCacheConfig(**{"tokens_per_block": 16} | (cache or {}))
    small = {"max_batch_size": 4, "max_num_tokens": 256, "max_seq_len": 256}
    return LLM(model_dir, device=device, kv_cache_config=cache_config, **small | settings)


def random_prompt(length, seed=0):
    return random.Random(seed).choices(range(256), k=length)


def with_logits(max_tokens, **fields):
    return SamplingParams(
        max_tokens=max_tokens, ignore_eos=True, return_generation_logits=True, **fields
    )


def output_ids(results):
    return [result.outputs[0].token_ids for result in results]


def assert_matches_solo_runs(llm, results):
    """The solo runs are in float32. In bf16 they would add an error as large as the one tested."""
    is_exact = llm.args.torch_dtype == torch.float32
    solo = llm if is_exact else make_llm(llm._model_dir, max_seq_len=llm.args.max_seq_len)
    for index, result in enumerate(results):
        worst = solo_errors(solo, result).max().item()
        assert worst < ROW_LIMITS[llm.args.device.type], f"request {index} is off by {worst:.3g}"


def assert_nothing_leaked(engine):
    """Every slot and page of an idle engine is free, or belongs to a cached prefix."""
    assert count_leaks(engine.resources) == 0
