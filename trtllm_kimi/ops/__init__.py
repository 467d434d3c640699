"""Attention ops: functions on tensors and indices."""

from trtllm_kimi.ops.kda_decode import kda_decode
from trtllm_kimi.ops.kda_prefill import KdaPrefillPlan, kda_prefill
from trtllm_kimi.ops.kda_verify import DraftRecords, kda_commit, kda_verify
from trtllm_kimi.ops.mla_decode import mla_decode

__all__ = [
    "DraftRecords",
    "KdaPrefillPlan",
    "kda_commit",
    "kda_decode",
    "kda_prefill",
    "kda_verify",
    "mla_decode",
]
