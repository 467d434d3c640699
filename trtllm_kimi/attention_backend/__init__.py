"""Attention metadata, the paged latent cache, the MLA module and its attention libraries."""

from trtllm_kimi.attention_backend.cache import KvCacheManager, PagedLatentCache
from trtllm_kimi.attention_backend.fmha.interface import (
    AttentionForwardArgs,
    AttentionInputType,
    AttentionLayer,
    Fmha,
)
from trtllm_kimi.attention_backend.fmha.manager import FmhaManager
from trtllm_kimi.attention_backend.fmha.prims_ts import PrimsTSFmha
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.attention_backend.mla import MLA, MlaConfig

__all__ = [
    "MLA",
    "AttentionForwardArgs",
    "AttentionInputType",
    "AttentionLayer",
    "AttentionMetadata",
    "Fmha",
    "FmhaManager",
    "KvCacheManager",
    "MlaConfig",
    "PagedLatentCache",
    "PrimsTSFmha",
]
