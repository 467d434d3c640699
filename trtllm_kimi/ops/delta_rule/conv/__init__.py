"""The short causal convolution in front of KDA and GDN, over a pool of windows."""

from trtllm_kimi.ops.delta_rule.conv.op import causal_conv_decode, causal_conv_prefill

__all__ = ["causal_conv_decode", "causal_conv_prefill"]
