"""The tuned Hopper tier of `mla_decode`."""

from trtllm_kimi.ops.mla.decode.hopper.launch import refusal, run

__all__ = ["refusal", "run"]
