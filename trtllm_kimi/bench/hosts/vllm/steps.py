"""Bringing an engine to a kind of step, and timing that step. This runs in the engine's process."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

_DECODE_TOKENS = 1024  # A request goes on decoding while those after it are prefilled.
_STEPS = 8  # of a timed run of decodes
_KDA_KERNELS = re.compile(
    "kda|delta_rule|chunk_gla|recompute_w_u|l2norm|conv1d|conv_state|norm_gated|commit|recoverssm"
    "|initial_states|scatter_states|cache_checkpoints"
)


class Step(NamedTuple):
    """A prefill of `new` tokens after a prefix hit of `cached`, or with `new=0` a decode."""

    requests: int
    cached: int
    new: int = 0
    ragged: bool = False  # Request i gets i mod 4 drafts.

    def __str__(self) -> str:
        if not self.new:
            return f"{'ragged' if self.ragged else 'decode'} {self.requests} x {self.cached:,}"
        return f"prefill {self.new:,}" + (f" after {self.cached:,}" if self.cached else "")


class Timing(NamedTuple):
    """Microseconds of one step."""

    busy: float
    wall: float
    kda: float
    kernels: dict[str, float]


class DoesNotFitError(Exception):
    """The engine's limits do not allow a step."""


class Timer:
    """Times steps of one engine, on seeded random prompts."""

    def __init__(self, llm: Any) -> None:
        from trtllm_kimi.hosts.vllm.harness import greedy

        self._llm, self._engine, self._greedy = llm, llm.llm_engine, greedy
        self._config = self._engine.vllm_config
        self._ids = map(str, itertools.count())

    def time(self, step: Step) -> Timing:
        """Time a step, or raise `DoesNotFitError`."""
        length = step.cached + (step.new + 1 if step.new else _DECODE_TOKENS)
        if length > self._config.model_config.max_model_len:
            raise DoesNotFitError("longer than max_model_len")
        if step.requests > self._config.scheduler_config.max_num_seqs:
            raise DoesNotFitError("more requests than max_num_seqs")
        return self._time_prefill(step) if step.new else self._time_decode(step)

    def _time_prefill(self, step: Step) -> Timing:
        self._seed(step)
        block = self._config.cache_config.block_size
        prefix = self._tokens(step.cached // block * block)
        if prefix:
            self._fill([self._add([*prefix, 0], 1)])

        def prefill() -> float:
            self._add(prefix + self._tokens(step.new), 1)
            start, outputs = time.perf_counter(), []
            while self._engine.has_unfinished_requests():
                outputs += self._engine.step()
            if outputs[-1].num_cached_tokens != len(prefix):
                raise DoesNotFitError("the prefix was not reused")
            return time.perf_counter() - start

        prefill()
        return self._measure(prefill, 5 if step.new > 1024 else 21, 1)

    def _time_decode(self, step: Step) -> Timing:
        with self.decoding(step) as decode:
            decode(_STEPS)
            return self._measure(lambda: decode(_STEPS), 15, _STEPS)

    @contextlib.contextmanager
    def decoding(self, step: Step) -> Iterator[Callable[[int], float]]:
        """Bring the requests to `step`, and yield a function that times so many more steps."""
        self._seed(step)
        ids = [
            self._add(self._tokens(step.cached), _DECODE_TOKENS, row % 4 if step.ragged else None)
            for row in range(step.requests)
        ]

        def decode(steps: int) -> float:
            start = time.perf_counter()
            for _ in range(steps):
                if len(self._engine.step()) != step.requests:
                    raise DoesNotFitError("the requests do not fit the cache together")
            return time.perf_counter() - start

        try:
            self._fill(ids)
            yield decode
        finally:
            self._engine.abort_request(ids)
            while self._engine.has_unfinished_requests():
                self._engine.step()

    def _measure(self, run: Callable[[], float], repeats: int, steps: int) -> Timing:
        """Take the wall time first, since a trace slows the host."""
        # The lower quartile: whatever else the host does only adds, and for many runs on end.
        wall = 1e6 * sorted(run() for _ in range(repeats))[repeats // 4] / steps
        self._llm.collective_rpc("start_trace")
        traced = 4
        for _ in range(traced):
            run()
        spans = self._llm.collective_rpc("stop_trace")[0]

        def microseconds(names: Iterable[str]) -> float:
            return covered(span for name in names for span in spans[name]) / (1e3 * traced * steps)

        kda = microseconds(filter(_KDA_KERNELS.search, spans))
        return Timing(microseconds(spans), wall, kda, {n: microseconds([n]) for n in spans})

    def _fill(self, ids: list[str]) -> None:
        """Step until each of these requests has given a token."""
        waiting = set(ids)
        self._llm.collective_rpc("skip_experts", args=(True,))
        try:
            while waiting:
                waiting -= {output.request_id for output in self._engine.step()}
        finally:
            self._llm.collective_rpc("skip_experts", args=(False,))

    def _add(self, prompt: list[int], tokens: int, drafts: int | None = None) -> str:
        name = next(self._ids)
        self._engine.add_request(name, {"prompt_token_ids": prompt}, self._greedy(tokens, drafts))
        return name

    def _seed(self, step: Step) -> None:
        self._random = np.random.default_rng([step.requests, step.cached, step.new])

    def _tokens(self, count: int) -> list[int]:
        # The last ids of a real vocabulary are special.
        highest = self._config.model_config.get_vocab_size() * 9 // 10
        return self._random.integers(1, highest, count).tolist()


def covered(spans: Iterable[tuple[int, int]]) -> int:
    """Return the length of the union of the spans."""
    total = reached = 0
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total
