"""How far two runs of the same prompts differ."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from trtllm_kimi.bench.benchmark import Row

TOKENS = 64

Answer = list[tuple[int, float]]  # Each greedy token, and its log-probability.


def answer(llm: Any, prompts: Sequence[Any]) -> list[Answer]:
    """Continue texts, lists of ids and chats, in batches, with nothing cached."""
    from trtllm_kimi.hosts.vllm.harness import greedy

    llm.reset_prefix_cache()
    answers: dict[int, Answer] = {}
    chats = {i: prompt["messages"] for i, prompt in enumerate(prompts) if isinstance(prompt, dict)}
    plain = {i: prompt for i, prompt in enumerate(prompts) if i not in chats}
    for chosen, run in ((plain, llm.generate), (chats, llm.chat)):
        if chosen:
            results = run(list(chosen.values()), greedy(TOKENS, logprobs=0), use_tqdm=False)
            for index, result in zip(chosen, results, strict=True):
                pairs = zip(result.outputs[0].token_ids, result.outputs[0].logprobs, strict=True)
                answers[index] = [(token, top[token].logprob) for token, top in pairs]
    return [answers[index] for index in range(len(prompts))]


def compare(expected: Sequence[Answer], got: Sequence[Answer]) -> Row:
    """Compare each pair up to its first different token, after which they answer other texts."""
    shared = [
        list(itertools.takewhile(lambda pair: pair[0][0] == pair[1][0], zip(a, b, strict=True)))
        for a, b in zip(expected, got, strict=True)
    ]
    gaps = [abs(a[1] - b[1]) for pairs in shared for a, b in pairs]
    same = sum(len(pairs) == len(whole) for pairs, whole in zip(shared, expected, strict=True))
    return {
        "same answers": f"{same} of {len(expected)}",
        "same tokens": f"{len(gaps)} of {sum(map(len, expected))}",
        "mean log-probability gap": statistics.fmean(gaps) if gaps else None,
        "largest gap": max(gaps, default=None),
    }
