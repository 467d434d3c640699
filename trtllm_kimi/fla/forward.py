"""FLA's batches and states as calls of our ops. A refusal comes before any result is touched."""

from typing import Any

import torch

from trtllm_kimi.ops import kda_decode, kda_prefill
from trtllm_kimi.ops.delta_rule.inputs import ACTIVATION_DTYPES
from trtllm_kimi.ops.runtime.checks import INDEX_DTYPES, check_tensor, is_dense_from


def refuse(function: str, unknown: dict[str, object], **asked_for: bool) -> None:
    """Refuse keywords that are unknown, and features that are asked for."""
    if names := [*unknown, *(name for name, is_asked in asked_for.items() if is_asked)]:
        raise NotImplementedError(f"{function} does not support: {', '.join(names)}")


def check_chunking(
    chunk_size: int,
    sizes: tuple[int, ...],
    cu_seqlens: torch.Tensor | None,
    max_num_seqs: int | None,
) -> None:
    """Check as FLA does the options that have no effect here."""
    if chunk_size not in sizes:
        raise ValueError(f"chunk_size must be one of {sizes}, got {chunk_size}")
    if cu_seqlens is not None and max_num_seqs not in (None, len(cu_seqlens) - 1):
        raise ValueError(f"max_num_seqs is {max_num_seqs}, but there are {len(cu_seqlens) - 1}")


def forward(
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
    gate_per_head: bool = False,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Return the output, in the widest of q's, k's and v's dtypes, and the final states."""
    rows = _check_batch(q, k, v, g, beta, cu_seqlens, gate_per_head)
    refuse_gradients(q=q, k=k, v=v, g=g, beta=beta, initial_state=initial_state)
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
        "A_log": None if A_log is None else _flat(A_log)[:heads],
        "dt_bias": None if dt_bias is None else _flat(dt_bias),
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
    gate_per_head: bool,
) -> int:
    """Check the axes that packing hides from the ops, and return the number of sequences."""
    check_tensor("q", q, ("B", "T", "H", "K"), ACTIVATION_DTYPES)
    batch, length, _, key_size = q.shape
    check_tensor("k", k, q.shape, ACTIVATION_DTYPES)
    check_tensor("v", v, (batch, length, "HV", "V"), ACTIVATION_DTYPES)
    gate_shape = v.shape[:3] if gate_per_head else (*v.shape[:3], key_size)
    check_tensor("g", g, gate_shape, ACTIVATION_DTYPES)
    if isinstance(beta, torch.Tensor) and beta.shape == v.shape:
        raise NotImplementedError("a beta per value channel is not supported")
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


def refuse_gradients(**tensors: torch.Tensor | None) -> None:
    if torch.is_grad_enabled():
        names = [name for name, x in tensors.items() if x is not None and x.requires_grad]
        if names:
            raise NotImplementedError(
                f"there is no backward pass, but gradients are needed for {', '.join(names)}: "
                "call under torch.no_grad() or torch.inference_mode()"
            )


def _flat(parameter: torch.Tensor) -> torch.Tensor:
    return parameter.detach().contiguous().view(-1)


def _pack(x: torch.Tensor) -> torch.Tensor:
    """Merge batch and time, copying only a layout that the ops cannot read."""
    x = x.flatten(0, 1)
    return x if is_dense_from(x, 1) else x.contiguous()
