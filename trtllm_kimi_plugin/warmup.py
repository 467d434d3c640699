"""Compile an op's variants at its first eager call, which falls in the host's warm-up.

The cases copy the live call's dtypes and row pitches, which kernels are specialised on, but work on
random scratch tensors. Where the settings ask, each also runs on the reference and is compared.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch

from trtllm_kimi.ops.kda_decode import kda_decode
from trtllm_kimi.ops.kda_prefill import KdaPrefillPlan, kda_prefill
from trtllm_kimi.ops.latent import FP8
from trtllm_kimi.ops.mla_decode import mla_decode
from trtllm_kimi.ops.tiers import Tier, force_tier
from trtllm_kimi_plugin.settings import Settings, variable

PREFILL_LENGTHS = ((1,), (65, 3, 200), (2048,))
DECODE_BATCHES = (1, 3, 16, 64)
MLA_BATCHES_AND_PAGES = ((1, 64), (3, 5), (65, 2))
# Relative L2 error. Right kernels stay below 0.01 in bf16 and 0.03 in FP8; faults give 0.1 and up.
_LIMIT, _FP8_LIMIT = 0.02, 0.05

Case = Callable[[], Sequence[torch.Tensor]]  # Runs an op on fresh inputs; returns all it wrote.

_warmed: set[tuple[object, ...]] = set()


def is_recording(device: torch.device) -> bool:
    """Tell whether calls are being traced or captured rather than run."""
    if torch.compiler.is_compiling():
        return True
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def warm_prefill(inputs: Sequence[torch.Tensor], arguments: Mapping[str, Any]) -> bool:
    """Warm `kda_prefill` for calls like this one. Returns False if that has to wait."""

    def case(lengths: tuple[int, ...]) -> Sequence[torch.Tensor]:
        device, rows = inputs[0].device, len(lengths)
        tokens, scratch = _kda_scratch(inputs, arguments, sum(lengths), rows)
        scratch["cu_seqlens"] = arguments["cu_seqlens"].new_tensor([0, *accumulate(lengths)])
        scratch["has_initial_states"] = torch.ones(rows, dtype=torch.bool, device=device)
        out = kda_prefill(*tokens, **scratch, plan=KdaPrefillPlan.build(lengths, device))
        return out, scratch["state_pool"]

    cases = [functools.partial(case, lengths) for lengths in PREFILL_LENGTHS]
    return _warm("kda_prefill", (*inputs, arguments["state_pool"]), cases, _LIMIT)


def warm_decode(inputs: Sequence[torch.Tensor], arguments: Mapping[str, Any]) -> bool:
    """Warm `kda_decode` for calls like this one. Returns False if that has to wait."""
    pools = [name for name in ("state_pool", "conv_pool") if name in arguments]

    def case(batch: int) -> Sequence[torch.Tensor]:
        tokens, scratch = _kda_scratch(inputs, arguments, batch, batch)
        return kda_decode(*tokens, **scratch), *(scratch[name] for name in pools)

    cases = [functools.partial(case, batch) for batch in DECODE_BATCHES]
    return _warm("kda_decode", (*inputs, *(arguments[name] for name in pools)), cases, _LIMIT)


def warm_mla(q: torch.Tensor, kv_cache: torch.Tensor) -> bool:
    """Warm `mla_decode` for calls like this one. Returns False if that has to wait."""

    def case(batch: int, pages: int) -> Sequence[torch.Tensor]:
        random, capacity = _Random(q.device), pages * kv_cache.shape[1]
        ids = torch.arange(batch * pages, dtype=torch.int32, device=q.device).flip(0)
        table = ids.view(batch, 1, pages).repeat(1, 2, 1)[:, 0]  # The host's row stride.
        lengths = table.new_tensor([capacity - 7 * row % capacity for row in range(batch)])
        scale = torch.full((1,), 0.07, device=q.device)
        bmm1, bmm2 = (scale, scale) if q.dtype == FP8 else (0.07, 1.0)
        tensors = random.rows(q, batch), random.rows(kv_cache, batch * pages), table, lengths
        return (mla_decode(*tensors, bmm1_scale=bmm1, bmm2_scale=bmm2),)

    cases = [functools.partial(case, *size) for size in MLA_BATCHES_AND_PAGES]
    return _warm("mla_decode", (q, kv_cache), cases, _FP8_LIMIT if q.dtype == FP8 else _LIMIT)


def _warm(op: str, layout: Sequence[torch.Tensor], cases: Sequence[Case], limit: float) -> bool:
    device = layout[0].device
    if is_recording(device):
        return False
    key = (op, device, *((tensor.shape[1:], tensor.dtype) for tensor in layout))
    check = Settings.from_environment().checks_kernels(device)
    if key not in _warmed and (check or device.type == "cuda"):
        for case in cases:
            results = case()
            if check:
                _compare(op, results, case, limit)
        _warmed.add(key)
    return True


def _compare(op: str, results: Sequence[torch.Tensor], case: Case, limit: float) -> None:
    with force_tier(Tier.REFERENCE):
        references = case()
    for result, reference in zip(results, references, strict=True):
        error = float((result.float() - reference.float()).norm() / reference.float().norm())
        if not error <= limit:
            raise RuntimeError(
                f"{op} failed its self-check on this GPU: it differs from its reference by "
                f"{error:.3g}, over the limit of {limit}. Set {variable(op)}=off to use the host's."
            )


class _Random:
    """Seeded scratch tensors, which leave the host's random state alone."""

    def __init__(self, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)

    def rows(self, like: torch.Tensor, rows: int, keep_pitch: bool = False) -> torch.Tensor:
        values = torch.randn(rows, *like.shape[1:], generator=self._generator, device=like.device)
        if not keep_pitch:
            return values.to(like.dtype)
        strides = (max(like.stride(0), values[0].numel()), *values.stride()[1:])
        return like.new_empty_strided(values.shape, strides).copy_(values)


def _kda_scratch(
    inputs: Sequence[torch.Tensor], arguments: Mapping[str, Any], tokens: int, rows: int
) -> tuple[list[torch.Tensor], dict[str, Any]]:
    """Return q, k, v, g and beta, and the call's keywords with scratch in place of live tensors."""
    random, scratch = _Random(inputs[0].device), dict(arguments)
    for name in ("A_log", "dt_bias", "conv_weight", "norm_weight"):
        if name in scratch:
            scratch[name] = random.rows(scratch[name], len(scratch[name]))
    scratch["dt_bias"] -= 4  # Slow decay, so that a fault in the carried state shows.
    for name in ("state_pool", "conv_pool"):
        if name in scratch:
            scratch[name] = random.rows(scratch[name], rows)
    if "output_gate" in scratch:
        scratch["output_gate"] = random.rows(scratch["output_gate"], tokens, keep_pitch=True)
    scratch["state_indices"] = scratch["state_indices"].new_tensor(range(rows - 1, -1, -1))
    return [random.rows(tensor, tokens, keep_pitch=True) for tensor in inputs], scratch
