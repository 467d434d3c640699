"""The tuned Hopper tier of `kda_decode` and `kda_verify`."""

from trtllm_kimi.ops.delta_rule.step.hopper.launch import refusal, run

__all__ = ["refusal", "run"]
