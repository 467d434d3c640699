"""K3's attention residual: attention over a token's own earlier blocks of layers."""

from trtllm_kimi.ops.attention_residual.op import attention_residual

__all__ = ["attention_residual"]
