"""The contracts of `kda_verify` and `kda_commit`, their checks and their choice of kernel."""

import torch

from trtllm_kimi.ops.delta_rule.inputs import check_inputs, resolve_output
from trtllm_kimi.ops.delta_rule.pool_rows import check_indices
from trtllm_kimi.ops.delta_rule.step import hopper
from trtllm_kimi.ops.delta_rule.step import verify_reference as reference
from trtllm_kimi.ops.delta_rule.step.call import (
    CommitCall,
    StepCall,
    VerifyCall,
    check_aliases,
    check_stages,
    kernel_refusal,
    step_refusal,
)
from trtllm_kimi.ops.delta_rule.step.hopper.launch import Drafts
from trtllm_kimi.ops.delta_rule.step.records import DraftRecords, check_pools, check_records
from trtllm_kimi.ops.runtime import Cuda, Reference, Triton, op
from trtllm_kimi.ops.runtime.checks import check_float
from trtllm_kimi.ops.runtime.cuda import SM90

_TRITON = "trtllm_kimi.ops.delta_rule.step.triton"


def _drafts(call: VerifyCall) -> Drafts:
    return *call.records, call.num_accepted


@op(
    Cuda(
        "hopper",
        SM90,
        lambda call: hopper.launches(call.step, _drafts(call)),
        lambda call: hopper.refusal(call.step, _drafts(call)),
    ),
    Triton(f"{_TRITON}.verify:verify", lambda call: step_refusal(call.step)),
    Reference(reference.verify),
    writes=(
        "step.out",
        "step.state_pool",
        "step.conv_pool",
        "records.steps",
        "records.conv_inputs",
    ),
    returns="step.out",
    empty=lambda call: not call.step.state_indices.numel(),
)
def kda_verify(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    state_pool: torch.Tensor,
    state_indices: torch.Tensor,
    records: DraftRecords,
    num_accepted: torch.Tensor,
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
) -> VerifyCall:
    """Commit what was kept of the last verify step, then run Q new tokens without committing them.

    The pools therefore lag: they hold each request as it was before this call's tokens. Call
    `kda_commit` before anything other than the next `kda_verify` reads the slot.

    The arguments are those of `kda_decode`, with these differences.

    Args:
        q: `[B * Q, H, K]`, request by request, and likewise the other per-token tensors. Q is at
            most `records.capacity`. A request with fewer tokens pads them with anything: a token
            never affects those before it.
        records: Read for the commit, then overwritten with the new tokens.
        num_accepted: `[B]`, how many tokens of each slot's previous verify step to keep, from 0 to
            that step's Q. It must be 0 if they are already committed, or there was no such step.

    Returns:
        `[B * Q, H, V]`: what Q calls of `kda_decode` would return.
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
    _check_commit(state_pool, conv_pool, records, state_indices, num_accepted)
    tokens, batch = q.shape[0], state_indices.shape[0]
    if not batch <= tokens <= batch * records.capacity or tokens % max(batch, 1):
        raise ValueError(
            "q must hold the same number of tokens for each row of state_indices, from 1 to the "
            f"records' capacity of {records.capacity}; got {tokens} tokens for {batch} requests"
        )
    return VerifyCall(call, records, num_accepted)


@op(
    Triton(
        f"{_TRITON}.commit:commit",
        lambda call: kernel_refusal(call.state_pool, call.conv_pool, call.records.steps.dtype),
    ),
    Reference(reference.commit),
    writes=("state_pool", "conv_pool"),
)
def kda_commit(
    *,
    state_pool: torch.Tensor,
    state_indices: torch.Tensor,
    records: DraftRecords,
    num_accepted: torch.Tensor,
    conv_pool: torch.Tensor | None = None,
) -> CommitCall:
    """Bring the pools up to date with the tokens kept from each slot's last `kda_verify`.

    The arguments are those of `kda_verify`. A row that keeps nothing is not touched.
    """
    check_pools(state_pool, conv_pool)
    _check_commit(state_pool, conv_pool, records, state_indices, num_accepted)
    return CommitCall(state_pool, conv_pool, records, state_indices, num_accepted)


def _check_commit(
    state_pool: torch.Tensor,
    conv_pool: torch.Tensor | None,
    records: DraftRecords,
    state_indices: torch.Tensor,
    num_accepted: torch.Tensor,
) -> None:
    check_records(records, state_pool, conv_pool)
    check_indices("state_indices", state_indices, "rows", state_pool.device)
    check_indices("num_accepted", num_accepted, state_indices.shape[0], state_pool.device)
