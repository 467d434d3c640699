"""What KDA prefill, decode and verify share: their per-token arguments and the maths on them."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from trtllm_kimi.ops.runtime.checks import (
    FLOAT_DTYPES,
    check_flag,
    check_float,
    check_rows,
    check_tensor,
)

L2_NORM_EPSILON = 1e-6
ACTIVATION_DTYPES = (*FLOAT_DTYPES, torch.float64)
STATE_DTYPES = (torch.float32, torch.bfloat16, torch.float64)


class KdaInputs(NamedTuple):
    """The checked per-token arguments of a KDA op. Each tensor has dense rows at any pitch."""

    q: torch.Tensor  # [T, Hk, K], where Hk divides H
    k: torch.Tensor  # [T, Hk, K]
    v: torch.Tensor  # [T, H, V]
    g: torch.Tensor  # [T, H, K], or [T, H] for GDN
    beta: torch.Tensor  # [T, H]
    A_log: torch.Tensor | None  # [H]; None exactly when `g` is already a log decay
    dt_bias: torch.Tensor | None  # [H * K], or [H] for GDN; None counts as zero
    lower_bound: float | None  # with a gate to apply, selects it; without, promises g >= bound
    scale: float
    use_qk_l2norm: bool
    use_beta_sigmoid: bool


def check_inputs(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    A_log: torch.Tensor | None,
    dt_bias: torch.Tensor | None,
    lower_bound: float | None,
    scale: float | None,
    use_qk_l2norm: bool,
    use_gate: bool,
    use_beta_sigmoid: bool,
) -> KdaInputs:
    """Check a KDA op's per-token arguments against one another and fill in the default scale."""
    check_tensor("q", q, ("tokens", "heads", "head size"), ACTIVATION_DTYPES, dense_from=1)
    tokens, key_heads, key_size = shape = q.shape
    device, dtype = q.device, (q.dtype,)
    check_tensor("k", k, shape, dtype, device, dense_from=1)
    check_tensor("v", v, (tokens, "heads", "head size"), dtype, device, dense_from=1)
    _, heads, value_size = v.shape
    if 0 in (heads, key_heads, key_size, value_size) or heads % key_heads:
        raise ValueError(
            "q's heads must divide v's, and no head count or size may be 0: "
            f"got q {list(shape)} and v {list(v.shape)}"
        )
    per_head = isinstance(g, torch.Tensor) and g.dim() == 2
    gate_shape = (tokens, heads) if per_head else (tokens, heads, key_size)
    check_tensor("g", g, gate_shape, ACTIVATION_DTYPES, device, dense_from=1)
    check_tensor("beta", beta, (tokens, heads), ACTIVATION_DTYPES, device, dense_from=1)

    if not check_flag("use_gate_in_kernel", use_gate):
        A_log = dt_bias = None
    elif A_log is None:
        raise ValueError("A_log is required unless use_gate_in_kernel is False")
    else:
        check_tensor("A_log", A_log, (heads,), ACTIVATION_DTYPES, device, dense_from=0)
    if dt_bias is not None:
        channels = heads if per_head else heads * key_size
        check_tensor("dt_bias", dt_bias, (channels,), ACTIVATION_DTYPES, device, dense_from=0)

    if lower_bound is not None:
        lower_bound = check_float("lower_bound", lower_bound)
        if lower_bound > 0:
            raise ValueError(f"lower_bound must be at most 0, got {lower_bound}")
    scale = key_size**-0.5 if scale is None else check_float("scale", scale)
    use_qk_l2norm = check_flag("use_qk_l2norm_in_kernel", use_qk_l2norm)
    use_beta_sigmoid = check_flag("use_beta_sigmoid_in_kernel", use_beta_sigmoid)
    return KdaInputs(
        q, k, v, g, beta, A_log, dt_bias, lower_bound, scale, use_qk_l2norm, use_beta_sigmoid
    )


def check_state_pool(state_pool: torch.Tensor, inputs: KdaInputs) -> None:
    """Check that the pool is `[slots, H, V, K]` for these inputs."""
    _, heads, value_size = inputs.v.shape
    shape = ("slots", heads, value_size, inputs.q.shape[2])
    check_rows("state_pool", state_pool, shape, STATE_DTYPES, inputs.v.device)


def resolve_output(out: torch.Tensor | None, inputs: KdaInputs) -> torch.Tensor:
    """Return the caller's output after checking it, or a new one shaped like `v`."""
    v = inputs.v
    if out is None:
        return v.new_empty(v.shape)
    check_rows("out", out, v.shape, (v.dtype,), v.device)
    return out


class Activated(NamedTuple):
    """What the recurrence consumes: float32 or float64, with one q/k head for each value head."""

    q: torch.Tensor  # [T, H, K], scaled
    k: torch.Tensor  # [T, H, K]
    v: torch.Tensor  # [T, H, V]
    decay: torch.Tensor  # [T, H, K], or [T, H, 1] for GDN: exp of the log decay
    beta: torch.Tensor  # [T, H]


def activate(inputs: KdaInputs) -> Activated:
    """Apply the preamble that the flags ask for, in plain PyTorch."""
    dtype = torch.promote_types(inputs.v.dtype, torch.float32)
    q, k, v, g, beta = (x.to(dtype) for x in inputs[:5])
    if inputs.use_qk_l2norm:
        q, k = (x * (x.square().sum(-1, keepdim=True) + L2_NORM_EPSILON).rsqrt() for x in (q, k))
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
    if g.dim() == 2:
        g = g.unsqueeze(-1)
    if inputs.A_log is not None:
        if inputs.dt_bias is not None:
            g = g + inputs.dt_bias.to(dtype).view(g.shape[1:])
        rate = inputs.A_log.to(dtype).exp().unsqueeze(-1)
        rate = rate.clamp(max=torch.finfo(dtype).max)  # Infinity would make NaN of a gate of 0.
        bound = inputs.lower_bound
        g = -rate * F.softplus(g) if bound is None else bound * torch.sigmoid(rate * g)
    if inputs.use_beta_sigmoid:
        beta = beta.sigmoid()
    return Activated(q * inputs.scale, k, v, g.exp(), beta)


def delta_rule_step(state: torch.Tensor, token: Activated) -> tuple[torch.Tensor, torch.Tensor]:
    """Advance `state` [..., V, K] by one token [..., K or V]; return the output and new state."""
    # Products and sums, not matmuls, which a caller's TF32 setting would round.
    key = token.k.unsqueeze(-2)
    state = state * token.decay.unsqueeze(-2)
    update = token.beta.unsqueeze(-1) * (token.v - (state * key).sum(-1))
    state = state + update.unsqueeze(-1) * key
    return (state * token.q.unsqueeze(-2)).sum(-1), state
