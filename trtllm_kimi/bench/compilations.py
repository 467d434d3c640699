"""Noticing when a kernel is built."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from trtllm_kimi.ops.runtime import loaded_kernels


@contextlib.contextmanager
def record_compilations() -> Iterator[list[str]]:
    """Give a list which, after the block, names the builds that were first used in it."""
    before, names = Counter(loaded_kernels()), list[str]()
    yield names
    names += Counter(loaded_kernels()) - before
