"""The tuned tier of `kda_prefill`, for Hopper."""

from trtllm_kimi.ops.kda_prefill.hopper.launch import Launcher, refusal

__all__ = ["Launcher", "refusal"]
