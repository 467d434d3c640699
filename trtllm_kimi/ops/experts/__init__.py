"""Routed experts with MXFP4 weights."""

from trtllm_kimi.ops.experts.op import routed_experts
from trtllm_kimi.ops.experts.weights import Mxfp4Experts

__all__ = ["Mxfp4Experts", "routed_experts"]
