"""An engine in a process of its own, and what the benchmark asks of it there."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from trtllm_kimi.bench.hosts.vllm import agreement
from trtllm_kimi.bench.hosts.vllm.process import new_process
from trtllm_kimi.bench.hosts.vllm.steps import Step, Timer, Trace


class Engine(NamedTuple):
    """One way to start a model."""

    name: str
    plugin: bool
    arguments: dict[str, Any]
    command_line: Sequence[str] = ()


class Worker:
    """The engine's side."""

    def __init__(self, engine: Engine) -> None:
        from trtllm_kimi.hosts.vllm.harness import start

        self._llm = start(engine.command_line, **engine.arguments)
        self._warm = self._llm.collective_rpc("kernel_use")[0]
        if engine.arguments.get("load_format") == "dummy":
            self._llm.collective_rpc("spread_routes")
        self._timer, self._step = Timer(self._llm), contextlib.ExitStack()

    def answer(self, prompts: Sequence[Any]) -> list[agreement.Answer]:
        return agreement.answer(self._llm, prompts)

    def enter(self, step: Step) -> None:
        """Get ready for turns of `step`."""
        self._run = self._step.enter_context(self._timer.running(step))
        self.turn()

    def turn(self) -> float:
        """Return the µs of one run, on the core that every engine takes for its turn."""
        cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(cores)})
        try:
            return self._run()
        finally:
            os.sched_setaffinity(0, cores)
            self._llm.collective_rpc("await_gpu")

    def leave(self) -> None:
        self._step.close()

    def trace(self, step: Step) -> Trace:
        return self._timer.trace(step)

    def kernel_use(self) -> tuple[bool, list[str]]:
        """Return whether any of our kernels ran, and those that the warm-up missed."""
        used = self._llm.collective_rpc("kernel_use")[0]
        return bool(used["calls"]), sorted({*used["builds"]} - {*self._warm["builds"]})


Ask = Callable[..., Any]  # Takes a method of `Worker` and its arguments, and returns its result.
_worker: Worker  # in an engine's process


@contextlib.contextmanager
def started(engine: Engine) -> Iterator[Ask]:
    """Start the engine, and end its process afterwards."""
    with new_process(engine.plugin) as process:
        process.submit(_start, engine).result()
        yield lambda method, *arguments: process.submit(_call, method, *arguments).result()


def _start(engine: Engine) -> None:
    global _worker
    _worker = Worker(engine)


def _call(method: Callable[..., Any], *arguments: Any) -> Any:
    return method(_worker, *arguments)
