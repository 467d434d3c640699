"""The contract of `mla_decode`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.mla.decode import hopper
from trtllm_kimi.ops.mla.decode.call import MlaDecodeCall, workspace_size
from trtllm_kimi.ops.mla.decode.reference import mla_decode_reference
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROW_DIM, check_cache, triton_refusal
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_float, check_tensor
from trtllm_kimi.ops.runtime.library import mutating_op
from trtllm_kimi.ops.runtime.tiers import Tier, select_tier


def mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    bmm1_scale: float | torch.Tensor,
    bmm2_scale: float | torch.Tensor = 1.0,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> torch.Tensor:
    """Compute `softmax(bmm1_scale * q @ rows.T) @ rows[:, :512] * bmm2_scale` over paged rows.

    Nothing is read back from the device and the grid depends on shapes alone, so a captured call
    replays with new queries, pages and lengths.

    Args:
        q: `[B, H, 576]`, or `[B, Q, H, 576]` for a causal chain in which query j sees the first
            `seq_lens - Q + j + 1` rows. Of the cache's dtype.
        kv_cache: `[pages, tokens_per_block, 576]` in E4M3, bf16, fp16 or fp32, with any page
            stride and 16, 32, 64 or 128 rows a page. Rows past a request's end may hold anything.
        block_table: int32 `[B, max_blocks]`, with any row stride. Unused entries are arbitrary.
        seq_lens: int32 `[B]`, counting the new tokens, and clamped to the table's capacity. A query
            that sees no row gives zeros.
        bmm1_scale: The softmax scale times the query's and cache's dequantization scales: a float,
            or an fp32 device tensor whose first element is used.
        bmm2_scale: The cache's dequantization scale, likewise.
        out: Contiguous, shaped like `q` with 512 columns. With an E4M3 cache it may be bf16, fp16
            or fp32; otherwise it has the cache's dtype.
        workspace: uint8 scratch of at least `workspace_size(device)` bytes, which calls on one
            stream may share. Allocated for the call if absent.

    Returns:
        `out`, which by default is bf16 for an E4M3 cache.
    """
    _check_inputs(q, kv_cache, block_table, seq_lens)
    q = q.contiguous()
    device, out_shape = q.device, (*q.shape[:-1], LATENT_DIM)
    bmm1 = _split_scale("bmm1_scale", bmm1_scale, device)
    bmm2 = _split_scale("bmm2_scale", bmm2_scale, device)
    out_dtypes = FLOAT_DTYPES if q.dtype == FP8 else (q.dtype,)
    if workspace is not None:
        check_tensor("workspace", workspace, ("bytes",), (torch.uint8,), device, dense_from=0)
    if out is None:
        out = torch.empty(out_shape, dtype=out_dtypes[0], device=device)
    else:
        check_tensor("out", out, out_shape, out_dtypes, device, dense_from=0)
        check_apart(out, ("q", "kv_cache", "workspace"), (q, kv_cache, workspace))
    if out.numel():
        _mla_decode(q, kv_cache, block_table, seq_lens, *bmm1, *bmm2, out, workspace)
    return out


def _check_inputs(
    q: torch.Tensor, kv_cache: torch.Tensor, block_table: torch.Tensor, seq_lens: torch.Tensor
) -> None:
    if not isinstance(q, torch.Tensor):
        raise TypeError(f"q must be a tensor, got {type(q).__name__}")
    check_cache(kv_cache, q.device)
    q_shape = ("B", "Q", "H", ROW_DIM) if q.dim() == 4 else ("B", "H", ROW_DIM)
    check_tensor("q", q, q_shape, (kv_cache.dtype,))
    batch, int32 = q.shape[0], (torch.int32,)
    check_tensor("block_table", block_table, (batch, "max_blocks"), int32, q.device, dense_from=1)
    check_tensor("seq_lens", seq_lens, (batch,), int32, q.device, dense_from=0)
    if block_table.shape[1] == 0:
        raise ValueError("block_table must have at least one column")


def _split_scale(
    name: str, scale: float | torch.Tensor, device: torch.device
) -> tuple[float, torch.Tensor | None]:
    """An op schema has no unions, so a scale travels as a float and an optional tensor."""
    if not isinstance(scale, torch.Tensor):
        return check_float(name, scale), None
    check_tensor(name, scale, scale.shape, (torch.float32,), device)
    if scale.numel() == 0:
        raise ValueError(f"{name} must not be empty")
    return 1.0, scale


def _own_or_check(workspace: torch.Tensor | None, device: torch.device) -> torch.Tensor:
    size = workspace_size(device)
    if workspace is None:
        return torch.empty(size, dtype=torch.uint8, device=device)
    if workspace.numel() < size:
        raise ValueError(f"workspace must have at least {size} bytes, got {workspace.numel()}")
    if workspace.data_ptr() % 16:
        raise ValueError("workspace must be 16-byte aligned")
    return workspace


@mutating_op("mla_decode", "out", "workspace")
def _mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    bmm1_value: float,
    bmm1_tensor: torch.Tensor | None,
    bmm2_value: float,
    bmm2_tensor: torch.Tensor | None,
    out: torch.Tensor,
    workspace: torch.Tensor | None,
) -> None:
    if q.dim() == 3:
        q, out = q.unsqueeze(1), out.unsqueeze(1)
    bmm1 = bmm1_value if bmm1_tensor is None else bmm1_tensor
    bmm2 = bmm2_value if bmm2_tensor is None else bmm2_tensor
    workspace = _own_or_check(workspace, q.device)
    call = MlaDecodeCall(q, kv_cache, block_table, seq_lens, bmm1, bmm2, out, workspace)
    refusals = {
        Tier.HOPPER: lambda: hopper.refusal(call),
        Tier.TRITON: lambda: triton_refusal(kv_cache),
    }
    tier = select_tier("mla_decode", q.device, refusals)
    if tier is Tier.HOPPER:
        hopper.run(call)
    elif tier is Tier.TRITON:
        from trtllm_kimi.ops.mla.decode.triton import launch as portable

        portable.run(call)
    else:
        out.copy_(mla_decode_reference(q, kv_cache, block_table, seq_lens, bmm1, bmm2))
