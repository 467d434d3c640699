"""The contract of `routed_experts`, its checks and its kernels."""

import torch

from trtllm_kimi.ops.experts import hopper, reference
from trtllm_kimi.ops.experts.call import ExpertsCall
from trtllm_kimi.ops.experts.weights import Mxfp4Experts, check_experts
from trtllm_kimi.ops.runtime import Cuda, Reference, Triton, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_flag,
    check_positive,
    check_rows,
    check_tensor,
)
from trtllm_kimi.ops.runtime.cuda import SM90

ACTIVATIONS = ("situ", "silu")


@op(
    Cuda("hopper", SM90, hopper.launches, hopper.refusal),
    Triton("trtllm_kimi.ops.experts.triton.launch:run"),
    Reference(reference.run),
    writes=("out",),
    returns="out",
    empty=lambda call: not call.out.numel(),
)
def routed_experts(
    x: torch.Tensor,
    experts: Mxfp4Experts,
    expert_ids: torch.Tensor,
    expert_weights: torch.Tensor,
    *,
    activation: str = "situ",
    situ_beta: float = 4.0,
    situ_linear_beta: float = 25.0,
    expert_map: torch.Tensor | None = None,
    fp8_activations: bool = False,
    out: torch.Tensor | None = None,
) -> ExpertsCall:
    """Return each token's weighted sum of `w2 @ act(w1 @ x, w3 @ x)` over its experts.

    The bits are the same from run to run, and a token's NaN stays its own. The kernels read nothing
    back and their grids depend on shapes alone, so a captured call replays with any routing.

    Args:
        x: `[T, L]`, at any token stride. The Hopper kernel takes bf16.
        experts: From `Mxfp4Experts.pack`.
        expert_ids: int32 or int64 `[T, k]`. An id outside 0 to E - 1 is padding or another rank's
            expert, and adds nothing.
        expert_weights: `[T, k]`, in any float dtype.
        activation: "silu" is `silu(gate) * up`. "situ" is K3's,
            `b * tanh(gate / b) * sigmoid(gate) * c * tanh(up / c)`.
        situ_beta: SiTU's b.
        situ_linear_beta: SiTU's c.
        expert_map: int32 `[all ranks' experts]`. If given, ids are first looked up in it, and
            those outside it add nothing.
        fp8_activations: Allow gate and up to take `x` rounded to E4M3, under a scale for each
            token. The Hopper kernel does so in large steps, whose error then rises to about 4%.
        out: Like `x`, and may be `x`.

    Returns:
        `out`, in `x`'s dtype.
    """
    check_experts(experts)
    device = experts.device
    check_tensor("x", x, ("T", experts.hidden_size), FLOAT_DTYPES, device, dense_from=1)
    check_tensor("expert_ids", expert_ids, (x.shape[0], "k"), INDEX_DTYPES, device)
    weight_dtypes = (*FLOAT_DTYPES, torch.float64)
    check_tensor("expert_weights", expert_weights, expert_ids.shape, weight_dtypes, device)
    if expert_ids.shape[1] == 0:
        raise ValueError("expert_ids must name at least one expert for each token")
    if expert_map is not None:
        check_tensor("expert_map", expert_map, ("experts",), (torch.int32,), device, dense_from=0)
        if expert_map.shape[0] == 0:
            raise ValueError("expert_map must not be empty")
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation must be 'situ' or 'silu', got {activation!r}")
    beta = check_positive("situ_beta", situ_beta)
    linear_beta = check_positive("situ_linear_beta", situ_linear_beta)
    fp8 = check_flag("fp8_activations", fp8_activations)
    if out is None:
        out = x.new_empty(x.shape)
    else:
        check_rows("out", out, x.shape, (x.dtype,), device)
        check_apart(out, ("x", "expert_weights"), (x, expert_weights), in_place=("x",))
    return ExpertsCall(
        x, experts, expert_ids, expert_weights, expert_map, activation, beta, linear_beta, fp8, out
    )
