"""A comparison as bars: each contender's time as a multiple of the memory floor."""

import math
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from trtllm_kimi.bench.benchmark import Row, Table


def save_plot(table: Table, gpu: str, path: Path) -> None:
    """Draw the table's `plotted` columns."""
    rows = [row for row in table.rows if "floor" in row]
    figure = Figure(figsize=(max(7.0, 0.95 * len(rows)), 4.2), layout="constrained")
    axes = figure.subplots()
    width = 0.84 / len(table.plotted)
    ours = {result["contender"] for result in table.details if result["ours"]}
    for index, column in enumerate(table.plotted):
        centres = [at - 0.42 + (index + 0.5) * width for at in range(len(rows))]
        label = f"{column} (ours)" if column in ours else column
        axes.bar(centres, [_over_floor(row, column) for row in rows], width, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log", base=2)
    axes.set_ylim(bottom=0.8)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_ylabel("time / memory floor (lower is better)")
    labels = [
        textwrap.fill(str(row["case"]), 8, break_on_hyphens=False, break_long_words=False)
        for row in rows
    ]
    axes.set_xticks(range(len(rows)), labels)
    axes.set_title(f"{table.title.rpartition(' (')[0]}: {gpu}", fontsize="medium")
    axes.grid(axis="y", alpha=0.3)
    axes.set_axisbelow(True)
    legend_rows = math.ceil(len(table.plotted) / 5)  # More than five names overflow the width.
    columns = math.ceil(len(table.plotted) / legend_rows)
    figure.legend(loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(path, dpi=110)


def _over_floor(row: Row, column: str) -> float:
    time, floor = row.get(column), row["floor"]
    return time / floor if isinstance(time, float) and isinstance(floor, float) else math.nan
