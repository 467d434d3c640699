"""KDA and GDN over packed prompts, on a pool of recurrent states."""

from trtllm_kimi.ops.kda_prefill.op import kda_prefill
from trtllm_kimi.ops.kda_prefill.plan import KdaPrefillPlan, chunk_table

__all__ = ["KdaPrefillPlan", "chunk_table", "kda_prefill"]
