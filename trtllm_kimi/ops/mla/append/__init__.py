"""MLA's preprocessing: norm and append the new cache rows, and finish the absorbed queries."""

from trtllm_kimi.ops.mla.append.op import mla_append

__all__ = ["mla_append"]
