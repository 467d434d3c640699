"""How far two runs of the same prompts differ."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

from trtllm_kimi.bench.benchmark import Row

TOKENS = 64

Answer = list[tuple[int, float]]  # Each greedy token, and its log-probability.


def answer(llm: Any, prompts: Sequence[str | tuple[int, ...]]) -> list[Answer]:
    """Continue the prompts in one batch, with nothing cached."""
    from trtllm_kimi.hosts.vllm.harness import greedy

    llm.reset_prefix_cache()
    inputs = [p if isinstance(p, str) else {"prompt_token_ids": list(p)} for p in prompts]
    outputs = [
        r.outputs[0] for r in llm.generate(inputs, greedy(TOKENS, logprobs=0), use_tqdm=False)
    ]
    return [
        [(token, top[token].logprob) for token, top in zip(o.token_ids, o.logprobs, strict=True)]
        for o in outputs
    ]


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
