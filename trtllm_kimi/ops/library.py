"""Registration with `torch.library`, so that `torch.compile` holds an op as one node."""

import functools
from collections.abc import Callable
from typing import ParamSpec

import torch

P = ParamSpec("P")


def mutating_op(name: str, *mutates: str) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register a function that only writes into its arguments as `trtllm_kimi::<name>`.

    Its parameters must be annotated with types that an op schema can hold, and its tensors must
    be positional. Eager calls go straight to the function: the dispatcher would cost more host
    time than the launch itself.
    """

    def register(function: Callable[P, None]) -> Callable[P, None]:
        op = torch.library.custom_op(f"trtllm_kimi::{name}", function, mutates_args=mutates)

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> None:
            if torch.compiler.is_compiling():
                op(*args, **kwargs)
            else:
                function(*args, **kwargs)

        return call

    return register
