"""The contracts of the convolution ops, their checks and their choice of kernel."""

import torch

from trtllm_kimi.ops.delta_rule.conv import reference
from trtllm_kimi.ops.delta_rule.conv.call import ConvDecodeCall, ConvPrefillCall
from trtllm_kimi.ops.delta_rule.inputs import ACTIVATION_DTYPES
from trtllm_kimi.ops.delta_rule.pool_rows import check_indices, check_sequences
from trtllm_kimi.ops.runtime import Reference, Triton, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import check_rows, check_strided, check_tensor

KERNEL_WIDTH = 4
_TRITON = "trtllm_kimi.ops.delta_rule.conv.triton.kernels"


@op(
    Triton(f"{_TRITON}:conv_prefill", lambda call: kernel_refusal(call.conv_pool)),
    Reference(reference.prefill),
    writes=("conv_pool", "out"),
    returns="out",
)
def causal_conv_prefill(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    conv_pool: torch.Tensor,
    state_indices: torch.Tensor,
    cu_seqlens: torch.Tensor,
    has_initial_states: torch.Tensor | None = None,
    initial_state_indices: torch.Tensor | None = None,
    snapshot_positions: torch.Tensor | None = None,
    snapshot_indices: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
) -> ConvPrefillCall:
    """Return SiLU of a causal depthwise convolution over packed sequences, and save their windows.

    The index arguments mean what they do in `kda_prefill`, with windows in place of states.

    Args:
        x: `[T, C]`, at any token stride.
        weight: `[C, W]`. The last tap meets the current token.
        conv_pool: `[slots, C, W - 1]` in `x`'s dtype, with any strides: each sequence's latest
            raw inputs, oldest first.
        state_indices: `[N]`, the slot that receives each row's final window.
        cu_seqlens: `[N + 1]`, ascending token offsets.
        has_initial_states: Bool `[N]`; None means that every row starts from zeros.
        initial_state_indices: `[N]`, read-only slots that resumed rows start from.
        snapshot_positions: `[N, S]`, token counts after which a window is saved.
        snapshot_indices: `[N, S]`, the slots that receive those windows.
        out: Where to write the result. It must share no memory with `x`.

    Returns:
        `[T, C]` in `x`'s dtype.
    """
    out = _check(x, weight, conv_pool, out)
    check_sequences(
        x.device, state_indices, cu_seqlens, has_initial_states,
        initial_state_indices, snapshot_positions, snapshot_indices,
    )  # fmt: skip
    sources = state_indices if initial_state_indices is None else initial_state_indices
    return ConvPrefillCall(
        x, weight, conv_pool, state_indices, cu_seqlens, has_initial_states,
        sources, snapshot_positions, snapshot_indices, out,
    )  # fmt: skip


@op(
    Triton(f"{_TRITON}:conv_decode", lambda call: kernel_refusal(call.conv_pool)),
    Reference(reference.decode),
    writes=("conv_pool", "out"),
    returns="out",
)
def causal_conv_decode(
    x: torch.Tensor,
    weight: torch.Tensor,
    *,
    conv_pool: torch.Tensor,
    state_indices: torch.Tensor,
    out: torch.Tensor | None = None,
) -> ConvDecodeCall:
    """Shift one token `[B, C]` into each row's window, and return the activated convolution.

    The arguments are those of `causal_conv_prefill`. A row whose slot is out of range gives zeros.
    """
    out = _check(x, weight, conv_pool, out)
    check_indices("state_indices", state_indices, x.shape[0], x.device)
    return ConvDecodeCall(x, weight, conv_pool, state_indices, out)


def check_conv(weight: torch.Tensor, pool: torch.Tensor, channels: int, x: torch.Tensor) -> None:
    """Check a weight and a window pool for inputs of `x`'s dtype and device."""
    shape = (channels, "width")
    check_tensor("conv weight", weight, shape, ACTIVATION_DTYPES, x.device, dense_from=0)
    if (width := weight.shape[1]) < 2:
        raise ValueError(f"the conv weight needs at least 2 taps, got {width}")
    check_strided("conv_pool", pool, ("slots", channels, width - 1), (x.dtype,), x.device)


def kernel_refusal(conv_pool: torch.Tensor) -> str | None:
    """Say why the kernels cannot convolve over this pool."""
    if (width := conv_pool.shape[2] + 1) != KERNEL_WIDTH:
        return f"it needs a convolution of width {KERNEL_WIDTH}, got {width}"
    if conv_pool.shape[1] * conv_pool.stride(1) + width * conv_pool.stride(2) >= 2**31:
        return "it needs each slot's window within 2^31 elements"
    return "it does not compute in float64" if conv_pool.dtype == torch.float64 else None


def _check(
    x: torch.Tensor, weight: torch.Tensor, conv_pool: torch.Tensor, out: torch.Tensor | None
) -> torch.Tensor:
    check_tensor("x", x, ("tokens", "channels"), ACTIVATION_DTYPES, dense_from=1)
    check_conv(weight, conv_pool, x.shape[1], x)
    if out is None:
        return x.new_empty(x.shape)
    check_rows("out", out, x.shape, (x.dtype,), x.device)
    check_apart(out, ("x", "conv_pool"), (x, conv_pool))
    return out
