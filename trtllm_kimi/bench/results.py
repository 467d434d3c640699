"""A comparison's results, and their arrangement as a table."""

import dataclasses
import enum
import statistics
from collections.abc import Callable, Sequence

from trtllm_kimi.bench.benchmark import Row, Table

_SUMMARIES: dict[str, Callable[[list[float]], float]] = {
    "geometric mean": statistics.geometric_mean,
    "least": min,
}


class Metric(enum.Enum):
    """What a comparison's cells show."""

    DEVICE_TIME = "µs a call"
    HOST_TIME = "µs of host time an eager call"
    ERROR = "relative error in %"
    SCRATCH = "MiB of scratch memory"


@dataclasses.dataclass
class Result:
    """One contender on one case.

    Attributes:
        errors: The relative L2 error of each tensor that it returned.
        absence: Why it did not run.
        failure: What went wrong when it did.
    """

    case: str
    contender: str
    ours: bool
    errors: list[float] = dataclasses.field(default_factory=list)
    scratch_bytes: int | None = None
    microseconds: float | None = None
    floor_microseconds: float | None = None
    absence: str | None = None
    failure: str | None = None

    @property
    def is_correct(self) -> bool:
        return self.absence is None and self.failure is None

    def cell(self, metric: Metric) -> str | float | None:
        if metric is Metric.ERROR and self.errors:
            return " / ".join(f"{100 * error:.2f}" for error in self.errors)
        if self.failure is not None:
            return "failed"
        if metric is Metric.SCRATCH and self.scratch_bytes is not None:
            return self.scratch_bytes / 2**20
        return self.microseconds

    def __str__(self) -> str:
        time = "" if self.microseconds is None else f"{self.microseconds:.1f} µs, "
        outcome = self.absence or self.failure or f"{time}error {self.cell(Metric.ERROR)} %"
        return f"{self.case}, {self.contender}: {outcome}"


def tabulate_results(
    name: str,
    title: str,
    results: Sequence[Result],
    metric: Metric,
    ratios: Sequence[tuple[str, str]],
) -> Table:
    """Return a row for each case, and a column for each contender that ran at all."""
    columns = list(dict.fromkeys(r.contender for r in results))
    ran = {r.contender for r in results if r.absence is None}
    columns = [column for column in columns if column in ran]
    rows: dict[str, Row] = {}
    for result in results:
        row = rows.setdefault(result.case, {"case": result.case})
        if metric is Metric.DEVICE_TIME:
            row["floor"] = result.floor_microseconds
        if result.contender in ran:
            row[result.contender] = result.cell(metric)
    summaries = _add_ratios(list(rows.values()), ratios)
    notes = [f"{r.contender}: {r.absence}" for r in results if r.absence]
    notes += [str(r) for r in results if r.failure and not r.ours]
    return Table(
        name,
        f"{title} ({metric.value})",
        [*rows.values(), *summaries],
        notes=list(dict.fromkeys(notes)),
        failures=[str(r) for r in results if r.failure and r.ours],
        plotted=columns if metric is Metric.DEVICE_TIME else [],
        details=[dataclasses.asdict(result) for result in results],
    )


def _add_ratios(rows: list[Row], ratios: Sequence[tuple[str, str]]) -> list[Row]:
    """Give each row its ratios, and return the rows that sum them up."""
    columns: dict[str, list[float]] = {}
    for ours, theirs in ratios:
        for row in rows:
            below, above = row.get(ours), row.get(theirs)
            if isinstance(below, float) and isinstance(above, float):
                row[f"{theirs} / {ours}"] = above / below
                columns.setdefault(f"{theirs} / {ours}", []).append(above / below)
    # A mean over the cases that happened to work would flatter.
    complete = {title: values for title, values in columns.items() if len(values) == len(rows) > 1}
    if not complete:
        return []
    return [
        {"case": label} | {title: summarize(values) for title, values in complete.items()}
        for label, summarize in _SUMMARIES.items()
    ]
