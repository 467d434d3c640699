"""The KDA preamble as Triton device functions, on float32 values."""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.inputs import L2_NORM_EPSILON

_EPSILON = tl.constexpr(L2_NORM_EPSILON)


@triton.jit
def inverse_norm(sum_of_squares: tl.tensor) -> tl.tensor:
    """Return the factor that L2-normalises a q or k row."""
    return tl.rsqrt(sum_of_squares + _EPSILON)


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """Return log(1 + exp(x)), keeping its relative accuracy for very negative x."""
    small = tl.exp(-tl.abs(x))
    # 1 + small would round away the slow channels' whole decay.
    series = small * (1.0 - small * (0.5 - small * (1.0 / 3.0 - small * 0.25)))
    return tl.maximum(x, 0.0) + tl.where(small < 0.03, series, tl.log(1.0 + small))


@triton.jit
def log_decay(
    biased_gate: tl.tensor, rate: tl.tensor, lower_bound: tl.tensor, BOUNDED: tl.constexpr
) -> tl.tensor:
    """Return K3's bounded or Kimi Linear's softplus gate of `g + dt_bias`; rate is exp(A_log)."""
    if BOUNDED:  # noqa: SIM108 (only the branch taken may be traced)
        g = lower_bound * tl.sigmoid(rate * biased_gate)
    else:
        g = -rate * softplus(biased_gate)
    return g
