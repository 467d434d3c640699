"""The experts' kernels for Hopper."""

from trtllm_kimi.ops.experts.hopper.launch import launches, refusal

__all__ = ["launches", "refusal"]
