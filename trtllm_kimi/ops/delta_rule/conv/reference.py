"""The specification of the causal convolution, for any width."""

import torch
import torch.nn.functional as F

from trtllm_kimi.ops.delta_rule.conv.call import ConvDecodeCall, ConvPrefillCall
from trtllm_kimi.ops.delta_rule.pool_rows import gather_rows, is_real, scatter_rows, where_rows


def convolve(history: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Map a window followed by n inputs, `[..., C, W - 1 + n]`, to `[..., C, n]` in float32."""
    dtype = torch.promote_types(history.dtype, torch.float32)
    history, weight = history.to(dtype), weight.to(dtype)
    count = history.shape[-1] - weight.shape[1] + 1
    taps = [history[..., j : j + count] * tap[:, None] for j, tap in enumerate(weight.unbind(1))]
    return F.silu(sum(taps[1:], taps[0]))


def step(
    x: torch.Tensor, weight: torch.Tensor, conv_pool: torch.Tensor, state_indices: torch.Tensor
) -> torch.Tensor:
    """Shift one token `[B, C]` into each window, and return the outputs unrounded."""
    history = torch.cat([gather_rows(conv_pool, state_indices), x.unsqueeze(-1)], dim=-1)
    scatter_rows(conv_pool, state_indices, history[..., 1:])
    return where_rows(is_real(conv_pool, state_indices), convolve(history, weight)[..., 0], 0.0)


def prefill(call: ConvPrefillCall) -> None:
    """Convolve sequence by sequence. This reads the indices on the host."""
    x, weight, conv_pool, state_indices, cu_seqlens, has_initial_states = call[:6]
    initial_state_indices, snapshot_positions, snapshot_indices, out = call[6:]
    bounds = cu_seqlens.tolist()
    if bounds != sorted(bounds) or bounds[0] < 0 or bounds[-1] > len(x):
        raise ValueError(f"cu_seqlens must ascend within [0, {len(x)}], got {bounds}")
    windows = gather_rows(conv_pool, initial_state_indices)
    if has_initial_states is None:
        windows.zero_()
    else:
        windows = where_rows(has_initial_states, windows, 0.0)
    out.zero_()
    for row, slot in enumerate(state_indices.tolist()):
        if not 0 <= slot < len(conv_pool):
            continue
        begin, end = bounds[row : row + 2]
        history = torch.cat([windows[row], x[begin:end].T], dim=1)
        out[begin:end] = convolve(history, weight).T
        saves = [(end - begin, slot)]
        if snapshot_positions is not None and snapshot_indices is not None:
            saves += zip(
                snapshot_positions[row].tolist(), snapshot_indices[row].tolist(), strict=True
            )
        for position, target in saves:
            if 0 <= position <= end - begin and 0 <= target < len(conv_pool):
                conv_pool[target] = history[:, position : position + conv_pool.shape[2]]


def decode(call: ConvDecodeCall) -> None:
    """Run `step`, and round its result."""
    call.out.copy_(step(*call[:4]))
