"""Wall times of decodes, from engines that run side by side and take turns on one CPU core.

With eight layers, the host bounds a decode. A shared host's speed drifts by a fifth in a second,
so engines that run one after another cannot be compared to a few percent.
"""

import contextlib
import os
import statistics
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import torch

from trtllm_kimi.bench.benchmark import Row
from trtllm_kimi.bench.hosts.vllm.steps import Step, Timer

TURNS = 60
_WARM_STEPS, _TIMED_STEPS = 2, 5

# In an engine's process: its timer, and the step that it is in.
_timer: Timer
_decode: Callable[[int], float]
_step = contextlib.ExitStack()


def start(arguments: dict[str, Any]) -> None:
    """Start this process's engine, on dummy weights."""
    from trtllm_kimi.hosts.vllm import harness

    global _timer
    llm = harness.start(**arguments)
    llm.collective_rpc("spread_routes")
    _timer = Timer(llm)


def compare(engines: Mapping[str, Executor], step: Step) -> list[Row]:
    """Return a row for each started engine. The ratios hold it to the first, turn by turn."""
    for entered in [process.submit(_enter, step) for process in engines.values()]:
        entered.result()
    walls = _take_turns(engines)
    first, rows = next(iter(walls)), []
    for name, own in walls.items():
        row: Row = {"step": str(step), "engine": name, "wall": statistics.median(own)}
        if name != first:
            ratios = sorted(a / b for a, b in zip(walls[first], own, strict=True))
            # The median of n lies within sqrt(n) ranks of the middle, 95 times in 100.
            rank = int(TURNS / 2 - TURNS**0.5)
            row[f"{first}'s wall / this"] = statistics.median(ratios)
            row["95% between"] = f"{ratios[rank]:.3f} and {ratios[-1 - rank]:.3f}"
        rows.append(row)
    return rows


def _take_turns(engines: Mapping[str, Executor]) -> dict[str, list[float]]:
    walls: dict[str, list[float]] = {name: [] for name in engines}
    for turn in range(TURNS):
        for name in reversed(walls) if turn % 2 else walls:
            walls[name].append(engines[name].submit(_turn).result())
    return walls


def _enter(step: Step) -> None:
    global _decode
    _step.close()
    _decode = _step.enter_context(_timer.decoding(step))


def _turn() -> float:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    _decode(_WARM_STEPS)  # vLLM keeps a step in flight, which the pause has drained.
    seconds = _decode(_TIMED_STEPS)
    torch.cuda.synchronize()
    os.sched_setaffinity(0, cores)
    return 1e6 * seconds / _TIMED_STEPS
