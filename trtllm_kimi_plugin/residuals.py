"""Our attention residuals, in place of two functions that the host's layers call by name."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from trtllm_kimi.hosts import warmup
from trtllm_kimi.hosts.interface import require_attributes, require_parameters
from trtllm_kimi.ops import attention_residual
from trtllm_kimi_plugin.host import TENSORRT_LLM, kimi_modeling

_MIX_ARGUMENTS = ("prefix_sum", "block_residual", "proj", "norm")
# Older hosts have only the first. The form that also adds calls the second.
_FUNCTIONS = {
    "_apply_attn_res": _MIX_ARGUMENTS,
    "_apply_attn_res_and_rmsnorm": (*_MIX_ARGUMENTS, "output_norm"),
}
_CHECKED_BLOCKS_AND_TOKENS = ((1, 1), (3, 65))


class _Mix:
    """Stands in for one of the host's functions, and remembers it."""

    def __init__(self, original: Callable[..., torch.Tensor]) -> None:
        self.__wrapped__ = original
        self._is_warm = False

    def __call__(
        self,
        prefix_sum: torch.Tensor,
        block_residual: torch.Tensor,
        proj: Any,
        norm: Any,
        output_norm: Any = None,
    ) -> torch.Tensor:
        """Mix `[T, D]` with the `[n, T, D]` earlier blocks; then apply `output_norm`, if any."""
        weights = {"proj_weight": proj.weight, "norm_weight": norm.weight}
        epsilons = {"eps": norm.eps}
        if output_norm is not None:
            weights["output_norm_weight"] = output_norm.weight
            name = "eps" if hasattr(output_norm, "eps") else "variance_epsilon"
            epsilons["output_norm_eps"] = getattr(output_norm, name)
        if not self._is_warm:
            self._is_warm = _warm(prefix_sum, weights | epsilons)
        return attention_residual(prefix_sum, block_residual, **weights, **epsilons)


def _warm(hidden: torch.Tensor, arguments: dict[str, Any]) -> bool:
    """Only the self-check needs this: each of the host's steps passes every number of blocks."""

    def case(blocks: int, tokens: int) -> Sequence[torch.Tensor]:
        rows = warmup.Scratch(hidden.device).rows(hidden, (1 + blocks) * tokens)
        rows = rows.unflatten(0, (-1, tokens))
        return (attention_residual(rows[0], rows[1:], **arguments),)

    cases = [functools.partial(case, *sizes) for sizes in _CHECKED_BLOCKS_AND_TOKENS]
    return warmup.warm(TENSORRT_LLM, "attention_residual", (hidden,), cases, tuple(arguments))


def check() -> None:
    """Raise `HostMismatchError` unless `_Mix` can stand in for the host's functions."""
    modeling = kimi_modeling()
    require_attributes(modeling, ("_apply_attn_res", "_FUSED_ATTN_RES_ENABLED"))
    for name in _FUNCTIONS.keys() & vars(modeling):
        require_parameters(getattr(modeling, name), _FUNCTIONS[name])


def install() -> None:
    """Send every K3 layer in this process to our op."""
    check()
    withdraw()
    modeling = kimi_modeling()
    modeling._FUSED_ATTN_RES_ENABLED = False  # Or the form that adds would bypass ours.
    for name in _FUNCTIONS.keys() & vars(modeling):
        setattr(modeling, name, _Mix(getattr(modeling, name)))


def withdraw() -> None:
    """Put back the host's functions, where an earlier model has replaced them."""
    modeling = kimi_modeling()
    for name in _FUNCTIONS:
        if isinstance(function := getattr(modeling, name, None), _Mix):
            setattr(modeling, name, function.__wrapped__)
