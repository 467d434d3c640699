"""vLLM's two KDA layers, on our kernels from the raw projections to the normed output."""

from collections.abc import Set
from typing import Any, ClassVar

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.gdn.base import GatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.models.kimi_k3.nvidia.kda import KimiK3DeltaAttention

from trtllm_kimi.hosts.vllm.kda_step import KdaStep, Tokens, pools
from trtllm_kimi.hosts.vllm.support import VLLM
from trtllm_kimi.hosts.warmup import is_recording, warm_decode, warm_prefill
from trtllm_kimi.ops import kda_decode, kda_prefill


class KdaLayer(GatedDeltaNetAttention):
    """Goes before either of vLLM's layers, which keeps the weights, projections and pools."""

    selected: ClassVar[Set[str]] = frozenset()  # The ops that are ours, while a model is built.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._ops = frozenset(self.selected)
        self._channels_first = is_conv_state_dim_first()
        self._is_warm = False

    @eager_break_during_capture
    def _forward(
        self,
        mixed_qkv: torch.Tensor,
        g1: torch.Tensor,
        g2: torch.Tensor,
        beta: torch.Tensor,
        core_attn_out: torch.Tensor,
    ) -> None:
        tokens = Tokens(mixed_qkv, g1[0], beta[0], g2, core_attn_out[0])
        # The first call is vLLM's memory profile, which has neither metadata nor pools.
        if not self._is_warm and not is_recording(mixed_qkv.device):
            self._warm_up(tokens)
            self._is_warm = True
        metadata = (get_forward_context().attn_metadata or {}).get(self.prefix)
        if metadata is None:
            core_attn_out.zero_()  # The profile samples from it, and fails on a NaN.
            return

        step = KdaStep.of(metadata, mixed_qkv.device)
        if (step.prefill is not None and "kda_prefill" not in self._ops) or (
            step.decode is not None and "kda_decode" not in self._ops
        ):
            self._leave_to_vllm(metadata, tokens)
            return
        if step.verify is not None:
            tokens.run(step.verify, lambda part: self._verify(step, part))
        if step.decode is not None:
            tokens.run(step.decode, lambda part: self._decode(step, part))
        if step.prefill is not None:
            tokens.run(step.prefill, lambda part: self._prefill(step, part))

    def _verify(self, step: KdaStep, tokens: Tokens) -> None:
        self._leave_to_vllm(step.drafts_alone, tokens)

    def _decode(self, step: KdaStep, tokens: Tokens) -> None:
        kda_decode(*tokens.inputs(), **self._arguments(tokens), state_indices=step.decode_slots)

    def _prefill(self, step: KdaStep, tokens: Tokens) -> None:
        kda_prefill(*tokens.inputs(), **self._arguments(tokens) | step.prefill_rows)

    def _leave_to_vllm(self, metadata: Any, tokens: Tokens) -> None:
        by_layer = get_forward_context().attn_metadata
        whole, by_layer[self.prefix] = by_layer[self.prefix], metadata
        try:
            qkv, g, beta, gate, out = tokens
            super()._forward(qkv, g[None], gate, beta[None], out[None])
        finally:
            by_layer[self.prefix] = whole

    def _arguments(self, tokens: Tokens, cache: Any = None) -> dict[str, Any]:
        """Return the keywords that the ops share.

        None of them is kept: a view would hold on to a cache that vLLM replaces after profiling.
        """
        window, state = cache or self.kv_cache
        return pools(window, state, self._channels_first) | {
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "lower_bound": self.gate_lower_bound,
            "conv_weight": self.conv1d.weight.squeeze(1),
            "output_gate": tokens.gate,
            "norm_weight": self.o_norm.weight,
            "norm_eps": self.o_norm.eps,
            "out": tokens.out,
        }

    def _example_arguments(self, tokens: Tokens) -> dict[str, Any]:
        """Return `_arguments` with pools of the right form, before vLLM has made them."""
        forms = zip(self.get_state_shape(), self.get_state_dtype(), strict=True)
        cache = [tokens.out.new_empty((3, *shape), dtype=dtype) for shape, dtype in forms]
        slots = tokens.out.new_empty(1, dtype=torch.int32)
        return self._arguments(tokens, cache) | {"state_indices": slots}

    def _warm_up(self, tokens: Tokens) -> None:
        inputs, arguments = tokens.inputs(), self._example_arguments(tokens)
        if "kda_decode" in self._ops:
            warm_decode(VLLM, inputs, arguments)
        if "kda_prefill" in self._ops:
            ints = arguments["state_indices"]
            arguments |= {"cu_seqlens": ints, "has_initial_states": ints.bool()}
            warm_prefill(VLLM, inputs, arguments)
            if self.cache_config.enable_prefix_caching:
                snapshots = dict.fromkeys(("snapshot_positions", "snapshot_indices"), ints[None])
                warm_prefill(VLLM, inputs, arguments | snapshots)


class K3Kda(KdaLayer, KimiK3DeltaAttention):
    """Kimi K3's layer."""


class KimiLinearKda(KdaLayer, KimiGatedDeltaNetAttention):
    """Kimi Linear's layer."""
