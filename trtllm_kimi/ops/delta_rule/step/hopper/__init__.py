"""The tuned Hopper tier of `kda_decode`, `kda_verify` and `kda_commit`."""

from trtllm_kimi.ops.delta_rule.step.hopper import commit
from trtllm_kimi.ops.delta_rule.step.hopper.launch import launches, refusal

__all__ = ["commit", "launches", "refusal"]
