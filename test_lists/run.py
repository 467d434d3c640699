"""Run a list in TensorRT-LLM's test-db format with this interpreter's pytest.

    python test_lists/run.py [--stage post_merge] l0_h100 [PYTEST ARGUMENT ...]

A list whose GPU is missing fails here, before its tests could skip. So does one that names the
tests of the real TensorRT-LLM where that cannot be imported.
"""

import argparse
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml

LISTS = Path(__file__).resolve().parent
TESTS = LISTS.parent / "tests"
REAL_HOST_TESTS = "unittest/real_tensorrt_llm"
STAGES = ("pre_merge", "post_merge")
_IGNORE = "--ignore="
_TIMEOUT = re.compile(r"\s+TIMEOUT\s*\((\d+)\)$")


class Entry(NamedTuple):
    """`path[::test] [--ignore=path] [pytest options] [TIMEOUT (minutes)]`; paths are in tests/."""

    target: str
    ignored: tuple[str, ...]
    options: tuple[str, ...]
    minutes: int | None

    @classmethod
    def parse(cls, line: str) -> "Entry":
        timeout = _TIMEOUT.search(line)
        target, *words = shlex.split(_TIMEOUT.sub("", line))
        ignored = tuple(word.removeprefix(_IGNORE) for word in words if word.startswith(_IGNORE))
        options = tuple(word for word in words if not word.startswith(_IGNORE))
        return cls(target, ignored, options, int(timeout[1]) if timeout else None)


def read_blocks(name: str) -> list[dict[str, Any]]:
    """Return a list's blocks, each a `condition` and its `tests`."""
    return yaml.safe_load((LISTS / f"{name}.yml").read_text(encoding="utf-8"))[name]


def select_entries(name: str, gpus: Sequence[str], stage: str = STAGES[0]) -> list[Entry]:
    """Return the entries of a stage's blocks whose condition a machine with these GPUs meets."""
    blocks = [block for block in read_blocks(name) if block["condition"]["terms"]["stage"] == stage]
    if not blocks:
        raise SystemExit(f"{name} has no {stage} stage")
    unmet = [_unmet_need(block["condition"], gpus) for block in blocks]
    if all(unmet):
        raise SystemExit(f"{name} needs {unmet[0]}; this machine has {', '.join(gpus) or 'none'}")
    chosen = [block for block, need in zip(blocks, unmet, strict=True) if need is None]
    return [Entry.parse(line) for block in chosen for line in block["tests"]]


def _unmet_need(condition: dict[str, Any], gpus: Sequence[str]) -> str | None:
    """More GPUs than `lte` do no harm here: that bound only steers upstream's scheduler."""
    count = condition["ranges"]["system_gpu_count"]["gte"]
    patterns = condition.get("wildcards", {}).get("gpu", ["*"])
    matching = [gpu for gpu in gpus if any(fnmatch(gpu.lower(), each) for each in patterns)]
    return f"{count} GPU matching {' or '.join(patterns)}" if len(matching) < count else None


def require_real_host(name: str, entries: Sequence[Entry]) -> None:
    """Exit if the entries need `tensorrt_llm` and it cannot be imported."""
    if any(entry.target.startswith(REAL_HOST_TESTS) for entry in entries):
        command = [sys.executable, "-c", "import tensorrt_llm"]
        attempt = subprocess.run(command, capture_output=True, text=True)
        if attempt.returncode:
            cause = attempt.stderr.strip().rpartition("\n")[2]
            raise SystemExit(f"{name} needs tensorrt_llm, which cannot be imported: {cause}")


def run(entries: Sequence[Entry], pytest_arguments: Sequence[str]) -> int:
    """Run one pytest session for each set of options and timeout; return 0 if all passed."""
    sessions: dict[tuple[tuple[str, ...], int | None], list[Entry]] = {}
    for entry in entries:
        sessions.setdefault((entry.options, entry.minutes), []).append(entry)
    failed = False
    for (options, minutes), members in sessions.items():
        targets = [str(TESTS / entry.target) for entry in members]
        ignored = [f"{_IGNORE}{TESTS / path}" for entry in members for path in entry.ignored]
        command = [sys.executable, "-m", "pytest", *targets, *ignored, *options, *pytest_arguments]
        seconds = None if minutes is None else 60 * minutes * len(targets)
        try:
            failed |= subprocess.run(command, cwd=TESTS.parent, timeout=seconds).returncode != 0
        except subprocess.TimeoutExpired:
            print(f"timed out after {seconds} s: {' '.join(targets)}", file=sys.stderr)
            failed = True
    return int(failed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    names = sorted(path.stem for path in LISTS.glob("*.yml"))
    parser.add_argument("--stage", choices=STAGES, default=STAGES[0])
    parser.add_argument("name", choices=names, type=lambda text: Path(text).stem)
    parser.add_argument("pytest_arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    gpus = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
    entries = select_entries(args.name, gpus, args.stage)
    require_real_host(args.name, entries)
    return run(entries, args.pytest_arguments)


if __name__ == "__main__":
    sys.exit(main())
