"""The tuned Hopper tier of `mla_decode`."""

from trtllm_kimi.ops.mla.decode.hopper.launch import launches, refusal

__all__ = ["launches", "refusal"]
