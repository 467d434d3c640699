"""The gated RMSNorm that follows KDA and GDN."""

from trtllm_kimi.ops.delta_rule.norm.op import gated_rms_norm

__all__ = ["gated_rms_norm"]
