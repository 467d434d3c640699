"""Requests that resume from cached pages and a snapshot."""

import pytest

from tests.serving import (
    DEVICES,
    assert_matches_solo_runs,
    assert_nothing_leaked,
    make_llm,
    random_prompt,
    with_logits,
)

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
