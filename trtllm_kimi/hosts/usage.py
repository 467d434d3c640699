"""Which kernel took each op's calls: the proof that our parts ran, not that they were installed."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from trtllm_kimi.log import logger
from trtllm_kimi.ops.runtime import call_counts

_scratch_calls: Counter[tuple[str, str]] = Counter()


def _all_calls() -> Counter[tuple[str, str]]:
    counts = call_counts()
    return Counter({(op, kernel): n for op in counts for kernel, n in counts[op].items()})


@contextlib.contextmanager
def uncounted() -> Iterator[None]:
    """Leave the calls inside the block, which are on scratch tensors, out of `host_calls`."""
    before = _all_calls()
    try:
        yield
    finally:
        _scratch_calls.update(_all_calls() - before)


def host_calls() -> dict[str, dict[str, int]]:
    """Count this process's calls by op and kernel. A graph's capture counts; its replays do not."""
    calls: dict[str, dict[str, int]] = {}
    for (op, kernel), count in sorted((_all_calls() - _scratch_calls).items()):
        calls.setdefault(op, {})[kernel] = count
    return calls


def log_usage(rank: object) -> None:
    """Log `host_calls` in one line."""
    ops = (
        f"{op} ({', '.join(f'{kernel} {count}' for kernel, count in kernels.items())})"
        for op, kernels in host_calls().items()
    )
    logger.warning("trtllm_kimi kernel calls, rank %s: %s", rank, ", ".join(ops) or "none")
