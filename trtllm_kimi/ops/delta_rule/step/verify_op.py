"""The contracts of `kda_verify` and `kda_commit`, their checks and their choice of kernel."""

import torch

from trtllm_kimi.ops.delta_rule.inputs import check_inputs, resolve_output
from trtllm_kimi.ops.delta_rule.pool_rows import check_indices
from trtllm_kimi.ops.delta_rule.stages import check_stages
from trtllm_kimi.ops.delta_rule.step import hopper
from trtllm_kimi.ops.delta_rule.step import verify_reference as reference
from trtllm_kimi.ops.delta_rule.step.call import (
    CommitCall,
    Drafts,
    StepCall,
    VerifyCall,
    check_aliases,
    check_slots,
    commit_refusal,
    step_refusal,
)
from trtllm_kimi.ops.delta_rule.step.records import DraftRecords, check_pools, check_records
from trtllm_kimi.ops.runtime import Cuda, Reference, Triton, op
from trtllm_kimi.ops.runtime.checks import check_float, check_int
from trtllm_kimi.ops.runtime.cuda import SM90

_TRITON = "trtllm_kimi.ops.delta_rule.step.triton"
COMMIT_KERNELS = (
    Cuda("hopper", SM90, hopper.commit.launches, hopper.commit.refusal),
    Triton(f"{_TRITON}.commit:commit", commit_refusal),
)


@op(
    Cuda("hopper", SM90, lambda call: hopper.launches(*call), lambda call: hopper.refusal(*call)),
    Triton(f"{_TRITON}.verify:verify", lambda call: step_refusal(call.step)),
    Reference(reference.verify),
    writes=(
        "step.out",
        "step.state_pool",
        "step.conv_pool",
        "drafts.records.steps",
        "drafts.records.conv_inputs",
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
    num_accepted: torch.Tensor | None = None,
    cu_seqlens: torch.Tensor | None = None,
    max_query_len: int | None = None,
    record_indices: torch.Tensor | None = None,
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
        q: `[T, H, K]`, request by request, and likewise the other per-token tensors. Without
            `cu_seqlens` each request has Q = T / B tokens, at most `records.capacity`; one with
            fewer pads them with anything, as a token never affects those before it.
        records: Read for the commit, then overwritten with the new tokens.
        num_accepted: `[B]`, how many tokens of each request's previous verify step to keep, from 0
            to as many as it had. It must be 0 if they are already committed, or there was no such
            step. None commits nothing, and only reads the pools.
        cu_seqlens: `[B + 1]`, ascending token offsets of ragged chains, which may be empty.
            Tokens of no request give zeros.
        max_query_len: With `cu_seqlens`, the most tokens that a request has; later ones give
            zeros. It is at most `records.capacity`, which is the default.
        record_indices: `[B]`, each request's row of `records`, if that is not its slot. They are
            distinct, and one out of range marks padding.

    Returns:
        `[T, H, V]`: what a `kda_decode` for each token would return.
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
    rows = _check_record_rows(state_pool, conv_pool, records, state_indices, record_indices)
    if num_accepted is not None:
        check_indices("num_accepted", num_accepted, rows.shape[0], q.device)
    bound = _check_chains(q, rows.shape[0], records.capacity, cu_seqlens, max_query_len)
    return VerifyCall(call, Drafts(records, rows, num_accepted, cu_seqlens, bound))


@op(
    *COMMIT_KERNELS,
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
    record_indices: torch.Tensor | None = None,
) -> CommitCall:
    """Bring the pools up to date with the tokens kept from each request's last `kda_verify`.

    The arguments are those of `kda_verify`. A row that keeps nothing is not touched.
    """
    check_pools(state_pool, conv_pool)
    rows = _check_record_rows(state_pool, conv_pool, records, state_indices, record_indices)
    check_indices("num_accepted", num_accepted, rows.shape[0], state_pool.device)
    return CommitCall(state_pool, conv_pool, records, state_indices, rows, num_accepted)


def _check_record_rows(
    state_pool: torch.Tensor,
    conv_pool: torch.Tensor | None,
    records: DraftRecords,
    state_indices: torch.Tensor,
    record_indices: torch.Tensor | None,
) -> torch.Tensor:
    """Return each request's row of the records."""
    check_records(records, state_pool, conv_pool, by_slot=record_indices is None)
    check_slots("state_indices", state_indices, "rows", state_pool.device)
    if record_indices is None:
        return state_indices
    check_slots("record_indices", record_indices, state_indices.shape[0], state_pool.device)
    return record_indices


def _check_chains(
    q: torch.Tensor, batch: int, capacity: int, cu_seqlens: torch.Tensor | None, bound: int | None
) -> int:
    """Return the most tokens that a request has."""
    tokens = q.shape[0]
    if cu_seqlens is None:
        if bound is not None:
            raise ValueError("max_query_len needs cu_seqlens")
        if not batch <= tokens <= batch * capacity or tokens % max(batch, 1):
            raise ValueError(
                "q must hold the same number of tokens for each row of state_indices, from 1 to "
                f"the records' capacity of {capacity}; got {tokens} tokens for {batch} requests"
            )
        return tokens // max(batch, 1)
    check_indices("cu_seqlens", cu_seqlens, batch + 1, q.device)
    if tokens and not batch:
        raise ValueError(f"q holds {tokens} tokens, but state_indices no request")
    bound = capacity if bound is None else check_int("max_query_len", bound)
    if not 1 <= bound <= capacity:
        raise ValueError(
            f"max_query_len must be from 1 to the records' capacity of {capacity}, got {bound}"
        )
    return bound
