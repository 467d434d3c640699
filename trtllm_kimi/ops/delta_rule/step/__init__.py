"""KDA and GDN generation: one token for each request, or drafts to verify and then commit."""

from trtllm_kimi.ops.delta_rule.step.op import kda_decode
from trtllm_kimi.ops.delta_rule.step.records import MAX_VERIFY_TOKENS, DraftRecords
from trtllm_kimi.ops.delta_rule.step.verify_op import kda_commit, kda_verify

__all__ = ["MAX_VERIFY_TOKENS", "DraftRecords", "kda_commit", "kda_decode", "kda_verify"]
