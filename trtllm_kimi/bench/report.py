"""A run's tables with the machine that they came from, as Markdown and as JSON."""

import contextlib
import dataclasses
import importlib.metadata
import json
import platform
from pathlib import Path

import torch
from tabulate import tabulate

from trtllm_kimi.bench import timing
from trtllm_kimi.bench.benchmark import Table

_PACKAGES = (
    "triton",
    "vllm",
    "fla-core",
    "causal-conv1d",
    "nvidia-cudnn-frontend",
    "flashinfer-python",
)


@dataclasses.dataclass
class Report:
    """Everything that one run measured."""

    machine: dict[str, str]
    tables: list[Table] = dataclasses.field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> "Report":
        """Read a `results.json`."""
        try:
            fields = json.loads(path.read_text(encoding="utf-8"))
            return cls(fields["machine"], [Table(**table) for table in fields["tables"]])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a benchmark's results.json: {error!r}") from error

    def save(self, folder: Path) -> None:
        """Write `results.json` and `results.md`."""
        folder.mkdir(parents=True, exist_ok=True)
        fields = json.dumps(dataclasses.asdict(self), indent=1)
        (folder / "results.json").write_text(fields, encoding="utf-8")
        (folder / "results.md").write_text(self.markdown(), encoding="utf-8")

    def markdown(self) -> str:
        """Return the machine and every table."""
        machine = ", ".join(f"{name} {value}" for name, value in self.machine.items())
        return "\n\n".join([machine, *map(_table_markdown, self.tables)]) + "\n"


def describe_machine(device: torch.device) -> dict[str, str]:
    """Return the GPU, its measured bandwidth and the versions of what is timed."""
    machine = {"GPU": torch.cuda.get_device_name(device)}
    for name, read_only in (("copy", False), ("read", True)):
        machine[name] = f"{timing.bandwidth(device, read_only=read_only) / 1e6:.2f} TB/s"
    machine |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            machine[package] = importlib.metadata.version(package)
    return machine


def _table_markdown(table: Table) -> str:
    rows = [{title: _format(cell) for title, cell in row.items()} for row in table.rows]
    body = tabulate(rows, "keys", tablefmt="github", disable_numparse=True)
    remarks = [f"- {note}" for note in table.notes]
    remarks += [f"- **FAILED** {failure}" for failure in table.failures]
    parts = [f"### {table.name}: {table.title}", body, "\n".join(remarks)]
    return "\n\n".join(filter(None, parts))


def _format(cell: str | float | None) -> str:
    if cell is None:
        return "-"
    if not isinstance(cell, float):
        return str(cell)
    if 0 < abs(cell) < 0.1:
        return f"{cell:.2g}"
    return f"{cell:.{0 if abs(cell) >= 100 else 1 if abs(cell) >= 10 else 2}f}"
