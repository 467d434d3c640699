"""A kernel that lets its successor start, and writes its result only later."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer


@triton.jit
def _kernel(target, source, count, BLOCK: tl.constexpr):
    gdc_launch_dependents()
    deadline = globaltimer() + 5_000_000
    while globaltimer() < deadline:
        pass
    i = tl.arange(0, BLOCK)
    tl.store(target + i, tl.load(source + i, i < count), i < count)


def late_copy(target, source):
    """Copy a small contiguous tensor after 5 ms, which is time enough to launch the next kernel."""
    _kernel[(1,)](target, source, source.numel(), triton.next_power_of_2(source.numel()))
