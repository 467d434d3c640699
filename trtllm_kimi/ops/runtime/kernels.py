"""The rows of an op's table of kernels, and the choice between them."""

import functools
import importlib
import os
import pkgutil
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtllm_kimi.log import warn_once
from trtllm_kimi.ops.runtime.cuda import Arch, Launch, Launcher
from trtllm_kimi.ops.runtime.cuda.kernel import loaded_variants
from trtllm_kimi.ops.runtime.scope import current_scope
from trtllm_kimi.ops.runtime.tiers import Tier

# Says why a kernel cannot take the call, or returns None if it can.
Refusal = Callable[[Any], str | None]


def _accepts(call: Any) -> None:
    return None


class OpKernel:
    """One implementation of an op, for one architecture or, without one, for any GPU."""

    package: str | None = "cuda.bindings"

    def __init__(
        self,
        name: str,
        run: Callable[[Any], object],
        refusal: Refusal = _accepts,
        arch: Arch | None = None,
    ) -> None:
        self.name, self.run, self.refusal, self.arch = str(name), run, refusal, arch

    def runs_on(self, device: torch.device) -> bool:
        return device.type == "cuda" if self.arch is None else self.arch.runs_on(device)


class Cuda(OpKernel):
    """CUDA kernels whose launches are described and not made, so that they can be remembered."""

    def __init__(
        self, name: str, arch: Arch, launches: Callable[[Any], Sequence[Launch]], refusal: Refusal
    ) -> None:
        super().__init__(name, lambda call: Launcher.once(launches(call)), refusal, arch)
        self.launches = launches


class Triton(OpKernel):
    """Portable kernels. `run` is "module:function", as importing the module imports Triton."""

    package = "triton"

    def __init__(self, run: str, refusal: Refusal = _accepts) -> None:
        resolve = functools.cache(lambda: pkgutil.resolve_name(run))
        super().__init__(Tier.TRITON, lambda call: resolve()(call), refusal)


class Reference(OpKernel):
    """The specification in plain PyTorch, which takes every valid call on every device."""

    package = None

    def __init__(self, run: Callable[[Any], object]) -> None:
        super().__init__(Tier.REFERENCE, run)

    def runs_on(self, device: torch.device) -> bool:
        return True


def choose_kernel(
    op: str, kernels: Sequence[OpKernel], call: Any, device: torch.device
) -> OpKernel:
    """Return the first kernel that runs on `device` and takes the call, or else the last.

    Raises:
        ValueError: The forced kernel refuses the call.
    """
    if (forced := current_scope().forced) is not None:
        return _require(forced, op, kernels, call, device)
    for kernel in kernels[:-1]:
        if not kernel.runs_on(device):
            continue
        reason = _import_failure(kernel.package) or kernel.refusal(call)
        if reason is None:
            return kernel
        warn_once(f"{op}: falling back from the {kernel.name} kernel: {reason}")
    return kernels[-1]


def loaded_kernels() -> list[str]:
    """Name every build of our kernels that this process has compiled or read from a cache."""
    names = list(loaded_variants)
    if (jit := sys.modules.get("triton.runtime.jit")) is None:
        return names
    modules = [each for name, each in list(sys.modules.items()) if name.startswith("trtllm_kimi.")]
    found = (x for module in modules for x in vars(module).values() if type(x) is jit.JITFunction)
    for function in {id(each): each for each in found}.values():
        for builds, *_ in list(function.device_caches.values()):
            names += [f"{function.__name__} {key}" for key in list(builds)]
    return names


def _require(
    name: str, op: str, kernels: Sequence[OpKernel], call: Any, device: torch.device
) -> OpKernel:
    named = {kernel.name: kernel for kernel in kernels}
    kernel = named.get(name) or named.get(Tier.TRITON) or kernels[-1]
    interpreted = isinstance(kernel, Triton) and os.environ.get("TRITON_INTERPRET") == "1"
    reason: str | None = f"it does not run on {device}"
    if interpreted or kernel.runs_on(device):
        reason = _import_failure(kernel.package) or kernel.refusal(call)
    if reason is not None:
        raise ValueError(f"{op}: the forced {kernel.name} kernel refuses this call: {reason}")
    return kernel


@functools.cache
def _import_failure(package: str | None) -> str | None:
    try:
        if package is not None:
            importlib.import_module(package)
    except (ImportError, OSError) as error:
        return f"{package} cannot be imported: {error}"
    return None
