"""Requests that resume from cached pages and a snapshot."""

import sys

import pytest
import torch

from tests.serving import (
    DEVICES,
    assert_matches_solo_runs,
    assert_nothing_leaked,
    make_llm,
    random_prompt,
    with_logits,
)
from trtllm_kimi import KvCacheConfig
from trtllm_kimi.attention_backend.cache import PagedLatentCache
from trtllm_kimi.executor.request import Request
from trtllm_kimi.executor.resources import ResourceManager
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.free_list import FreeList

REUSE = {"enable_block_reuse": True, "mamba_state_cache_interval": 32}


def reused(llm, *prompts):
    return [result.cached_tokens for result in llm.generate(prompts, with_logits(1))]


@pytest.mark.parametrize("device", DEVICES)
def test_hits_give_a_cold_runs_logits(model_dir, device):
    llm = make_llm(model_dir, device, cache=REUSE, max_num_tokens=40)
    base = random_prompt(50)
    assert reused(llm, base) == [0]
    # Tails shorter than the convolution window, in one step, from the same two snapshots.
    prompts = [[*base[:48], 1], [*base[:48], 2, 3], [*base[:32], 4], base[:48]]
    results = llm.generate(prompts, with_logits(3))
    assert [result.cached_tokens for result in results] == [48, 48, 32, 32]
    assert_nothing_leaked(llm._engine)
    assert_matches_solo_runs(llm, results)


def test_a_branch_between_snapshots_gets_one_of_its_own(model_dir):
    llm = make_llm(model_dir, cache=REUSE)
    shared = random_prompt(20)
    hits = [reused(llm, shared + random_prompt(14, seed))[0] for seed in (1, 2, 3)]
    assert hits == [0, 0, 16]


def test_equal_pages_after_different_ones_are_no_hit(model_dir):
    llm = make_llm(model_dir, cache=REUSE)
    tail = random_prompt(17)
    assert reused(llm, [1] * 16 + tail) + reused(llm, [2] * 16 + tail) == [0, 0]


def test_context_logits_need_the_whole_prompt(model_dir):
    llm = make_llm(model_dir, cache=REUSE)
    reused(llm, random_prompt(17))
    result = llm.generate(random_prompt(17), with_logits(1, return_context_logits=True))
    assert (result.cached_tokens, len(result.context_logits)) == (0, 17)


def test_the_least_recently_used_snapshot_leaves_the_budget(model_dir):
    snapshot_bytes = 3 * 4 * (2 * 128 * 128 + 3 * 256 * 3)
    llm = make_llm(model_dir, cache=REUSE | {"max_snapshot_bytes": 3 * snapshot_bytes - 1})
    a, b, c = (random_prompt(17, seed) for seed in range(3))
    assert [reused(llm, prompt)[0] for prompt in (a, b, a, c)] == [0, 0, 16, 0]
    assert llm.stats.evicted_snapshots == 1
    assert reused(llm, a, c, b) == [16, 16, 0]


def test_cached_pages_give_way_to_a_request(model_dir):
    llm = make_llm(model_dir, cache=REUSE | {"max_tokens": 32})
    reused(llm, random_prompt(17, 1))
    assert reused(llm, random_prompt(30, 2)) == [0]
    assert (llm.stats.evicted_snapshots, llm.stats.cache_waits) == (1, 0)
    assert_nothing_leaked(llm._engine)


def count_lines_run(function):
    """Measure work in lines of Python, which unlike time is the same on every run."""
    count, previous = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def bookkeeper(num_pages, num_snapshots):
    cache = KvCacheConfig(tokens_per_block=16, **REUSE)
    args = LlmArgs(device="cpu", max_batch_size=2, kv_cache_config=cache)
    pages = PagedLatentCache([], num_pages, tokens_per_block=16, dtype=torch.float32, device="cpu")
    return ResourceManager(args, FreeList(2 + num_snapshots, "slots"), pages)


def long_request(length):
    return Request(range(length), with_logits(1), length + 1, ())


@pytest.mark.parametrize("num_snapshots", [1, 8])
def test_bookkeeping_is_linear_in_the_prompt(num_snapshots):
    def prefill(length):
        resources, request = bookkeeper(length // 16, num_snapshots), long_request(length)
        assert resources.admit(request)
        while request.is_context:
            request.num_cached += len(resources.context_row(request, 64).token_ids)
            resources.prefix_cache.finish_step()
        resources.release(request)

    assert count_lines_run(lambda: prefill(8192)) < 9 * count_lines_run(lambda: prefill(1024))


def test_a_waiting_request_is_looked_up_again_only_after_a_change(monkeypatch):
    resources, running, waiting = bookkeeper(64, 1), long_request(1024), long_request(1000)
    assert resources.admit(running) and not resources.admit(waiting)
    with monkeypatch.context() as patch:
        patch.setattr(resources.prefix_cache, "find", lambda _: pytest.fail("looked up"))
        resources.prefix_cache.finish_step()
        assert not resources.admit(waiting)
    resources.release(running)
    assert resources.admit(waiting)
