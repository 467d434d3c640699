"""Kimi K3's layer under `--use-replayssm`, where drafts are verified and committed by us.

In that mode verify leaves the pools alone and records its tokens for each request. After sampling,
vLLM asks each cache group's metadata to commit those that were kept.
"""

from typing import Any

import torch
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention
from vllm.models.kimi_k3.nvidia.kda_metadata import (
    KimiK3KDAAttentionBackend,
    KimiK3KDAMetadataBuilder,
)

from trtllm_kimi.hosts.vllm.kda import KdaLayer
from trtllm_kimi.hosts.vllm.kda_step import KdaStep, Tokens, pools
from trtllm_kimi.hosts.vllm.replay_commit import ReplayCommit
from trtllm_kimi.hosts.vllm.support import VLLM
from trtllm_kimi.hosts.warmup import warm_verify
from trtllm_kimi.ops import DraftRecords, kda_verify


class ReplayKda(KdaLayer, KimiK3DeltaAttention):
    """Keeps our records in place of vLLM's."""

    def __init__(self, config: Any, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(config, vllm_config, *args, **kwargs)
        # Allocated now, like those that they replace, so that vLLM sizes its cache around them.
        self.recoverssm_records = None
        forms = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        cache = [self.A_log.new_empty((1, *shape), dtype=dtype) for shape, dtype in forms]
        self.records = DraftRecords.allocate(
            self.spec_query_len,
            **self._pools(cache),
            rows=vllm_config.scheduler_config.max_num_seqs,
        )

    def get_attn_backend(self) -> type["ReplayBackend"]:
        return ReplayBackend

    def stacked(self) -> tuple[torch.Tensor, torch.Tensor, DraftRecords]:
        """Return this layer as `LayerStack` takes it."""
        found = self._pools(self.kv_cache)
        return found["state_pool"], found["conv_pool"], self.records

    def _pools(self, cache: Any) -> dict[str, Any]:
        window, state = cache
        return pools(window, state, self._channels_first)

    def _verify(self, step: KdaStep, tokens: Tokens) -> None:
        arguments = self._arguments(tokens) | step.replay_rows
        kda_verify(*tokens.inputs(), **arguments, records=self.records)

    def _warm_up(self, tokens: Tokens) -> None:
        super()._warm_up(tokens)
        arguments = self._example_arguments(tokens) | {"records": self.records}
        warm_verify(VLLM, tokens.inputs(), arguments)


class ReplayBuilder(KimiK3KDAMetadataBuilder):
    """Gives each step's metadata our commit."""

    def _get_recoverssm_context(self) -> ReplayCommit:
        if self.recoverssm_context is None:  # type: ignore[has-type]
            config = self.vllm_config
            layers = config.compilation_config.static_forward_context
            block_size = self.kv_cache_spec.block_size
            self.recoverssm_context = ReplayCommit(
                [layers[name].stacked() for name in self.layer_names],
                block_size if config.cache_config.enable_prefix_caching else None,
            )
        return self.recoverssm_context


class ReplayBackend(KimiK3KDAAttentionBackend):
    """Names our builder."""

    @staticmethod
    def get_builder_cls() -> type[ReplayBuilder]:
        return ReplayBuilder
