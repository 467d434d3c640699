"""The contract of `kda_prefill`, its checks and its choice of kernel."""

import functools
import importlib
from types import ModuleType
from typing import Any

import torch

from trtllm_kimi.ops.delta_rule.inputs import (
    KdaInputs,
    check_inputs,
    check_state_pool,
    resolve_output,
)
from trtllm_kimi.ops.delta_rule.pool_rows import check_sequences
from trtllm_kimi.ops.delta_rule.prefill import hopper, reference
from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall
from trtllm_kimi.ops.delta_rule.prefill.plan import KdaPrefillPlan
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import check_tensor
from trtllm_kimi.ops.runtime.library import mutating_op, run_beside
from trtllm_kimi.ops.runtime.tiers import Tier, accepts, select_tier

_ALL_ACCEPT = {Tier.HOPPER: accepts, Tier.TRITON: accepts}
_READ = ("q", "k", "v", "g", "beta", "state_pool")
# Every tier reads a head's tokens before it writes their outputs.
_IN_PLACE = ("q", "k", "v", "g")
# A remembered launch holds the scalars' values, which a tensor or an array could change unseen.
_PLAIN_TYPES = frozenset((float, int, bool, type(None)))


def kda_prefill(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    state_pool: torch.Tensor,
    state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_states: torch.Tensor | None = None,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    lower_bound: float | None = None,
    scale: float | None = None,
    use_qk_l2norm_in_kernel: bool = True,
    use_gate_in_kernel: bool = True,
    use_beta_sigmoid_in_kernel: bool = True,
    plan: KdaPrefillPlan | None = None,
    out: torch.Tensor | None = None,
    initial_state_indices: torch.Tensor | None = None,
    snapshot_positions: torch.Tensor | None = None,
    snapshot_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Run the gated delta rule over N packed sequences, updating their states in place.

    For each token and head, with the state S [V, K] in float32:

        S <- S diag(exp g);  S <- S + beta (v - S k) k^T;  output = scale S q

    The kernels read nothing back to the host. Per-token tensors may have any token stride.

    Args:
        q: `[T, H, K]`. For GDN it may have fewer heads, if they divide H.
        k: Like `q`.
        v: `[T, H, V]`, in `q`'s dtype.
        g: `[T, H, K]`, or `[T, H]` for GDN.
        beta: `[T, H]`.
        state_pool: `[slots, H, V, K]`, float32 or bfloat16, dense rows at any `stride(0)`.
        state_indices: `[N]`, the slot that receives each row's final state. Real slots are
            distinct. A row whose slot is out of range is padding: it touches no state, takes no
            snapshot and gives zeros.
        cu_seqlens: `[N + 1]`, ascending token offsets. Sequences may be empty, and tokens that
            belong to none give zeros.
        has_initial_states: Bool `[N]`; None means all False. A False row starts from zero, and
            its slot's old contents are never read.
        A_log: `[H]`, needed with `use_gate_in_kernel`.
        dt_bias: `[H * K]`, or `[H]` for GDN; None means zero.
        lower_bound: Selects `lower_bound * sigmoid(exp(A_log) * (g + dt_bias))` as the log decay;
            None selects `-exp(A_log) * softplus(g + dt_bias)`. Without `use_gate_in_kernel` it
            promises that no log decay lies below it, which may allow a faster kernel.
        scale: Defaults to `K ** -0.5`.
        use_qk_l2norm_in_kernel: Divide q and k by `sqrt(sum of squares + 1e-6)`.
        use_gate_in_kernel: Apply the gate; otherwise `g` is the log decay, at most 0.
        use_beta_sigmoid_in_kernel: Apply a sigmoid to `beta`.
        plan: The step's schedule, built from the lengths that `cu_seqlens` holds.
        out: Where to write the result. It may be `q`, `k`, `v` or `g` itself.
        initial_state_indices: `[N]`, the slots that resumed rows start from instead of their own.
            Rows may share one, but no other row may write it. One out of range reads as zero.
        snapshot_positions: `[N, S]`, in any order. Row n's state after this many of its tokens in
            this call, from 0 to its length, is written to the matching `snapshot_indices` slot.
        snapshot_indices: `[N, S]`, slots that nothing else in the call uses. An entry whose slot
            or position is out of range is ignored.

    Returns:
        `[T, H, V]` in `v`'s dtype.
    """
    options = (
        lower_bound, scale,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel,
    )  # fmt: skip
    tables = (
        state_indices, cu_seqlens, has_initial_states,
        initial_state_indices, snapshot_positions, snapshot_indices,
    )  # fmt: skip
    tracing, layout = torch.compiler.is_compiling(), None
    if not tracing and isinstance(plan, KdaPrefillPlan):
        tensors = [q, k, v, g, out, state_pool, beta, A_log, dt_bias, *tables]
        layout = _layout_of(tensors, options)
        if (result := _repeat_launch(plan, layout, tensors)) is not None:
            return result

    inputs = check_inputs(q, k, v, g, beta, A_log, dt_bias, *options)
    check_state_pool(state_pool, inputs)
    out = resolve_output(out, inputs)
    check_apart(out, _READ, (q, k, v, g, beta, state_pool), _IN_PLACE)
    check_sequences(out.device, *tables)
    if tracing:
        # Without the plan, for which the graph would be compiled again at each set of lengths.
        _traced(*inputs, out, state_pool, *tables)
        return out
    if plan is not None:
        _check_plan(plan, state_indices.shape[0], out.shape[0], out.device)
    launcher = run_beside(out, _dispatch, PrefillCall(inputs, out, state_pool, *tables, plan))
    if plan is not None and launcher is not None and layout is not None:
        plan._memo["launch"] = layout, launcher
    return out


def _layout_of(tensors: list[Any], options: tuple[Any, ...]) -> list[Any] | None:
    """Return all that the checks and the launch read from the arguments, but for addresses."""
    if not _PLAIN_TYPES.issuperset(map(type, options)):
        return None
    try:
        layout: list[Any] = [
            None if t is None else (t.shape, t.stride(), t.dtype, t.device) for t in tensors
        ]
    except AttributeError:
        return None  # the checks will name the argument that is no tensor
    return [*layout, options]


def _repeat_launch(
    plan: KdaPrefillPlan, layout: list[Any] | None, tensors: list[Any]
) -> torch.Tensor | None:
    """Run a call that is laid out like the plan's last one, and so has passed every check.

    A step makes one such call for each layer, and the checks take longer than the launch.
    """
    known, launcher = plan._memo.get("launch", ((), None))
    if (
        known != layout
        or select_tier("kda_prefill", launcher.device, _ALL_ACCEPT) is not Tier.HOPPER
    ):
        return None
    q, k, v, g, out, state_pool, beta = tensors[:7]
    if out is None:
        tensors[4] = out = torch.empty_like(v, memory_format=torch.contiguous_format)
    else:
        check_apart(out, _READ, (q, k, v, g, beta, state_pool), _IN_PLACE)
    return out if launcher(tensors) else None


def _check_plan(plan: KdaPrefillPlan, rows: int, tokens: int, device: torch.device) -> None:
    if not isinstance(plan, KdaPrefillPlan):
        raise TypeError(f"plan must be a KdaPrefillPlan, got {type(plan).__name__}")
    if len(plan.lengths) != rows or sum(plan.lengths) > tokens:
        raise ValueError(
            f"plan is for {len(plan.lengths)} sequences of {sum(plan.lengths)} tokens in all, "
            f"but the call has {rows} sequences and {tokens} tokens"
        )
    table, shape = plan.chunk_indices, (plan.chunks, 2)
    check_tensor("plan.chunk_indices", table, shape, (torch.int32,), device, dense_from=0)


def _dispatch(call: PrefillCall) -> hopper.Launcher | None:
    """Run the call, and return its launcher if the tuned tier took it."""
    tiers = {
        Tier.HOPPER: lambda: hopper.refusal(call),
        Tier.TRITON: lambda: _portable().refusal(call),
    }
    tier = select_tier("kda_prefill", call.out.device, tiers)
    if tier is Tier.HOPPER:
        launcher = hopper.Launcher(call)
        launcher(call.tensors())
        return launcher
    if tier is Tier.TRITON:
        _portable().run(call)
    else:
        reference.run(call)
    return None


@functools.cache
def _portable() -> ModuleType:
    return importlib.import_module("trtllm_kimi.ops.delta_rule.prefill.triton.launch")


@mutating_op("kda_prefill", "out", "state_pool")
def _traced(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    lower_bound: float | None,
    scale: float,
    use_qk_l2norm: bool,
    use_beta_sigmoid: bool,
    out: torch.Tensor,
    state_pool: torch.Tensor,
    state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_states: torch.Tensor | None,
    initial_state_indices: torch.Tensor | None,
    snapshot_positions: torch.Tensor | None,
    snapshot_indices: torch.Tensor | None,
) -> None:
    inputs = KdaInputs(
        q, k, v, g, beta, A_log, dt_bias, lower_bound, scale, use_qk_l2norm, use_beta_sigmoid
    )
    call = PrefillCall(
        inputs, out, state_pool, state_indices, cu_seqlens, has_initial_states,
        initial_state_indices, snapshot_positions, snapshot_indices, None,
    )  # fmt: skip
    _dispatch(call)
