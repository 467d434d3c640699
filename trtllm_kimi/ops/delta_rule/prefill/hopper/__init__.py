"""The tuned tier of `kda_prefill`, for Hopper."""

from trtllm_kimi.ops.delta_rule.prefill.hopper.launch import launches, refusal

__all__ = ["launches", "refusal"]
