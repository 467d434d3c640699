"""N-gram drafts, and that speculation changes no output."""

import numpy as np
import pytest

from tests.serving import (
    DEVICES,
    assert_matches_solo_runs,
    make_llm,
    output_ids,
    random_prompt,
    with_logits,
)
from trtllm_kimi import NGramDecodingConfig
from trtllm_kimi.executor.ngram import draft_tokens


@pytest.mark.parametrize(
    ("tokens", "ngram_size", "draft"),
    [
        ([1], 2, None),
        ([1, 2, 3], 2, None),
        ([1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 1, 2], 2, [3, 4, 5]),  # The longest match wins,
        ([1, 2, 3, 4, 5, 9, 2, 6, 7, 8, 1, 2], 1, [6, 7, 8]),  # then the latest.
        ([2, 3, 4, 5, 2], 4, [3, 4, 5]),
        ([7, 1, 2, 1], 2, [2, 1, 2]),
        ([4, 4], 3, [4, 4, 4]),
    ],
)
def test_the_draft_continues_an_earlier_match(tokens, ngram_size, draft):
    config = NGramDecodingConfig(max_draft_len=3, max_matching_ngram_size=ngram_size)
    got = draft_tokens(np.array(tokens), config)
    assert (None if got is None else got.tolist()) == draft


@pytest.mark.parametrize(
    "sampling", [{}, {"temperature": 0.8, "seed": 3}], ids=["greedy", "seeded"]
)
def test_output_equals_that_without_speculation(model_dir, sampling):
    prompts = [[7, 8, 9] * 5, list(range(0, 256, 8)), [1]]
    params = with_logits(10, **sampling)
    expected = output_ids(make_llm(model_dir).generate(prompts, params))
    llm = make_llm(model_dir, max_num_tokens=20, speculative_config=NGramDecodingConfig())
    assert output_ids(llm.generate(prompts, params)) == expected


@pytest.mark.parametrize("device", DEVICES)
def test_every_count_of_kept_drafts_and_steps_without_any(model_dir, device, monkeypatch):
    """Random weights seldom repeat themselves, so the drafts here come from a previous run."""
    prompts = [random_prompt(13, 1), random_prompt(2, 2)]
    outputs = output_ids(make_llm(model_dir, device).generate(prompts, with_logits(24)))
    futures = {
        prompt[0]: prompt + output + [0] * 3
        for prompt, output in zip(prompts, outputs, strict=True)
    }
    right_drafts = {first: iter([3, None, 0, 1, None, 2] * 4) for first in futures}

    def drafter(tokens, config):
        right = next(right_drafts[tokens[0]])
        if right is None:
            return None
        draft = np.array(futures[tokens[0]][len(tokens) :][:3], dtype=np.int32)
        draft[right:] ^= 1
        return draft

    monkeypatch.setattr("trtllm_kimi.executor.scheduler.draft_tokens", drafter)
    llm = make_llm(model_dir, device, speculative_config=NGramDecodingConfig(max_draft_len=3))
    results = llm.generate(prompts, with_logits(24))
    assert 0 < llm.stats.accepted_draft_tokens < llm.stats.draft_tokens
    assert {path.split(",")[0] for path in llm.stats.steps} == {"context", "decode", "verify"}
    assert_matches_solo_runs(llm, results)
    if device == "cpu":  # In bf16 a near tie may go the other way.
        assert output_ids(results) == outputs
