"""How a checked call runs: as one node under `torch.compile`, on its device, with no gradients."""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")


def run_beside(tensor: Any, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    """Call `function` with the tensor's GPU current, and with gradients off.

    Triton launches on the current device, wherever its arguments are. The kernels record no
    gradients, and a reference that did would tie the pools into the caller's graph.
    """
    if tensor.is_cuda and tensor.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(tensor.device), torch.no_grad():
            return function(*args, **kwargs)
    if not torch.is_grad_enabled():
        return function(*args, **kwargs)
    # `torch.no_grad()` would cost ten times as much.
    try:
        torch._C._set_grad_enabled(False)
        return function(*args, **kwargs)
    finally:
        torch._C._set_grad_enabled(True)


def mutating_op(name: str, *mutates: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register a function that only writes into its arguments as `trtllm_kimi::<name>`.

    Its parameters must be annotated with types that an op schema can hold. Its tensors must be
    positional, and the first argument must be one. Eager calls go straight to the function: the
    dispatcher would cost more host time than the launch itself.
    """

    def register(function: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(function)
        def run(*args: P.args, **kwargs: P.kwargs) -> None:
            run_beside(args[0], function, *args, **kwargs)

        op = torch.library.custom_op(f"trtllm_kimi::{name}", run, mutates_args=mutates)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            if torch.compiler.is_compiling():
                op(*args, **kwargs)
            else:
                run_beside(args[0], function, *args, **kwargs)

        return call

    return register
