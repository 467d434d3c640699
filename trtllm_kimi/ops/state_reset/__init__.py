"""Zeroing the pool rows of fresh requests."""

from trtllm_kimi.ops.state_reset.op import reset_recurrent_state_rows

__all__ = ["reset_recurrent_state_rows"]
