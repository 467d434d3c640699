"""The Triton kernel for the gated RMSNorm."""

import triton
import triton.language as tl

from trtllm_kimi.ops.delta_rule.norm.call import NormCall

# Elements and warps a program.
TILE, WARPS = 1024, 4


@triton.jit
def gated_norm(
    x: tl.tensor,
    gate: tl.tensor,
    weight: tl.tensor,
    eps: tl.tensor,
    V: tl.constexpr,
    SILU: tl.constexpr,
) -> tl.tensor:
    """Normalise float32 `x` over its last axis, which holds V values and then zeros."""
    gate = gate.to(tl.float32)
    factor = tl.sigmoid(gate) * weight.to(tl.float32)
    if SILU:
        factor *= gate
    return x * tl.rsqrt(tl.sum(x * x, -1, keep_dims=True) / V + eps) * factor


@triton.jit(do_not_specialize=["num_tokens"])
def _gated_rms_norm_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    x_stride: tl.tensor,
    gate_stride: tl.tensor,
    out_stride: tl.tensor,
    num_tokens: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    V: tl.constexpr,
    SILU: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A row is one head of one token."""
    first = tl.program_id(0).to(tl.int64) * ROWS
    heads = (first % H).to(tl.int32) + tl.arange(0, ROWS)[:, None]
    tokens = first // H + heads // H
    columns = tl.arange(0, COLUMNS)[None, :]
    offsets = heads % H * V + columns
    mask = (tokens < num_tokens) & (columns < V)
    x = tl.load(x_ptr + tokens * x_stride + offsets, mask, other=0.0).to(tl.float32)
    gate = tl.load(gate_ptr + tokens * gate_stride + offsets, mask, other=0.0)
    weight = tl.load(weight_ptr + columns, columns < V, other=0.0)
    result = tl.where(x == 0, 0.0, gated_norm(x, gate, weight, eps, V, SILU))
    tl.store(out_ptr + tokens * out_stride + offsets, result, mask)


def launch(call: NormCall) -> None:
    """Launch the kernel on checked arguments."""
    x, gate, weight, eps, activation, out = call
    tokens, heads, size = x.shape
    columns = 1 << (size - 1).bit_length()
    rows = max(1, TILE // columns)
    _gated_rms_norm_kernel[(-(-tokens * heads // rows),)](
        x, gate, weight, out, x.stride(0), gate.stride(0), out.stride(0), tokens, eps,
        heads, size, activation == "silu", rows, columns, num_warps=WARPS,
    )  # fmt: skip
