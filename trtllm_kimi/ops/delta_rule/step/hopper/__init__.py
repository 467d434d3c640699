"""The tuned Hopper tier of `kda_decode` and `kda_verify`."""

from trtllm_kimi.ops.delta_rule.step.hopper.launch import launches, refusal

__all__ = ["launches", "refusal"]
