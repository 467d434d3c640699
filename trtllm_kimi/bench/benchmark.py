"""What a suite hands to the command, and what comes back from it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

# Column title to cell. None is a figure that was not taken.
Row = dict[str, str | float | None]


@dataclasses.dataclass(frozen=True)
class Options:
    """Where to run and what to leave out. The patterns are searched for, not matched whole."""

    device: torch.device
    cases: str = ""
    contenders: str = ""
    # The user's own model, for the suite that can serve one.
    checkpoint: Path | None = None
    engine_args: str = ""
    prompts: Path | None = None


@dataclasses.dataclass
class Table:
    """A benchmark's figures.

    Attributes:
        notes: Why cells are empty.
        failures: Wrong results or errors of this project's own code.
        plotted: The columns to draw as multiples of the "floor" column.
        details: Everything measured, for the JSON file.
    """

    name: str
    title: str
    rows: list[Row]
    notes: list[str] = dataclasses.field(default_factory=list)
    failures: list[str] = dataclasses.field(default_factory=list)
    plotted: list[str] = dataclasses.field(default_factory=list)
    details: list[dict[str, Any]] = dataclasses.field(default_factory=list)


class Benchmark(Protocol):
    """The source of one table."""

    name: str

    def check(self, options: Options) -> None:
        """Compile and verify. Nothing is timed, so the GPU may be busy."""

    def measure(self, options: Options) -> Table:
        """Take the figures, after `check`."""


class Findings(NamedTuple):
    """Figures, and the conditions that they fail."""

    rows: list[Row]
    failures: list[str]


@dataclasses.dataclass
class Measurement:
    """A benchmark that takes its figures in its own way.

    `run` raises if a result is wrong, or returns `Findings` to fail and still report its figures.
    """

    name: str
    title: str
    run: Callable[[Options], list[Row] | Findings]
    warm_up: Callable[[Options], object] | None = None

    def check(self, options: Options) -> None:
        if self.warm_up is not None:
            self.warm_up(options)

    def measure(self, options: Options) -> Table:
        found = self.run(options)
        rows, failures = found if isinstance(found, Findings) else Findings(found, [])
        return Table(self.name, self.title, rows, failures=failures)
