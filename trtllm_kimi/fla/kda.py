"""FLA's two KDA functions."""

import torch

from trtllm_kimi.fla.forward import check_chunking, forward, refuse, refuse_gradients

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
        A_log: `[HV]`; None means zeros. As in FLA, further entries (K3's padding) are not read.
        dt_bias: `[HV * K]`; None means zeros.

    Returns:
        The output `[B, T, HV, V]` in `q`'s dtype, and the float32 final states or None.

    Raises:
        NotImplementedError: For gradients, `return_intermediate_states`, `cp_context`, or any
            keyword that is not listed.
    """
    refuse(
        "chunk_kda",
        unsupported,
        return_intermediate_states=return_intermediate_states,
        cp_context=cp_context is not None,
    )
    check_chunking(chunk_size, (32, 64), cu_seqlens, max_num_seqs if use_graph else None)
    if use_gate_in_kernel:
        refuse_gradients(A_log=A_log, dt_bias=dt_bias)
    if not use_gate_in_kernel:
        lower_bound = _SAFE_LOWER_BOUND if safe_gate else None
    elif safe_gate and not (lower_bound is not None and _SAFE_LOWER_BOUND <= lower_bound < 0):
        raise ValueError(f"safe_gate needs a lower_bound in [-5, 0), got {lower_bound}")
    out, final_state = forward(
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
    As in FLA, this function's output has `v`'s dtype, and `A_log` and `dt_bias` get no gradient.

    Raises:
        NotImplementedError: For gradients of any other tensor, a `beta` per value channel, or an
            unlisted keyword.
    """
    refuse("fused_recurrent_kda", unsupported)
    out, final_state = forward(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        lower_bound if use_gate_in_kernel else None, state_v_first or transpose_state_layout,
        cu_seqlens,
    )  # fmt: skip
    return out.to(v.dtype), final_state
