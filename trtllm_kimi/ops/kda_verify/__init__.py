"""Speculative verification: several tokens a request, of which any prefix can be kept later."""

from trtllm_kimi.ops.kda_verify.op import kda_commit, kda_verify
from trtllm_kimi.ops.kda_verify.records import MAX_VERIFY_TOKENS, DraftRecords

__all__ = ["MAX_VERIFY_TOKENS", "DraftRecords", "kda_commit", "kda_verify"]
