"""`chunk_kda` and `fused_recurrent_kda` with flash-linear-attention's forward arguments.

States travel as tensors here, so each call copies them. `trtllm_kimi.ops` works on a pool in place.
"""

from typing import Any

import torch

from trtllm_kimi.ops.delta_rule.inputs import ACTIVATION_DTYPES
from trtllm_kimi.ops.delta_rule.prefill import kda_prefill
from trtllm_kimi.ops.delta_rule.step.op import kda_decode
from trtllm_kimi.ops.runtime.checks import INDEX_DTYPES, check_tensor, is_dense_from

__all__ = ["chunk_kda", "fused_recurrent_kda"]

# What `safe_gate` promises of log decays that the caller has computed.
_SAFE_LOWER_BOUND = -5.0


def chunk_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    cp_context: object = None,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
    **unsupported: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Run KDA over a dense batch, or over sequences packed into a batch of one.

    `disable_recompute`, `cu_seqlens_cpu`, `use_graph` and `chunk_size` choose among FLA's ways of
    reaching one forward result. Every call here can be captured and reads nothing back, so they
    are accepted and change nothing.

    Args:
        q: `[B, T, H, K]`.
        k: Like `q`.
        v: `[B, T, HV, V]`, where H divides HV.
        g: `[B, T, HV, K]`: log decays, or raw gates with `use_gate_in_kernel`.
        beta: `[B, T, HV]`.
        scale: Defaults to `K ** -0.5`.
        initial_state: `[N, HV, K, V]`, left unchanged; None means zeros.
        output_final_state: Return the final states as well.
        allow_neg_eigval: With `use_beta_sigmoid_in_kernel`, use `2 * sigmoid(beta)`.
        safe_gate: Promises that no log decay lies below -5, which may allow a faster kernel.
        lower_bound: With `use_gate_in_kernel`, selects the bounded gate instead of softplus.
        state_v_first: States are `[N, HV, V, K]`. `transpose_state_layout` is its older name.
        cu_seqlens: `[N + 1]` token offsets, with B = 1.
        max_num_seqs: With `use_graph`, must equal N.
        A_log: `[HV]`; None means zeros.
        dt_bias: `[HV * K]`; None means zeros.

    Returns:
        The output `[B, T, HV, V]` in `q`'s dtype, and the float32 final states or None.

    Raises:
        NotImplementedError: For gradients, `return_intermediate_states`, `cp_context`, or any
            keyword that is not listed.
    """
    if return_intermediate_states:
        unsupported["return_intermediate_states"] = True
    if cp_context is not None:
        unsupported["cp_context"] = cp_context
    _refuse("chunk_kda", unsupported)
    if chunk_size not in (32, 64):
        raise ValueError(f"chunk_size must be 32 or 64, got {chunk_size}")
    if use_graph and cu_seqlens is not None and max_num_seqs not in (None, len(cu_seqlens) - 1):
        raise ValueError(f"max_num_seqs is {max_num_seqs}, but there are {len(cu_seqlens) - 1}")
    if not use_gate_in_kernel:
        lower_bound = _SAFE_LOWER_BOUND if safe_gate else None
    elif safe_gate and not (lower_bound is not None and _SAFE_LOWER_BOUND <= lower_bound < 0):
        raise ValueError(f"safe_gate needs a lower_bound in [-5, 0), got {lower_bound}")
    out, final_state = _forward(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        lower_bound, state_v_first or transpose_state_layout, cu_seqlens,
    )  # fmt: skip
    return out.to(q.dtype), final_state


def fused_recurrent_kda(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    lower_bound: float | None = None,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    **unsupported: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Compute what `chunk_kda` does, with the arguments in FLA's order for this function.

    Both take the decode kernel for a dense batch with T = 1, and the prefill kernel otherwise.
    As in FLA, this function's output has `v`'s dtype.

    Raises:
        NotImplementedError: For gradients, a `beta` per value channel, or an unlisted keyword.
    """
    if isinstance(beta, torch.Tensor) and beta.dim() == 4:
        unsupported["beta per value channel"] = beta
    _refuse("fused_recurrent_kda", unsupported)
    out, final_state = _forward(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        lower_bound if use_gate_in_kernel else None, state_v_first or transpose_state_layout,
        cu_seqlens,
    )  # fmt: skip
    return out.to(v.dtype), final_state


def _refuse(function: str, unsupported: dict[str, object]) -> None:
    if unsupported:
        raise NotImplementedError(f"{function} does not support: {', '.join(unsupported)}")


