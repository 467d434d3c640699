"""The tuned tier of `kda_prefill`, for Hopper."""

from trtllm_kimi.ops.kda_prefill.hopper.launch import refusal, run

__all__ = ["refusal", "run"]
