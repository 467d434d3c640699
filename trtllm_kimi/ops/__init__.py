"""Attention and expert ops: functions on tensors and indices."""

from trtllm_kimi.ops.attention_residual import attention_residual
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, kda_prefill
from trtllm_kimi.ops.delta_rule.step import DraftRecords, kda_commit, kda_decode, kda_verify
from trtllm_kimi.ops.experts import Mxfp4Experts, routed_experts
from trtllm_kimi.ops.mla_decode import mla_decode

__all__ = [
    "DraftRecords",
    "KdaPrefillPlan",
    "Mxfp4Experts",
    "attention_residual",
    "kda_commit",
    "kda_decode",
    "kda_prefill",
    "kda_verify",
    "mla_decode",
    "routed_experts",
]
