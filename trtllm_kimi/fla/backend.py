"""Our chunked functions as a backend in FLA's registry."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch

from trtllm_kimi.fla.gdn import chunk_gated_delta_rule
from trtllm_kimi.fla.kda import chunk_kda
from trtllm_kimi.log import warn_once
from trtllm_kimi.ops.delta_rule.step.call import KERNEL_HEAD_SIZES

# Why the call that is going through FLA's registry for a second time is not ours.
_refusal: contextvars.ContextVar[str | None] = contextvars.ContextVar("refusal", default=None)


def register() -> None:
    """Make FLA's own `chunk_kda` and `chunk_gated_delta_rule` try our kernels first.

    That holds for names already imported too. A call that we do not take, such as one that needs
    gradients, goes to FLA's next backend, and the reason is logged once. `FLA_TRTLLM_KIMI=0` turns
    this backend off, and registering twice changes nothing.

    Raises:
        ImportError: FLA is missing, or has no such registry.
    """
    try:
        from fla import backends
        from fla.ops import gated_delta_rule, kda
    except ImportError as error:
        raise ImportError(
            f"trtllm_kimi.fla.register needs fla-core 0.6.2 or later: {error}"
        ) from error

    class Backend(backends.BaseBackend):
        backend_type = "trtllm_kimi"
        env_var = "FLA_TRTLLM_KIMI"
        priority = 2  # FlashKDA and FlashQLA have 3, and the lowest goes first.

    for theirs, ours in (
        (kda.chunk_kda, chunk_kda),
        (gated_delta_rule.chunk_gated_delta_rule, chunk_gated_delta_rule),
    ):
        backends.register(theirs, backend=Backend, verifier=_verify)(_ours_first(ours, theirs))


def _verify(*args: Any, **kwargs: Any) -> tuple[bool, str | None]:
    return _refusal.get() is None, _refusal.get()


def _ours_first(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
    """Our own checks are the verifier, so that no form of call that FLA takes can fail here."""

    def run(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        try:
            _refuse_the_reference(q, v)
            return ours(q, k, v, *args, **kwargs)
        except (NotImplementedError, ValueError, TypeError) as error:
            reason = str(error)
        warn_once(f"trtllm_kimi.fla: leaving {ours.__name__} to FLA: {reason}")
        token = _refusal.set(reason)
        try:
            return theirs(q, k, v, *args, **kwargs)
        finally:
            _refusal.reset(token)

    return run


def _refuse_the_reference(q: torch.Tensor, v: torch.Tensor) -> None:
    """Where FLA can run at all, it is faster than our token loop."""
    sizes = (*q.shape[-1:], *v.shape[-1:])
    if not q.is_cpu and not set(sizes).issubset(KERNEL_HEAD_SIZES):
        raise NotImplementedError(f"head sizes must be among {KERNEL_HEAD_SIZES}, got {sizes}")
