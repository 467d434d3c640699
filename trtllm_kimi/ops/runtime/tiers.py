"""The choice between an op's implementations: tuned, portable or reference."""

import contextlib
import enum
import functools
import importlib
import os
from collections.abc import Callable, Iterator, Mapping

import torch

from trtllm_kimi.log import warn_once


class Tier(enum.Enum):
    """An implementation of an op, fastest first."""

    HOPPER = "hopper"
    TRITON = "triton"
    REFERENCE = "reference"


# Says why a tier cannot take the call at hand, or returns None if it can.
Refusal = Callable[[], str | None]

_forced: Tier | None = None
_recorders: list[dict[str, set[Tier]]] = []


def accepts() -> None:
    """The refusal of a tier that takes every valid call."""


def select_tier(op: str, device: torch.device, tiers: Mapping[Tier, Refusal]) -> Tier:
    """Return the fastest tier that runs on `device` and takes the call.

    Args:
        op: The op's name, for messages.
        device: Where the call's tensors live.
        tiers: The op's kernels, fastest first. The reference is implied and takes everything.

    Raises:
        ValueError: The forced tier refuses the call.
    """
    tier = _fastest(op, device, tiers) if _forced is None else _require(_forced, op, device, tiers)
    for recorder in _recorders:
        recorder.setdefault(op, set()).add(tier)
    return tier


def _fastest(op: str, device: torch.device, tiers: Mapping[Tier, Refusal]) -> Tier:
    for tier, refusal in tiers.items():
        if not _is_built_for(tier, device):
            continue
        reason = _load_compiler(tier) or refusal()
        if reason is None:
            return tier
        warn_once(f"{op}: falling back from the {tier.value} kernel: {reason}")
    return Tier.REFERENCE


def _require(tier: Tier, op: str, device: torch.device, tiers: Mapping[Tier, Refusal]) -> Tier:
    if tier is Tier.HOPPER and tier not in tiers:
        tier = Tier.TRITON
    if tier is Tier.REFERENCE:
        return tier
    reason = _load_compiler(tier) or tiers[tier]()
    interpreted = tier is Tier.TRITON and os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or _is_built_for(tier, device)):
        reason = f"it does not run on {device}"
    if reason is not None:
        raise ValueError(f"{op}: the forced {tier.value} kernel refuses this call: {reason}")
    return tier


@contextlib.contextmanager
def force_tier(tier: Tier | None) -> Iterator[None]:
    """Make every op in this process take `tier` or raise; None restores the usual choice.

    Under `Tier.HOPPER`, ops that have no tuned kernel take their portable one.
    """
    global _forced
    previous, _forced = _forced, tier
    try:
        yield
    finally:
        _forced = previous


@contextlib.contextmanager
def record_tiers() -> Iterator[dict[str, set[Tier]]]:
    """Collect, by op name, the tiers that calls inside the block take."""
    _recorders.append({})
    try:
        yield _recorders[-1]
    finally:
        _recorders.pop()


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


def _is_built_for(tier: Tier, device: torch.device) -> bool:
    return capability(device) == (9, 0) if tier is Tier.HOPPER else device.type == "cuda"


@functools.cache
def _load_compiler(tier: Tier) -> str | None:
    """Import and set up the package that builds a tier. Return why that failed, or None."""
    package = "cuda-python" if tier is Tier.HOPPER else "triton"
    try:
        if tier is Tier.HOPPER:
            importlib.import_module("cuda.bindings")
        else:
            importlib.import_module("trtllm_kimi.ops.runtime.triton_cache").install()
    except (ImportError, OSError) as error:
        return f"{package} cannot be imported: {error}"
    return None
