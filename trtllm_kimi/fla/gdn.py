"""FLA's two functions for the gated delta rule, which is KDA with one decay for each head."""

import torch

from trtllm_kimi.fla.forward import check_chunking, forward, refuse, refuse_gradients


def chunk_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    cu_seqlens_cpu: torch.Tensor | None = None,
    chunk_indices: torch.Tensor | None = None,
    cp_context: object = None,
    return_intermediate_states: bool = False,
    disable_recompute: bool = False,
    use_graph: bool = False,
    max_num_seqs: int | None = None,
    *,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    chunk_size: int = 64,
    transpose_state_layout: bool = False,
    **unsupported: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As `chunk_kda`, with `g [B, T, HV]`, `dt_bias [HV]` and the softplus gate alone.

    `chunk_indices` too is accepted and changes nothing.
    """
    refuse(
        "chunk_gated_delta_rule",
        unsupported,
        return_intermediate_states=return_intermediate_states,
        cp_context=cp_context is not None,
    )
    check_chunking(chunk_size, (16, 32, 64), cu_seqlens, max_num_seqs if use_graph else None)
    if use_gate_in_kernel:
        refuse_gradients(A_log=A_log, dt_bias=dt_bias)
    _check_gate(use_gate_in_kernel, g, A_log)
    out, final_state = forward(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        None, state_v_first or transpose_state_layout, cu_seqlens, gate_per_head=True,
    )  # fmt: skip
    return out.to(q.dtype), final_state


def fused_recurrent_gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor | None = None,
    gk: torch.Tensor | None = None,
    gv: torch.Tensor | None = None,
    beta: torch.Tensor | None = None,
    scale: float | None = None,
    initial_state: torch.Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    A_log: torch.Tensor | None = None,
    dt_bias: torch.Tensor | None = None,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    state_v_first: bool = False,
    cu_seqlens: torch.Tensor | None = None,
    *,
    transpose_state_layout: bool = False,
    **unsupported: object,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """As `fused_recurrent_kda`, with `g [B, T, HV]` or else log decays `gk [B, T, HV, K]`.

    With neither, nothing decays. `beta` defaults to ones.

    Raises:
        NotImplementedError: As there, and for `gv` or for `g` and `gk` together.
    """
    both = g is not None and gk is not None
    refuse("fused_recurrent_gated_delta_rule", unsupported, gv=gv is not None, g_with_gk=both)
    _check_gate(use_gate_in_kernel, g, A_log)
    if g is None:
        g = v.new_zeros(v.shape[:3]) if gk is None else gk
    if beta is None:
        beta = v.new_ones(v.shape[:3])
    out, final_state = forward(
        q, k, v, g, beta, A_log, dt_bias, scale, initial_state, output_final_state,
        use_qk_l2norm_in_kernel, use_gate_in_kernel, use_beta_sigmoid_in_kernel, allow_neg_eigval,
        None, state_v_first or transpose_state_layout, cu_seqlens, gate_per_head=gk is None,
    )  # fmt: skip
    return out.to(v.dtype), final_state


def _check_gate(use_gate: bool, g: torch.Tensor | None, A_log: torch.Tensor | None) -> None:
    if use_gate and (g is None or A_log is None):
        raise ValueError("use_gate_in_kernel needs g and A_log")
