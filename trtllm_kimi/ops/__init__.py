"""Attention ops: functions on tensors and indices."""

from trtllm_kimi.ops.mla_decode import mla_decode

__all__ = ["mla_decode"]
