"""The loop: schedule, run, sample, commit."""

from collections.abc import Callable, Sequence

import torch

from trtllm_kimi.executor.graphs import wait_for_device
from trtllm_kimi.executor.request import Request
from trtllm_kimi.executor.resources import ResourceManager
from trtllm_kimi.executor.runner import ModelRunner
from trtllm_kimi.executor.sampler import NO_TOKEN, sample
from trtllm_kimi.executor.scheduler import Scheduler
from trtllm_kimi.executor.settings import LlmArgs
from trtllm_kimi.executor.stats import RunStats
from trtllm_kimi.executor.step import Row, Step


class Engine:
    """Runs requests to their end. Between runs it keeps only cached prefixes."""

    _is_interrupted: bool

    def __init__(self, args: LlmArgs, runner: ModelRunner) -> None:
        self.args = args
        self.runner = runner
        self.stats = RunStats()
        self._reset()

    def run(
        self, requests: Sequence[Request], on_finished: Callable[[int], object] | None = None
    ) -> None:
        """Serve `requests`. After each step, `on_finished` gets the number that it finished."""
        if self._is_interrupted:  # A second Ctrl-C cut the last reset short.
            self._reset()
        self.stats = RunStats()
        try:
            self._is_interrupted = True
            scheduler = Scheduler(self.args, self.resources, requests, self.stats)
            while scheduler.waiting or scheduler.running:
                self._run_step(*scheduler.schedule())
                finished = scheduler.finish_step()
                if on_finished is not None:
                    on_finished(finished)
            self._is_interrupted = False
        except BaseException:
            # Ctrl-C can land between any two lines of the bookkeeping, so none of it is trusted.
            self._reset()
            raise

    def _reset(self) -> None:
        """Free every slot and page. Their contents may stay: a new request reads none of them."""
        if self.args.device.type == "cuda":  # A layer cut short may not have joined its streams.
            wait_for_device(self.args.device)
        slots, pages = self.runner.recurrent_cache, self.runner.latent_cache
        self.resources = ResourceManager(self.args, slots, pages)
        self._is_interrupted = False

    def _run_step(self, step: Step, requests: list[Request]) -> None:
        contexts = list(zip(requests, step.contexts, strict=False))
        generations = list(zip(requests[len(contexts) :], step.generations, strict=True))
        returned, last_rows = _context_logit_rows(contexts)
        logits, path = self.runner.run(step, [*returned, *last_rows])
        self.stats.steps[path] += 1

        for request, row in contexts:
            if request.params.needs_context_logits:
                request.take_context_logits(logits[: len(row.token_ids)])
                logits = logits[len(row.token_ids) :]
            request.num_cached += len(row.token_ids)

        starting = [request for request, _ in contexts if not request.is_context]
        if starting or generations:
            self._sample_and_commit(starting, generations, logits.to(self.args.device))

    def _sample_and_commit(
        self, starting: list[Request], generations: list[tuple[Request, Row]], logits: torch.Tensor
    ) -> None:
        """`logits` has a row for each prompt that just ended, then for each generation token."""
        owners = [(request, 0) for request in starting]
        owners += [(request, i) for request, row in generations for i in range(len(row.token_ids))]
        tokens = sample(logits, owners)
        if NO_TOKEN in tokens:
            request, ahead = owners[tokens.index(NO_TOKEN)]
            raise FloatingPointError(
                f"the logits after token {request.length + ahead} of a request with "
                f"{request.prompt_len} prompt tokens are not finite; "
                "the checkpoint's weights or its config.json may be damaged"
            )
        for i, request in enumerate(starting):
            request.extend(tokens[i : i + 1], logits, i)
        first = len(starting)
        for request, row in generations:
            kept = self._accept(row, tokens[first : first + len(row.token_ids)])
            request.num_cached += len(kept)
            request.num_accepted = len(kept)
            request.extend(kept, logits, first)
            first += len(row.token_ids)

    def _accept(self, row: Row, sampled: list[int]) -> list[int]:
        """Keep the sampled tokens up to and including the first that differs from its draft."""
        drafts = row.token_ids[1:].tolist()
        matches = next((i for i, draft in enumerate(drafts) if draft != sampled[i]), len(drafts))
        self.stats.draft_tokens += len(drafts)
        self.stats.accepted_draft_tokens += matches
        return sampled[: matches + 1]


def _context_logit_rows(contexts: list[tuple[Request, Row]]) -> tuple[list[int], list[int]]:
    """Return the tokens whose logits are to be returned, and those that end a prompt."""
    returned: list[int] = []
    last_rows, end = [], 0
    for request, row in contexts:
        start, end = end, end + len(row.token_ids)
        if request.params.needs_context_logits:
            returned += range(start, end)
        if row.num_cached + len(row.token_ids) == request.prompt_len:
            last_rows.append(end - 1)
    return returned, last_rows
