"""Bringing an engine to a kind of step, and timing that step. This runs in the engine's process."""

import contextlib
import itertools
import re
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

_DECODE_TOKENS = 1024  # A request goes on decoding while those after it are prefilled.
_WARM_STEPS, _TIMED_STEPS = 2, 4  # of a run of decodes
_TRACED_RUNS = 4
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


class Trace(NamedTuple):
    """Microseconds of one step in which any kernel ran, a KDA kernel ran, and each kernel ran."""

    busy: float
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
        self._ids, self._seeds = map(str, itertools.count()), itertools.count(1)

    def running(
        self, step: Step, seed: int | None = None
    ) -> contextlib.AbstractContextManager[Callable[[], float]]:
        """Bring the engine to `step`, and yield a function that runs it and returns its µs.

        Either may raise `DoesNotFitError`. Without a seed, the prompts are new to the engine.
        """
        length = step.cached + (step.new + 1 if step.new else _DECODE_TOKENS)
        if length > self._config.model_config.max_model_len:
            raise DoesNotFitError("longer than max_model_len")
        if step.requests > self._config.scheduler_config.max_num_seqs:
            raise DoesNotFitError("more requests than max_num_seqs")
        self._random = np.random.default_rng([*step, next(self._seeds) if seed is None else seed])
        return self._prefilling(step) if step.new else self._decoding(step)

    def trace(self, step: Step) -> Trace:
        """Time a step's kernels. The profiler leaves the host slower, so take wall times first."""
        with self.running(step, seed=0) as run:
            run()
            self._llm.collective_rpc("start_trace")
            for _ in range(_TRACED_RUNS):
                run()
            spans = self._llm.collective_rpc("stop_trace")[0]
        steps = _TRACED_RUNS * (1 if step.new else _WARM_STEPS + _TIMED_STEPS)

        def microseconds(names: Iterable[str]) -> float:
            return covered(span for name in names for span in spans[name]) / (1e3 * steps)

        kda = microseconds(filter(_KDA_KERNELS.search, spans))
        return Trace(microseconds(spans), kda, {name: microseconds([name]) for name in spans})

    @contextlib.contextmanager
    def _prefilling(self, step: Step) -> Iterator[Callable[[], float]]:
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
            return 1e6 * (time.perf_counter() - start)

        yield prefill

    @contextlib.contextmanager
    def _decoding(self, step: Step) -> Iterator[Callable[[], float]]:
        ids = [
            self._add(self._tokens(step.cached), _DECODE_TOKENS, row % 4 if step.ragged else None)
            for row in range(step.requests)
        ]

        def decode() -> float:
            # The first steps are not timed: vLLM keeps one in flight, which a pause has drained.
            ends = []
            for _ in range(_WARM_STEPS + _TIMED_STEPS):
                if len(self._engine.step()) != step.requests:
                    raise DoesNotFitError("the requests do not fit the cache together")
                ends.append(time.perf_counter())
            return 1e6 * (ends[-1] - ends[_WARM_STEPS - 1]) / _TIMED_STEPS

        try:
            self._fill(ids)
            yield decode
        finally:
            self._engine.abort_request(ids)
            while self._engine.has_unfinished_requests():
                self._engine.step()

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
