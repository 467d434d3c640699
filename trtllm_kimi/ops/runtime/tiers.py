"""The names of kernels, forcing and watching the choice between them, and facts of the device."""

import contextlib
import enum
import functools
from collections.abc import Iterator

import torch

from trtllm_kimi.ops.runtime.scope import changed_scope


class Tier(str, enum.Enum):
    """The names in the ops' tables of kernels, fastest first. Each equals its string."""

    HOPPER = "hopper"
    TRITON = "triton"
    REFERENCE = "reference"

    def __str__(self) -> str:
        return self.value


recorders: list[dict[str, set[str]]] = []


def force_tier(name: str | None) -> contextlib.AbstractContextManager[None]:
    """Make this thread's ops take the kernel of that name or raise; None restores the usual choice.

    An op that has no such kernel takes its Triton one, or its reference if it has neither.
    """
    return changed_scope(forced=name)


@contextlib.contextmanager
def record_tiers() -> Iterator[dict[str, set[str]]]:
    """Collect, by op name, the kernels that the process's calls take while the block runs."""
    taken: dict[str, set[str]] = {}
    recorders.append(taken)
    try:
        yield taken
    finally:
        recorders[:] = [other for other in recorders if other is not taken]


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """Return an NVIDIA GPU's compute capability, and (0, 0) for any other device."""
    if device.type != "cuda" or torch.version.hip:
        return (0, 0)
    return torch.cuda.get_device_capability(device)


@functools.cache
def multiprocessor_count(device: torch.device) -> int:
    """Return the number of SMs. The interpreter's CPU counts as 8, so that work is still split."""
    if device.type != "cuda":
        return 8
    return torch.cuda.get_device_properties(device).multi_processor_count
