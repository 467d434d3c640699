"""The contract of `mla_decode`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.mla.decode import hopper
from trtllm_kimi.ops.mla.decode.call import MlaDecodeCall
from trtllm_kimi.ops.mla.decode.reference import mla_decode_reference
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROW_DIM, check_cache, triton_refusal
from trtllm_kimi.ops.runtime import Cuda, Reference, Triton, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_float, check_tensor
from trtllm_kimi.ops.runtime.cuda import SM90


def _run_reference(call: MlaDecodeCall) -> None:
    call = call.as_chains()
    call.out.copy_(mla_decode_reference(*call[:6]))


@op(
    Cuda("hopper", SM90, hopper.launches, hopper.refusal),
    Triton(
        "trtllm_kimi.ops.mla.decode.triton.launch:run", lambda call: triton_refusal(call.kv_cache)
    ),
    Reference(_run_reference),
    writes=("out", "workspace"),
    returns="out",
    empty=lambda call: not call.out.numel(),
)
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
) -> MlaDecodeCall:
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
    bmm1 = _check_scale("bmm1_scale", bmm1_scale, device)
    bmm2 = _check_scale("bmm2_scale", bmm2_scale, device)
    out_dtypes = FLOAT_DTYPES if q.dtype == FP8 else (q.dtype,)
    if workspace is not None:
        check_tensor("workspace", workspace, ("bytes",), (torch.uint8,), device, dense_from=0)
    if out is None:
        out = torch.empty(out_shape, dtype=out_dtypes[0], device=device)
    else:
        check_tensor("out", out, out_shape, out_dtypes, device, dense_from=0)
        check_apart(out, ("q", "kv_cache", "workspace"), (q, kv_cache, workspace))
    return MlaDecodeCall(q, kv_cache, block_table, seq_lens, bmm1, bmm2, out, workspace)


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


def _check_scale(
    name: str, scale: float | torch.Tensor, device: torch.device
) -> float | torch.Tensor:
    if not isinstance(scale, torch.Tensor):
        return check_float(name, scale)
    check_tensor(name, scale, scale.shape, (torch.float32,), device)
    if scale.numel() == 0:
        raise ValueError(f"{name} must not be empty")
    return scale
