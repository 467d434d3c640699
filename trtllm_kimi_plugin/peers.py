"""The host's own kernels, as peers for `trtllm-kimi bench`. Absence is an `ImportError`."""

from collections.abc import Callable
from typing import Any

import torch

from trtllm_kimi.hosts.interface import HostMismatchError
from trtllm_kimi.ops.mla.latent import LATENT_DIM, ROPE_DIM
from trtllm_kimi_plugin.host import find

_KDA = "_torch.modules.kimi_kda._kda_kernels"
_PRIMS_TS = "_torch.attention.backends.prims_ts"


def _symbol(module: str, name: str) -> Any:
    try:
        return find(module, name)
    except HostMismatchError as error:
        raise ImportError(str(error)) from error


def native_kda_dispatch(op: str) -> Any:
    """Return the host's dispatch if its `op`, "prefill" or "decode", is native on this GPU."""
    dispatch = _symbol(_KDA, "KDAKernelDispatch")()
    if getattr(dispatch, f"{op}_kernel_path") != "optimized":
        raise ImportError(f"it has no KDA {op} of its own on this GPU, and falls back to FLA")
    return dispatch


def prims_ts_mla_decode(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
) -> Callable[[], torch.Tensor]:
    """Plan PrimTS for `mla_decode`'s arguments, with `q` as `[B, Q, H, 576]`; return the call."""
    if _symbol("_utils", "get_sm_version")() not in (100, 103):
        raise ImportError("PrimTS runs on SM100 and SM103 only")
    batch, tokens, heads, _ = q.shape
    page_size = kv_cache.shape[1]
    sizes = batch, heads, LATENT_DIM, ROPE_DIM, page_size, block_table.shape[1] * page_size
    out = q.new_empty((batch, tokens, heads, LATENT_DIM), dtype=torch.bfloat16)
    dtypes = {"q_dtype": q.dtype, "kv_dtype": kv_cache.dtype, "out_dtype": out.dtype}
    options = {"max_q_len": tokens, "mask_type": "causal", **dtypes}
    workspace_size = _symbol(_PRIMS_TS, "get_prims_ts_batch_mla_decode_workspace_size")
    workspace = q.new_zeros(workspace_size(*sizes, **options, device=q.device), dtype=torch.uint8)
    wrapper = _symbol(f"{_PRIMS_TS}.mla_decode", "BatchMLADecodePagedTSWrapper")()
    wrapper.plan(q.device, *sizes, **options, packed_query=False, workspace_buffer=workspace)
    step = {"block_tables": block_table, "seq_lens_kv": seq_lens, "out": out, "validate": False}

    def call() -> torch.Tensor:
        wrapper.run(q, kv_cache[:, None], **step, softmax_scale=scale, output_scale=1.0)
        return out

    return call
