"""Paged MLA decode in the absorbed form."""

from trtllm_kimi.ops.mla.decode.call import workspace_size
from trtllm_kimi.ops.mla.decode.op import mla_decode

__all__ = ["mla_decode", "workspace_size"]
