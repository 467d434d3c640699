"""The contract of `mla_decode`, its checks and its choice of kernel."""

import torch

from trtllm_kimi.ops.mla.decode import hopper
from trtllm_kimi.ops.mla.decode.call import MlaDecodeCall
from trtllm_kimi.ops.mla.decode.reference import mla_decode_reference
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, check_cache, triton_refusal
from trtllm_kimi.ops.runtime import Cuda, Reference, Triton, op
from trtllm_kimi.ops.runtime.aliasing import check_apart
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES, check_float, check_int, check_tensor
from trtllm_kimi.ops.runtime.cuda import SM90


def _run_reference(call: MlaDecodeCall) -> None:
    call.checked_workspace()
    result = mla_decode_reference(
        *call[:6],
        cu_seqlens=call.cu_seqlens,
        max_query_len=call.max_query_len,
        value_width=call.out.shape[-1],
        lse=call.lse,
    )
    call.out.copy_(result)


def _triton_refusal(call: MlaDecodeCall) -> str | None:
    return triton_refusal(call.kv_cache, call.out.shape[-1])


@op(
    Cuda("hopper", SM90, hopper.launches, hopper.refusal),
    Triton("trtllm_kimi.ops.mla.decode.triton.launch:run", _triton_refusal),
    Reference(_run_reference),
    writes=("out", "lse", "workspace"),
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
    cu_seqlens: torch.Tensor | None = None,
    max_query_len: int | None = None,
    value_width: int = LATENT_DIM,
    lse: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    workspace: torch.Tensor | None = None,
) -> MlaDecodeCall:
    """Compute `softmax(bmm1_scale * q @ rows.T) @ rows[:, :value_width] * bmm2_scale`.

    Nothing is read back from the device and the grid depends on shapes alone, so a captured call
    replays with new queries, pages and lengths.

    Args:
        q: `[B, H, W]`, or `[B, Q, H, W]` for a causal chain in which query j sees the first
            `seq_lens - Q + j + 1` rows, or `[T, H, W]` with `cu_seqlens`. Of the cache's dtype.
        kv_cache: `[pages, tokens_per_block, W]` in E4M3, bf16, fp16 or fp32, with any page
            stride. Rows past a request's end may hold anything.
        block_table: int32 `[B, max_blocks]`, with any row stride. Unused entries are arbitrary.
        seq_lens: int32 `[B]`, counting the new tokens, and clamped to the table's capacity. A query
            that sees no row gives zeros.
        bmm1_scale: The softmax scale times the query's and cache's dequantization scales: a float,
            or an fp32 device tensor whose first element is used.
        bmm2_scale: The cache's dequantization scale, likewise.
        cu_seqlens: int32 `[B + 1]`, not decreasing, for chains of different lengths: request b has
            the tokens from `cu_seqlens[b]` up to `cu_seqlens[b + 1]`, which may be none. Tokens of
            no request are padding, and see no row.
        max_query_len: With `cu_seqlens`, a bound on the tokens of one request.
        value_width: How many leading columns of a row are its value.
        lse: Contiguous fp32, shaped like `q` without its last axis. It receives the natural
            log-sum-exp of the scaled scores, or minus infinity for a query that sees no row.
        out: Contiguous, shaped like `q` with `value_width` columns. With an E4M3 cache it may be
            bf16, fp16 or fp32; otherwise it has the cache's dtype.
        workspace: uint8 scratch of at least `workspace_size(device)` bytes, which calls on one
            stream may share. Allocated for the call if absent.

    Returns:
        `out`, which by default is bf16 for an E4M3 cache.
    """
    max_query_len = _check_inputs(q, kv_cache, block_table, seq_lens, cu_seqlens, max_query_len)
    value_width = check_int("value_width", value_width)
    if not 0 < value_width <= q.shape[-1]:
        raise ValueError(f"value_width must be in [1, {q.shape[-1]}], got {value_width}")
    q = q.contiguous()
    device, out_shape = q.device, (*q.shape[:-1], value_width)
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
    if lse is not None:
        check_tensor("lse", lse, q.shape[:-1], (torch.float32,), device, dense_from=0)
        others = (q, kv_cache, out, workspace)
        check_apart(lse, ("q", "kv_cache", "out", "workspace"), others, out_name="lse")
    return MlaDecodeCall(
        q, kv_cache, block_table, seq_lens, bmm1, bmm2, cu_seqlens, max_query_len, out, lse,
        workspace,
    )  # fmt: skip


def _check_inputs(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    max_query_len: int | None,
) -> int:
    """Return the most query tokens that a request may have."""
    if not isinstance(q, torch.Tensor):
        raise TypeError(f"q must be a tensor, got {type(q).__name__}")
    check_cache(kv_cache, q.device)
    if (cu_seqlens is None) != (max_query_len is None):
        raise ValueError("cu_seqlens and max_query_len must be given together")
    tokens = ("T",) if cu_seqlens is not None else ("B", "Q") if q.dim() == 4 else ("B",)
    check_tensor("q", q, (*tokens, "H", kv_cache.shape[2]), (kv_cache.dtype,))
    int32, table_shape = (torch.int32,), (q.shape[0] if cu_seqlens is None else "B", "max_blocks")
    check_tensor("block_table", block_table, table_shape, int32, q.device, dense_from=1)
    batch, max_blocks = block_table.shape
    check_tensor("seq_lens", seq_lens, (batch,), int32, q.device, dense_from=0)
    if max_blocks == 0:
        raise ValueError("block_table must have at least one column")
    if cu_seqlens is None:
        return q.shape[1] if q.dim() == 4 else 1
    check_tensor("cu_seqlens", cu_seqlens, (batch + 1,), int32, q.device, dense_from=0)
    if (max_query_len := check_int("max_query_len", max_query_len)) < 1:
        raise ValueError(f"max_query_len must be at least 1, got {max_query_len}")
    return max_query_len


def _check_scale(
    name: str, scale: float | torch.Tensor, device: torch.device
) -> float | torch.Tensor:
    if not isinstance(scale, torch.Tensor):
        return check_float(name, scale)
    check_tensor(name, scale, scale.shape, (torch.float32,), device)
    if scale.numel() == 0:
        raise ValueError(f"{name} must not be empty")
    return scale
