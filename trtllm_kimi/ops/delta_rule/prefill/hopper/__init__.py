"""The tuned tier of `kda_prefill`, for Hopper."""

from trtllm_kimi.ops.delta_rule.prefill.hopper.launch import Launcher, refusal

__all__ = ["Launcher", "refusal"]
