"""Random requests through a cache that is too small, and the proof that this tested something."""

import random
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch

from trtllm_kimi import LLM, RequestOutput, SamplingParams
from trtllm_kimi.executor.cross_check import (
    count_leaks,
    count_wrong_choices,
    solo_errors,
)

Figures = dict[str, float]

# Decode rounds MLA's queries and weights to FP8, and the solo run, being one context, does not. The
# worst of some 1,500 rows is 0.043 on an H100; the rest allows for other tilings.
_ROW_LIMIT = 0.07

_WAITS, _EVICTED = "steps with a request waiting for pages", "snapshots evicted"
_ACCEPTED, _REUSED = "drafts accepted", "prompt tokens reused"
_CHECKED_HITS, _WORST = "those that reused a prefix", "worst row of their logits"
_WRONG_CHOICES = "their tokens that their logits did not choose"
_LOST, _LEAKED = "requests with a wrong prompt or length", "slots and pages leaked"


def random_tokens(length: int, seed: int) -> list[int]:
    return np.random.default_rng(seed).integers(256, size=length).tolist()


@dataclass(frozen=True)
class Soak:
    """A workload in which half the prompts start with a shared stem, and a third sample."""

    requests: int = 5000
    requests_a_call: int = 250  # Each call drains, and so passes through the smaller graphs.
    check_every: int = 50
    stems: int = 16
    stem_step: int = 48  # The stems' lengths are its multiples.
    longest_tail: int = 1024
    longest_output: int = 64

    def request(self, index: int) -> tuple[list[int], SamplingParams]:
        draw = random.Random(index)
        stem = draw.randrange(self.stems)
        prompt = random_tokens(self.stem_step * (stem + 1), stem) if draw.random() < 0.5 else []
        prompt += random_tokens(round(self.longest_tail ** draw.random()), self.stems + index)
        return prompt, SamplingParams(
            max_tokens=round(self.longest_output ** draw.random()),
            temperature=draw.choice([0, 0, 1]),
            seed=index,
            ignore_eos=True,
            return_generation_logits=index % self.check_every == 0,
        )

    def run(self, llm: LLM) -> Figures:
        """Serve the requests, then check a sample of them. Only the serving is timed."""
        results: list[RequestOutput] = []
        counts: Counter[str] = Counter()
        start = time.perf_counter()
        for first in range(0, self.requests, self.requests_a_call):
            indices = range(first, min(first + self.requests_a_call, self.requests))
            prompts, params = zip(*map(self.request, indices), strict=True)
            served = llm.generate(prompts, params)
            results += served
            counts[_LOST] += sum(
                (result.prompt_token_ids, len(result.outputs[0].token_ids)) != (ids, p.max_tokens)
                for ids, p, result in zip(prompts, params, served, strict=True)
            )
            counts.update({f"steps: {path}": count for path, count in llm.stats.steps.items()})
            counts["drafts verified"] += llm.stats.draft_tokens
            counts[_ACCEPTED] += llm.stats.accepted_draft_tokens
            counts[_WAITS] += llm.stats.cache_waits
            counts[_EVICTED] += llm.stats.evicted_snapshots
        return {
            "requests": len(results),
            "seconds": time.perf_counter() - start,
            "prompt tokens": sum(len(result.prompt_token_ids) for result in results),
            _REUSED: sum(result.cached_tokens for result in results),
            "generated tokens": sum(len(result.outputs[0].token_ids) for result in results),
            **dict(sorted(counts.items())),
            _LEAKED: count_leaks(llm._engine.resources),
            **self._check_sample(llm, results),
        }

    def _check_sample(self, llm: LLM, results: list[RequestOutput]) -> Figures:
        sample = {i: results[i] for i in range(0, len(results), self.check_every)}
        return {
            "requests checked against solo runs": len(sample),
            _CHECKED_HITS: sum(result.cached_tokens > 0 for result in sample.values()),
            _WORST: torch.cat([solo_errors(llm, r) for r in sample.values()]).max().item(),
            _WRONG_CHOICES: sum(
                count_wrong_choices(result, self.request(i)[1]) for i, result in sample.items()
            ),
        }


def soak_failures(figures: Figures) -> list[str]:
    """Name what went wrong, and what never happened and so went untested."""
    exercised = (_WAITS, _EVICTED, _REUSED, _ACCEPTED, _CHECKED_HITS)
    failures = [f"{name}: none, so that went untested" for name in exercised if not figures[name]]
    limits = {_LOST: 0, _LEAKED: 0, _WRONG_CHOICES: 0, _WORST: _ROW_LIMIT}
    return failures + exceeded(figures, limits)


def exceeded(figures: Figures, limits: Figures) -> list[str]:
    """Name each figure that is beyond its limit."""
    return [
        f"{name}: {figures[name]:.3g}, beyond the limit of {limit:g}"
        for name, limit in limits.items()
        if not figures[name] <= limit
    ]
