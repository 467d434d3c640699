"""Four K3 attention layers set up for one step: ours, and the path TensorRT-LLM takes on Hopper."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from trtllm_kimi.attention_backend import (
    MLA,
    AttentionForwardArgs,
    AttentionMetadata,
    FmhaManager,
    KvCacheManager,
    MlaConfig,
    PagedLatentCache,
    PrimsTSFmha,
)
from trtllm_kimi.attention_backend.fmha.fallback import FallbackFmha
from trtllm_kimi.attention_backend.fmha.mla_inputs import generation_inputs
from trtllm_kimi.bench import peers
from trtllm_kimi.mamba import (
    KdaConfig,
    KdaMixer,
    KimiK3MambaMetadata,
    RecurrentRows,
    RecurrentStateCache,
)
from trtllm_kimi.mamba.mixer import Projected
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM

_KDA = KdaConfig(7168, 96, gate_lower_bound=-5.0, full_rank_output_gate=True)
_MLA = MlaConfig(7168, 96, q_lora_rank=1536, use_output_gate=True)
_MLA_LAYER, _PAGE = 3, 64

Layer = Callable[[], torch.Tensor]


@dataclasses.dataclass(frozen=True)
class StepShape:
    """`batch` requests, each adding `new` tokens to `cached`. One new token is a decode step."""

    heads: int
    batch: int
    new: int
    cached: int

    def __str__(self) -> str:
        return f"H{self.heads} {self.batch}x({self.cached}+{self.new})"


class Step:
    """Seeded layers, filled caches (FP8 pages, fp32 states) and prepared metadata."""

    def __init__(self, shape: StepShape, device: torch.device) -> None:
        torch.manual_seed(0)
        options: dict[str, Any] = {"tp_size": _KDA.num_heads // shape.heads, "device": device}
        self.mixers = [KdaMixer(_KDA, layer, **options) for layer in range(_MLA_LAYER)]
        self.mla = MLA(_MLA, _MLA_LAYER, **options)
        for module in (*self.mixers, self.mla):
            for weight in module.parameters():
                weight.normal_(std=weight.shape[-1] ** -0.5 if weight.dim() > 1 else 1)
        for mixer in self.mixers:
            mixer.A_log.zero_()
            mixer.dt_bias.uniform_(-9, 0)  # Channels from slow to fast.
        self.metadata = self._prepare(shape, device)
        tokens = self.metadata.num_tokens
        self.x = torch.randn(tokens, _KDA.hidden_size, dtype=torch.bfloat16, device=device)

    def _prepare(self, shape: StepShape, device: torch.device) -> AttentionMetadata:
        batch, length = shape.batch, shape.cached + shape.new
        pages = np.random.default_rng(0).permutation(batch * -(-length // _PAGE))
        latent = PagedLatentCache(
            [_MLA_LAYER], len(pages), tokens_per_block=_PAGE, dtype=FP8, device=device
        )
        pool = latent.get_buffers(_MLA_LAYER)
        pool.copy_(torch.randn_like(pool, dtype=torch.bfloat16))
        states = RecurrentStateCache(
            self.mixers[0].state_shape,
            range(_MLA_LAYER),
            batch,
            dtype=torch.bfloat16,
            device=device,
        )
        for layer in range(_MLA_LAYER):
            states.mamba_layer_cache(layer).conv.normal_()
            states.mamba_layer_cache(layer).temporal.normal_(std=0.1)
        caches = KvCacheManager(latent, states)
        metadata = AttentionMetadata(
            batch, batch * shape.new, length, caches, device, KimiK3MambaMetadata
        )
        metadata.prepare(
            [shape.new] * batch,
            [shape.cached] * batch,
            num_contexts=batch if shape.new > 1 else 0,
            pages=np.split(pages, batch),
            recurrent_rows=RecurrentRows(states.allocate(batch)),
        )
        return metadata

    def our_layers(self) -> list[Layer]:
        """Return the layers, each bound to the same input."""
        return self._bind(*self.mixers, self.mla)

    def host_layers(self) -> list[Layer]:
        """Return the same layers on the peers' kernels, with copies of the states as they are now.

        The GEMMs, MLA's preprocessing and its context attention are ours on both paths.
        """
        peers.vllm_ops("_flashmla_extension_C")  # Absence is found here, not in mid-step.
        mla = copy.copy(self.mla)
        mla.fmha_manager = FmhaManager(mla.attn, (_FlashMlaFmha, FallbackFmha))
        # One tensor for all layers: FLA keeps its chunk tables by the identity of the last few.
        starts = self.metadata.mamba_metadata.query_start_loc
        cu_seqlens = None if starts is None else starts.long()
        return self._bind(*(_FlaMixer(m, self.metadata, cu_seqlens) for m in self.mixers), mla)

    def _bind(self, *layers: Callable[..., torch.Tensor]) -> list[Layer]:
        return [functools.partial(layer, self.x, self.metadata) for layer in layers]


class _FlaMixer:
    """A KDA layer on FLA's kernels, which take dense states: rows are gathered and scattered."""

    def __init__(
        self, mixer: KdaMixer, metadata: AttentionMetadata, cu_seqlens: torch.Tensor | None
    ) -> None:
        cache = metadata.kv_cache_manager.mamba_layer_cache(mixer.layer_idx)
        self._mixer = mixer
        self._states = cache.temporal.clone()
        self._windows = F.pad(cache.conv, (1, 0))  # FLA keeps four inputs, not three.
        self._slots = metadata.mamba_metadata.state_indices.long()
        self._cu_seqlens = cu_seqlens
        self._conv, self._kda = peers.fla("modules.causal_conv1d"), peers.fla("ops.kda")
        self._norm = peers.fla("modules.norm.fused_norm_gate").rms_norm_gated

    def __call__(self, x: torch.Tensor, metadata: AttentionMetadata) -> torch.Tensor:
        mixer, projected = self._mixer, self._mixer.project(x)
        run = self._prefill if metadata.num_contexts else self._decode
        out, states, windows = run(
            projected,
            self._windows.index_select(0, self._slots),
            initial_state=self._states.index_select(0, self._slots),
            output_final_state=True,
            state_v_first=True,
            A_log=mixer.A_log,
            dt_bias=mixer.dt_bias,
            lower_bound=_KDA.gate_lower_bound,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            use_beta_sigmoid_in_kernel=True,
        )
        self._states.index_copy_(0, self._slots, states)
        self._windows.index_copy_(0, self._slots, windows)
        gate = projected.output_gate.view(out.shape)
        out = self._norm(out, gate, mixer.norm_weight, None, "sigmoid", eps=_KDA.rms_norm_eps)
        return F.linear(out.view(len(x), -1), mixer.out_weight)

    def _prefill(
        self, projected: Projected, windows: torch.Tensor, **keywords: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """One convolution each for q, k and v, so that `chunk_kda` need not copy them."""
        g, beta = projected.g[None], projected.beta[None]
        convolve = functools.partial(
            self._conv.causal_conv1d,
            output_final_state=True,
            activation="silu",
            cu_seqlens=self._cu_seqlens,
        )
        inputs, weights = projected.qkv[None].chunk(3, 2), self._mixer.conv_weight.chunk(3)
        results = [
            convolve(x, weight, initial_state=window)
            for x, weight, window in zip(inputs, weights, windows.chunk(3, 1), strict=True)
        ]
        qkv = (x.view(g.shape) for x, _ in results)
        out, states = self._kda.chunk_kda(
            *qkv, g, beta, safe_gate=True, cu_seqlens=self._cu_seqlens, **keywords
        )
        return out, states, torch.cat([window for _, window in results], 1)

    def _decode(
        self, projected: Projected, windows: torch.Tensor, **keywords: Any
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        g, beta = projected.g[:, None], projected.beta[:, None]
        convolved, _ = self._conv.causal_conv1d_update(
            projected.qkv, windows, weight=self._mixer.conv_weight, activation="silu"
        )
        qkv = (x.view(g.shape) for x in convolved.chunk(3, 1))
        out, states = self._kda.fused_recurrent_kda(*qkv, g, beta, **keywords)
        return out, states, windows


class _FlashMlaFmha(PrimsTSFmha):
    """FlashMLA's FP8 decode. Its plan serves all layers of a step, so it is made once, untimed."""

    _schedule: tuple[torch.Tensor, ...] = ()

    def forward(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        metadata: AttentionMetadata,
        forward_args: AttentionForwardArgs,
    ) -> None:
        ops, attn = peers.vllm_ops("_flashmla_extension_C"), self.attn
        inputs = generation_inputs(attn, q, metadata, forward_args)
        if not self._schedule:
            plan = ops.get_mla_decoding_metadata_dense_fp8(inputs.seq_lens, attn.num_heads, 1)
            self._schedule = (*plan, *[torch.ones(1, device=q.device)] * 2)
        # It allocates its result, so the output is replaced, which spares it a copy.
        forward_args.output = ops.fwd_kvcache_mla_fp8(
            inputs.q, inputs.kv_cache.unsqueeze(2), LATENT_DIM, inputs.seq_lens,
            inputs.block_table, attn.softmax_scale, False, *self._schedule,
        )[0]  # fmt: skip
