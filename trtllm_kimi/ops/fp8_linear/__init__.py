"""A linear layer on E4M3 weights, with activations quantized on the fly."""

from trtllm_kimi.ops.fp8_linear.op import fp8_linear, fp8_refusal, quantize_rows

__all__ = ["fp8_linear", "fp8_refusal", "quantize_rows"]
