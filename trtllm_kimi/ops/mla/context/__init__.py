"""Causal MLA attention for contexts, fresh or resumed, over the paged latent cache."""

from trtllm_kimi.ops.mla.context.op import mla_context

__all__ = ["mla_context"]
