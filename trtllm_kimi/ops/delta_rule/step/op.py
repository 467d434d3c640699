"""The contract of `kda_decode`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.delta_rule.inputs import check_inputs, resolve_output
from trtllm_kimi.ops.delta_rule.stages import check_stages
from trtllm_kimi.ops.delta_rule.step import hopper, reference
from trtllm_kimi.ops.delta_rule.step.call import (
    StepCall,
    check_aliases,
    check_slots,
    step_refusal,
)
from trtllm_kimi.ops.runtime import Cuda, Reference, Triton, op
from trtllm_kimi.ops.runtime.checks import check_float
from trtllm_kimi.ops.runtime.cuda import SM90


@op(
    Cuda("hopper", SM90, hopper.launches, hopper.refusal),
    Triton("trtllm_kimi.ops.delta_rule.step.triton.decode:run", step_refusal),
    Reference(reference.run),
    writes=("out", "state_pool", "conv_pool"),
    returns="out",
)
def kda_decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    state_pool: torch.Tensor,
    state_indices: torch.Tensor,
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
    out: torch.Tensor | None = None,
) -> StepCall:
    """Advance each of B requests by one token of the gated delta rule, in one launch.

    The recurrence and the arguments from `A_log` to the three flags are those of `kda_prefill`.
    With `conv_weight` the same kernel first passes q, k and v through their causal convolution
    and SiLU; with `output_gate` it ends with the gated RMSNorm. Nothing is rounded in between.

    Args:
        q: `[B, H, K]`, at any token stride like the other inputs. For GDN it may have fewer
            heads, if they divide H.
        k: Like `q`.
        v: `[B, H, V]`, in `q`'s dtype.
        g: `[B, H, K]`, or `[B, H]` for GDN.
        beta: `[B, H]`.
        state_pool: `[slots, H, V, K]`, float32 or bfloat16, dense rows at any `stride(0)`.
        state_indices: `[B]`. Each slot is read, so it must hold a state. Real slots are distinct.
            A row whose slot is out of range is padding: it touches nothing and gives zeros.
            Padding rows may instead share a dummy slot, whose contents and outputs mean nothing.
        conv_weight: `[C, W]` over the channels of q, k and v, in that order.
        conv_pool: `[slots, C, W - 1]` in `q`'s dtype, with any strides: each request's latest
            raw inputs, oldest first. It is shifted in place.
        output_gate: `[B, H, V]`, before its activation.
        norm_weight: `[V]`.
        norm_eps: Added to the mean square.
        gate_activation: "sigmoid" for KDA, "silu" for GDN.
        out: Where to write the result. It may be `v` or `output_gate` itself.

    Returns:
        `[B, H, V]` in `v`'s dtype.
    """
    inputs = check_inputs(
        q, k, v, g, beta, A_log, dt_bias, lower_bound, scale,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel,
    )  # fmt: skip
    norm_eps = check_float("norm_eps", norm_eps)
    call = StepCall(
        inputs, resolve_output(out, inputs), state_pool, state_indices,
        conv_weight, conv_pool, output_gate, norm_weight, norm_eps, gate_activation,
    )  # fmt: skip
    check_stages(call)
    if out is not None:
        check_aliases(call)
    check_slots("state_indices", state_indices, q.shape[0], q.device)
    return call
