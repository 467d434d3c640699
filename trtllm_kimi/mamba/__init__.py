"""Recurrent attention layers (KDA and GDN), their cache and their step metadata."""

from trtllm_kimi.mamba.cache import RecurrentStateCache, StateShape
from trtllm_kimi.mamba.gdn import GdnConfig, GdnMixer
from trtllm_kimi.mamba.kda import KdaConfig, KdaMixer
from trtllm_kimi.mamba.metadata import KimiK3MambaMetadata, Mamba2Metadata
from trtllm_kimi.mamba.projections import ProjectionConfig
from trtllm_kimi.mamba.rows import RecurrentRows
from trtllm_kimi.ops.delta_rule.reset import reset_recurrent_state_rows

__all__ = [
    "GdnConfig",
    "GdnMixer",
    "KdaConfig",
    "KdaMixer",
    "KimiK3MambaMetadata",
    "Mamba2Metadata",
    "ProjectionConfig",
    "RecurrentRows",
    "RecurrentStateCache",
    "StateShape",
    "reset_recurrent_state_rows",
]
