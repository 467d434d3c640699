"""The contract of `kda_prefill`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.delta_rule.inputs import check_inputs, resolve_output
from trtllm_kimi.ops.delta_rule.pool_rows import check_sequences
from trtllm_kimi.ops.delta_rule.prefill import hopper, reference
from trtllm_kimi.ops.delta_rule.prefill.call import PrefillCall
from trtllm_kimi.ops.delta_rule.prefill.plan import KdaPrefillPlan
from trtllm_kimi.ops.delta_rule.stages import check_stages
from trtllm_kimi.ops.runtime import Cuda, Reference, Triton, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import check_float, check_tensor
from trtllm_kimi.ops.runtime.cuda import SM90

_TRITON_HEAD_SIZES = (32, 64, 128, 256)
_READ = ("q", "k", "v", "g", "beta", "output_gate", "state_pool", "conv_pool")
# Every tier reads a head's tokens before it writes their outputs, but a convolution reads back.
_IN_PLACE = ("g", "output_gate")
_IN_PLACE_WITHOUT_CONV = ("q", "k", "v", *_IN_PLACE)


def _triton_refusal(call: PrefillCall) -> str | None:
    sizes = call.state_pool.shape[2:]
    if sizes[0] not in _TRITON_HEAD_SIZES or sizes[1] not in _TRITON_HEAD_SIZES:
        return f"head sizes must be among {_TRITON_HEAD_SIZES}, got {tuple(sizes)}"
    if torch.float64 in (call.out.dtype, call.state_pool.dtype):
        return "it does not compute in float64"
    return None


@op(
    Cuda("hopper", SM90, hopper.launches, hopper.refusal),
    Triton("trtllm_kimi.ops.delta_rule.prefill.triton.launch:run", _triton_refusal),
    Reference(reference.run),
    writes=("out", "state_pool", "conv_pool"),
    returns="out",
)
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
    conv_weight: torch.Tensor | None = None,
    conv_pool: torch.Tensor | None = None,
    output_gate: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
    norm_eps: float = 1e-5,
    gate_activation: str = "sigmoid",
    plan: KdaPrefillPlan | None = None,
    out: torch.Tensor | None = None,
    initial_state_indices: torch.Tensor | None = None,
    snapshot_positions: torch.Tensor | None = None,
    snapshot_indices: torch.Tensor | None = None,
) -> PrefillCall:
    """Run the gated delta rule over N packed sequences, updating their states in place.

    For each token and head, with the state S [V, K] in float32:

        S <- S diag(exp g);  S <- S + beta (v - S k) k^T;  output = scale S q

    With `conv_weight`, q, k and v first pass through their causal convolution and SiLU; with
    `output_gate`, the outputs end in the gated RMSNorm. Windows follow the states: whatever
    is said below of a row's state, its slots and its snapshots holds for its window too.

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
        conv_weight: `[C, W]` over the channels of q, k and v, in that order.
        conv_pool: `[slots, C, W - 1]` in `q`'s dtype, with any strides: each sequence's latest
            raw inputs, oldest first.
        output_gate: `[T, H, V]`, before its activation.
        norm_weight: `[V]`.
        norm_eps: Added to the mean square.
        gate_activation: "sigmoid" for KDA, "silu" for GDN.
        plan: The step's schedule, built from the lengths that `cu_seqlens` holds.
        out: Where to write the result. It may be `g` or `output_gate` itself and, without a
            convolution, `q`, `k` or `v`.
        initial_state_indices: `[N]`, the slots that resumed rows start from instead of their own.
            Rows may share one, but no other row may write it. One out of range reads as zero.
        snapshot_positions: `[N, S]`, in any order. Row n's state after this many of its tokens in
            this call, from 0 to its length, is written to the matching `snapshot_indices` slot.
        snapshot_indices: `[N, S]`, slots that nothing else in the call uses. An entry whose slot
            or position is out of range is ignored.

    Returns:
        `[T, H, V]` in `v`'s dtype.
    """
    inputs = check_inputs(
        q, k, v, g, beta, A_log, dt_bias, lower_bound, scale,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel,
    )  # fmt: skip
    tables = (
        state_indices, cu_seqlens, has_initial_states,
        initial_state_indices, snapshot_positions, snapshot_indices,
    )  # fmt: skip
    if torch.compiler.is_compiling():
        plan = None  # or the graph would be compiled again for each set of lengths
    call = PrefillCall(
        inputs, resolve_output(out, inputs), state_pool, conv_weight, conv_pool, output_gate,
        norm_weight, check_float("norm_eps", norm_eps), gate_activation, *tables, plan,
    )  # fmt: skip
    check_stages(call)
    if out is not None:
        in_place = _IN_PLACE_WITHOUT_CONV if conv_weight is None else _IN_PLACE
        check_apart(out, _READ, (q, k, v, g, beta, output_gate, state_pool, conv_pool), in_place)
    check_sequences(v.device, *tables)
    if plan is not None:
        _check_plan(plan, state_indices.shape[0], v.shape[0], v.device)
    return call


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
