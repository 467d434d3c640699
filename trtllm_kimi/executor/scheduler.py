"""Continuous batching, first come first served."""

from collections import deque
from collections.abc import Iterable

import numpy as np

from trtllm_kimi.executor.ngram import draft_tokens
from trtllm_kimi.executor.request import Request
from trtllm_kimi.executor.resources import ResourceManager
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.executor.stats import RunStats
from trtllm_kimi.executor.step import Row, Step


class Scheduler:
    """Every generation runs in every step, and prompts share what is left of the token budget."""

    def __init__(
        self,
        args: LlmArgs,
        resources: ResourceManager,
        requests: Iterable[Request],
        stats: RunStats,
    ) -> None:
        self.waiting = deque(requests)
        self.running: list[Request] = []
        self._stats = stats
        self._args = args
        self._resources = resources

    def schedule(self) -> tuple[Step, list[Request]]:
        """Return the next step, and the request of each of its rows."""
        generating = [request for request in self.running if not request.is_context]
        generations = self._generation_rows(generating)
        budget = self._args.max_num_tokens - sum(len(row.token_ids) for row in generations)

        # Only the last context of a step can be cut short, so at most one is unfinished.
        unfinished = [request for request in self.running if request.is_context]
        prefilling, contexts = [], []
        while budget > 0 and (request := unfinished.pop() if unfinished else self._admit_next()):
            prefilling.append(request)
            contexts.append(self._resources.context_row(request, budget))
            budget -= len(contexts[-1].token_ids)
        return Step(contexts, generations), prefilling + generating

    def finish_step(self) -> int:
        """Publish the step's snapshots, release the requests that it finished, and count those."""
        self._stats.evicted_snapshots += self._resources.prefix_cache.finish_step()
        finished = [request for request in self.running if request.is_finished]
        for request in finished:
            self._resources.release(request)
            self.running.remove(request)
        return len(finished)

    def _admit_next(self) -> Request | None:
        if not self.waiting or len(self.running) == self._args.max_running:
            return None
        if not self._resources.admit(self.waiting[0]):
            self._stats.cache_waits += 1
            return None
        self.running.append(self.waiting.popleft())
        return self.running[-1]

    def _generation_rows(self, requests: list[Request]) -> list[Row]:
        token_ids = [request.tokens[-1:] for request in requests]
        if config := self._args.speculative_config:
            drafts = [draft_tokens(request.tokens, config) for request in requests]
            if any(draft is not None for draft in drafts):
                # Rows must be equally long. Any guess is a valid draft, so repeat the last token.
                token_ids = [
                    last.repeat(1 + config.max_draft_len)
                    if draft is None
                    else np.append(last, draft)
                    for last, draft in zip(token_ids, drafts, strict=True)
                ]
        return [
            Row(
                ids,
                request.num_cached,
                request.slot,
                request.pages,
                num_accepted=request.num_accepted,
            )
            for ids, request in zip(token_ids, requests, strict=True)
        ]
