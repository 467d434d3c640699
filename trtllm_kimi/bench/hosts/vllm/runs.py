"""Taking the figures of a table's engines.

The host bounds a short step, and a shared host's speed drifts by a fifth in a second. So wall times
can be compared to a few percent only if two engines are on the GPU at once, and take turns.
"""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any

from trtllm_kimi.bench.benchmark import Row, Table
from trtllm_kimi.bench.hosts.vllm.agreement import Answer
from trtllm_kimi.bench.hosts.vllm.engine import Ask, Engine, Worker, started
from trtllm_kimi.bench.hosts.vllm.steps import DoesNotFitError, Step, Trace

STOCK = "vLLM"  # The engine that the others are held to.
_TURNS, _TURNS_OF_LONG_PREFILL = 40, 9  # in a round
_MOST_ROUNDS, _NARROW_INTERVAL = 3, 0.06


@dataclasses.dataclass
class Run:
    """What an engine gave."""

    walls: dict[Step, list[float]] = dataclasses.field(default_factory=dict)
    # Stock vLLM's wall time over this engine's, in each turn that they took together.
    ratios: dict[Step, list[float]] = dataclasses.field(default_factory=dict)
    traces: dict[Step, Trace] = dataclasses.field(default_factory=dict)
    misfits: dict[Step, str] = dataclasses.field(default_factory=dict)
    answers: dict[str, list[Answer]] = dataclasses.field(default_factory=dict)
    failures: list[str] = dataclasses.field(default_factory=list)


def run_beside_stock(engines: Sequence[Engine], steps: Sequence[Step]) -> dict[str, Run]:
    """Start each engine in turn beside the first, which stays on the GPU."""
    if len(engines) < 2 or engines[0].name != STOCK:
        return run_alone(engines, steps)
    runs = {engine.name: Run() for engine in engines}
    with started(engines[0]) as stock:
        for engine in engines[1:]:
            run = runs[engine.name]
            with started(engine) as ask:
                for step in steps:
                    if ratios := _ratios(step, (stock, runs[STOCK]), (ask, run)):
                        run.ratios[step] = ratios
                _finish(engine, ask, run)
        _finish(engines[0], stock, runs[STOCK])
    return runs


def run_alone(
    engines: Sequence[Engine], steps: Sequence[Step], prompts: Sequence[Any] = ()
) -> dict[str, Run]:
    """Start one engine after another, as a whole model needs."""
    runs = {engine.name: Run() for engine in engines}
    for engine, run in zip(engines, runs.values(), strict=True):
        with started(engine) as ask:
            if prompts:
                run.answers[engine.name] = ask(Worker.answer, prompts)
            if prompts and not engine.plugin:  # How far vLLM differs from itself is the yardstick.
                singly = [ask(Worker.answer, [prompt])[0] for prompt in prompts]
                run.answers[f"{engine.name}, one prompt at a time"] = singly
            for step in steps:
                _take_turns(step, (ask, run))
            _finish(engine, ask, run)
    return runs


def step_table(name: str, title: str, steps: Sequence[Step], runs: dict[str, Run]) -> Table:
    table, stock = Table(name, f"{title} (µs a step)", []), runs.get(STOCK, Run())
    for step in steps:
        for engine, run in runs.items():
            if step not in run.traces:
                table.notes.append(f"{step}, {engine}: {run.misfits[step]}")
                continue
            (busy, kda, kernels), wall = run.traces[step], statistics.median(run.walls[step])
            names: Row = {"step": str(step), "engine": engine}
            row = names | {"busy": busy, "wall": wall, "KDA": kda}
            if step in stock.traces and run is not stock:
                ratios = run.ratios.get(step) or [statistics.median(stock.walls[step]) / wall]
                row["vLLM's busy / this"] = stock.traces[step].busy / busy
                row["vLLM's wall / this"] = statistics.median(ratios)
            if step in run.ratios:
                row["95% between"] = "{:.3f} and {:.3f}".format(*_interval(run.ratios[step]))
            table.rows.append(row)
            table.details.append({**names, "kernels": kernels, "walls": run.walls[step]})
    table.failures = [f"{engine}: {each}" for engine, run in runs.items() for each in run.failures]
    return table


def _ratios(step: Step, stock: tuple[Ask, Run], other: tuple[Ask, Run]) -> list[float]:
    """Take rounds of turns until the median ratio is known to a few percent, or too many."""
    ratios: list[float] = []
    for _ in range(_MOST_ROUNDS):
        if not (walls := _take_turns(step, stock, other)):
            break
        ratios += [a / b for a, b in zip(*walls, strict=True)]
        low, high = _interval(ratios)
        if high - low <= _NARROW_INTERVAL:
            break
    return ratios


def _take_turns(step: Step, *engines: tuple[Ask, Run]) -> list[list[float]]:
    """Add wall times to each engine's run, and return them; or none, if the step does not fit."""
    walls: list[list[float]] = [[] for _ in engines]
    order = [(ask, own) for (ask, _), own in zip(engines, walls, strict=True)]
    try:
        for ask, _ in order:
            ask(Worker.enter, step)
        for _ in range(_TURNS_OF_LONG_PREFILL if step.new > 1024 else _TURNS):
            for ask, own in order:
                own.append(ask(Worker.turn))
            order.reverse()
    except DoesNotFitError as error:
        for _, run in engines:
            run.misfits[step] = str(error)
        return []
    finally:
        for ask, _ in order:
            ask(Worker.leave)
    for (_, run), own in zip(engines, walls, strict=True):
        run.walls.setdefault(step, []).extend(own)
    return walls


def _finish(engine: Engine, ask: Ask, run: Run) -> None:
    run.traces = {step: ask(Worker.trace, step) for step in run.walls}
    ran, built_late = ask(Worker.kernel_use)
    if engine.plugin and not ran:
        run.failures.append("none of our kernels ran; vLLM's log says why")
    run.failures += [f"built after warm-up: {each}" for each in built_late]


def _interval(samples: Sequence[float]) -> tuple[float, float]:
    """The true median lies within sqrt(n) ranks of the middle of n samples, 95 times in 100."""
    ordered, rank = sorted(samples), int(len(samples) / 2 - math.sqrt(len(samples)))
    return ordered[rank], ordered[-1 - rank]
