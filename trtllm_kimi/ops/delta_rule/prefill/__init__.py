"""KDA and GDN over packed prompts, on a pool of recurrent states."""

from trtllm_kimi.ops.delta_rule.prefill.op import kda_prefill
from trtllm_kimi.ops.delta_rule.prefill.plan import KdaPrefillPlan, chunk_table

__all__ = ["KdaPrefillPlan", "chunk_table", "kda_prefill"]
