"""One KDA or GDN token for each request, optionally with the convolution and the output norm."""

from trtllm_kimi.ops.kda_decode.op import kda_decode

__all__ = ["kda_decode"]
