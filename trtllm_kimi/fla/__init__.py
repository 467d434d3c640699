"""flash-linear-attention's forward functions for KDA and the gated delta rule, on our kernels.

States travel as tensors here, so each call copies them. `trtllm_kimi.ops` works on a pool in place.
"""

from trtllm_kimi.fla.backend import register
from trtllm_kimi.fla.gdn import chunk_gated_delta_rule, fused_recurrent_gated_delta_rule
from trtllm_kimi.fla.kda import chunk_kda, fused_recurrent_kda

__all__ = [
    "chunk_gated_delta_rule",
    "chunk_kda",
    "fused_recurrent_gated_delta_rule",
    "fused_recurrent_kda",
    "register",
]
