"""Zeroing the pool rows of fresh requests."""

from trtllm_kimi.ops.delta_rule.reset.op import reset_recurrent_state_rows

__all__ = ["reset_recurrent_state_rows"]
