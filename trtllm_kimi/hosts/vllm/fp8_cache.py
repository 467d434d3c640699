"""The plugin's one shim: prefill of the Kimi models over an FP8 cache, with a bf16 query.

vLLM's layer asserts an FP8 query there, which only Blackwell's context attention takes. The layer
is not pluggable, so the shim replaces the name that `model.py` builds it by.
"""

from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from vllm.models.kimi_k3.nvidia import model
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention
from vllm.models.kimi_k3.nvidia.ops.fused_mla_key_concat_kv_cache import fused_mla_kv_concat

from trtllm_kimi.hosts.interface import require_overrides


class Fp8CacheAttention(MultiHeadLatentAttention):
    """Writes scaled FP8 rows, and attends in bf16 to the new tokens and the cached context."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # The layer's one-kernel join of the keys, where the generic path makes two strided copies.
        self.impl._concat_k_nope_k_pe = fused_mla_kv_concat

    def _forward_prefill_fused(
        self,
        q: torch.Tensor,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        positions: torch.Tensor | None,
        cos_sin_cache: torch.Tensor | None,
        slot_mapping: torch.Tensor,
        attn_metadata: Any,
        out: torch.Tensor,
    ) -> None:
        if attn_metadata.prefill.q_data_type != q.dtype:
            super()._forward_prefill_fused(
                q, kv_c_normed, k_pe, positions, cos_sin_cache, slot_mapping, attn_metadata, out
            )
            return
        # These models rotate nothing, so there are no positions to apply.
        impl, scale = self.impl, self._k_scale
        impl.do_kv_cache_update(
            kv_c_normed, k_pe, self.kv_cache, slot_mapping, self.kv_cache_dtype, scale
        )
        impl.forward_mha(
            q, kv_c_normed, k_pe, self._attn_read_kv_cache(), attn_metadata, scale, out
        )


def shim() -> AbstractContextManager[Any]:
    """Return the context in which a model is built with the layer above."""
    require_overrides(Fp8CacheAttention)
    return mock.patch.object(model, MultiHeadLatentAttention.__name__, Fp8CacheAttention)
