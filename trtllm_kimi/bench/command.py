"""The `bench` subcommand."""

import argparse
import importlib
import importlib.util
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from trtllm_kimi.bench.benchmark import Benchmark, Options
from trtllm_kimi.bench.report import Report, describe_machine

logger = logging.getLogger("trtllm_kimi.bench")

# Each module of this package has `benchmarks() -> list[Benchmark]`, and is imported on demand.
SUITES = {
    "experts": "experts.suite",
    "gdn": "delta_rule.prefill.gdn",
    "host-time": "host_time",
    "kda-decode": "delta_rule.step.suite",
    "kda-passes": "delta_rule.prefill.passes",
    "kda-prefill": "delta_rule.prefill.suite",
    "kda-projections": "layers.projections",
    "mla-decode": "mla.decode.suite",
    "serving": "executor.serving",
    "tensorrt-llm": "hosts.tensorrt_llm",
    "transformers": "hosts.transformers",
    "vllm": "hosts.vllm.suite",
    "whole-step": "layers.whole_step",
}
DEFAULT_SUITES = ("kda-prefill", "mla-decode")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Describe the subcommand's arguments."""
    parser.add_argument(
        "names",
        nargs="*",
        metavar="SUITE[/TABLE]",
        default=DEFAULT_SUITES,
        help=f"suites are {', '.join(SUITES)} (default: {' '.join(DEFAULT_SUITES)})",
    )
    for option in ("cases", "contenders"):
        parser.add_argument(
            f"--{option}",
            type=_pattern,
            default="",
            metavar="REGEX",
            help=f"only the {option} whose name contains a match",
        )
    parser.add_argument(
        "--output",
        type=Path,
        default=Path("bench-results"),
        metavar="DIR",
        help="folder for results.json, results.md and plots (default: %(default)s)",
    )
    own = parser.add_argument_group("your own model, for the vllm suite")
    own.add_argument("--checkpoint", type=Path, metavar="DIR", help="in place of dummy weights")
    own.add_argument(
        "--engine-args",
        default="",
        metavar="FLAGS",
        help="vLLM's: --engine-args='-tp 8'",
    )
    own.add_argument(
        "--prompts", type=Path, metavar="FILE", help="compare the answers to these JSON lines"
    )
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--list", action="store_true", help="name the tables and stop")
    instead.add_argument(
        "--from-json", type=Path, metavar="FILE", help="print and plot an earlier run; needs no GPU"
    )


def run(args: argparse.Namespace) -> int:
    """Check, time and report. Return 1 if any of this project's kernels failed."""
    if args.list:
        print("\n".join(load_benchmarks(args.names)))
        return 0
    if args.from_json:
        report = Report.load(args.from_json)
        report.save(args.output)
    else:
        report = _check_and_measure(args)
    print(report.markdown())
    _save_plots(report, args.output)
    return int(any(table.failures for table in report.tables))


def load_benchmarks(names: Sequence[str]) -> dict[str, Benchmark]:
    """Return the benchmarks that `SUITE` or `SUITE/TABLE` names select, by their full names."""
    selected: dict[str, Benchmark] = {}
    for name in names:
        suite, _, table = name.partition("/")
        if suite not in SUITES:
            raise ValueError(f"no suite {suite!r}: choose from {', '.join(SUITES)}")
        module = importlib.import_module(f"trtllm_kimi.bench.{SUITES[suite]}")
        found = {benchmark.name: benchmark for benchmark in module.benchmarks()}
        if table and table not in found:
            raise ValueError(f"no table {table!r} in {suite}: choose from {', '.join(found)}")
        selected |= {f"{suite}/{each}": found[each] for each in ([table] if table else found)}
    return selected


def measure(benchmarks: dict[str, Benchmark], options: Options, folder: Path) -> Report:
    """Measure checked benchmarks, saving after each so that an interrupted run leaves figures."""
    report = Report(describe_machine(options.device))
    for name, benchmark in benchmarks.items():
        table = benchmark.measure(options)
        if table.rows:
            table.name = name
            report.tables.append(table)
            report.save(folder)
    if not report.tables:
        raise ValueError("--cases and --contenders leave nothing to measure")
    return report


def _check_and_measure(args: argparse.Namespace) -> Report:
    benchmarks = load_benchmarks(args.names)
    if not torch.cuda.is_available():
        raise ValueError("the benchmarks need a CUDA device, and PyTorch finds none")
    args.output.mkdir(parents=True, exist_ok=True)
    logger.addHandler(logging.StreamHandler(sys.stderr))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    device = torch.device("cuda", torch.cuda.current_device())
    own_model = args.checkpoint, args.engine_args, args.prompts
    options = Options(device, args.cases, args.contenders, *own_model)
    for benchmark in benchmarks.values():
        benchmark.check(options)
    return measure(benchmarks, options, args.output)


def _save_plots(report: Report, folder: Path) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        logger.warning("no plots: matplotlib is not installed (it is in the bench extra)")
        return
    from trtllm_kimi.bench.plot import save_plot

    for table in report.tables:
        if table.plotted:
            path = folder / f"{table.name.replace('/', '-')}.png"
            save_plot(table, report.machine["GPU"], path)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from error