def _forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    scale: float | None,
    initial_state: torch.Tensor | None,
    output_final_state: bool,
    use_qk_l2norm: bool,
    use_gate: bool,
    use_beta_sigmoid: bool,
    allow_neg_eigval: bool,
    lower_bound: float | None,
    state_v_first: bool,
    cu_seqlens: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    rows = _check_batch(q, k, v, g, beta, cu_seqlens)
    _refuse_gradients(
        q=q, k=k, v=v, g=g, beta=beta, A_log=A_log, dt_bias=dt_bias, initial_state=initial_state
    )
    _, length, heads, value_size = v.shape
    if allow_neg_eigval:
        if not use_beta_sigmoid:
            raise ValueError("allow_neg_eigval needs use_beta_sigmoid_in_kernel")
        beta, use_beta_sigmoid = 2 * beta.float().sigmoid(), False
    if use_gate and A_log is None:
        A_log = v.new_zeros(heads, dtype=torch.float32)

    pool = v.new_empty((rows, heads, value_size, q.shape[3]), dtype=torch.float32)
    states = pool if state_v_first else pool.mT
    if initial_state is not None:
        check_tensor("initial_state", initial_state, states.shape, ACTIVATION_DTYPES, v.device)
        states.copy_(initial_state)
    # The ops take one dtype. A caller's own norm under autocast leaves q and k wider than v.
    dtype = torch.promote_types(torch.promote_types(q.dtype, k.dtype), v.dtype)
    packed = [_pack(x) for x in (q.to(dtype), k.to(dtype), v.to(dtype), g, beta)]
    options: dict[str, Any] = {
        "state_pool": pool,
        "state_indices": torch.arange(rows, dtype=torch.int32, device=v.device),
        "A_log": None if A_log is None else A_log.contiguous().view(-1),
        "dt_bias": None if dt_bias is None else dt_bias.contiguous().view(-1),
        "lower_bound": lower_bound,
        "scale": scale,
        "use_qk_l2norm_in_kernel": use_qk_l2norm,
        "use_gate_in_kernel": use_gate,
        "use_beta_sigmoid_in_kernel": use_beta_sigmoid,
    }
    if cu_seqlens is None and length == 1:
        if initial_state is None:
            pool.zero_()
        out = kda_decode(*packed, **options)
    else:
        if cu_seqlens is None:
            cu_seqlens = length * torch.arange(rows + 1, dtype=torch.int32, device=v.device)
        resumed = None if initial_state is None else v.new_ones(rows, dtype=torch.bool)
        out = kda_prefill(
            *packed, cu_seqlens=cu_seqlens.contiguous(), has_initial_states=resumed, **options
        )
    return out.view(v.shape), states.contiguous() if output_final_state else None


def _check_batch(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
) -> int:
    """Check the axes that packing hides from the ops, and return the number of sequences."""
    check_tensor("q", q, ("B", "T", "H", "K"), ACTIVATION_DTYPES)
    batch, length, _, key_size = q.shape
    check_tensor("k", k, q.shape, ACTIVATION_DTYPES)
    check_tensor("v", v, (batch, length, "HV", "V"), ACTIVATION_DTYPES)
    check_tensor("g", g, (*v.shape[:3], key_size), ACTIVATION_DTYPES)
    check_tensor("beta", beta, v.shape[:3], ACTIVATION_DTYPES)
    if cu_seqlens is None:
        return batch
    check_tensor("cu_seqlens", cu_seqlens, ("N + 1",), INDEX_DTYPES)
    if batch != 1 or cu_seqlens.shape[0] == 0:
        raise ValueError(
            "cu_seqlens needs a batch of 1 and at least one offset, "
            f"got a batch of {batch} and {cu_seqlens.shape[0]} offsets"
        )
    return cu_seqlens.shape[0] - 1


def _refuse_gradients(**tensors: torch.Tensor | None) -> None:
    if torch.is_grad_enabled():
        names = [name for name, x in tensors.items() if x is not None and x.requires_grad]
        if names:
            raise NotImplementedError(
                f"there is no backward pass, but gradients are needed for {', '.join(names)}: "
                "call under torch.no_grad() or torch.inference_mode()"
            )


def _pack(x: torch.Tensor) -> torch.Tensor:
    """Merge batch and time, copying only a layout that the ops cannot read."""
    x = x.flatten(0, 1)
    return x if is_dense_from(x, 1) else x.contiguous()
