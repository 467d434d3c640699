"""Kimi's multi-head latent attention: no rotation, an optional output gate, absorbed decode."""

import math
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

from trtllm_kimi.attention_backend.fmha.interface import (
    AttentionForwardArgs,
    AttentionInputType,
    AttentionLayer,
    require_eager,
)
from trtllm_kimi.attention_backend.fmha.manager import FmhaManager
from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.ops.mla.append import mla_append
from trtllm_kimi.ops.mla.latent import FP8, LATENT_DIM, ROPE_DIM
from trtllm_kimi.ops.runtime.checks import check_tensor
from trtllm_kimi.sharding import load_shard, local_count


@dataclass(frozen=True)
class MlaConfig:
    """An unsharded MLA layer.

    Attributes:
        q_lora_rank: The width of the query's bottleneck, or None for a plain `q_proj`.
        use_output_gate: Whether the heads' output is multiplied by `sigmoid(g_proj(x))`.
        latent_norm_eps: The epsilon of both latent norms, which is not the model's `rms_norm_eps`.
        kv_cache_scale: An E4M3 cache holds rows divided by this, and queries are quantized alike.
        kv_lora_rank: The latent channels of a cache row.
        qk_rope_head_dim: Its key channels that all heads share.
    """

    hidden_size: int
    num_heads: int
    q_lora_rank: int | None = None
    use_output_gate: bool = False
    qk_nope_head_dim: int = 128
    v_head_dim: int = 128
    latent_norm_eps: float = 1e-6
    kv_cache_scale: float = 1.0
    kv_lora_rank: int = LATENT_DIM
    qk_rope_head_dim: int = ROPE_DIM

    @property
    def row_width(self) -> int:
        """The width of a cache row."""
        return self.kv_lora_rank + self.qk_rope_head_dim

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "use_output_gate" and value is not None and not 0 < value < math.inf:
                raise ValueError(f"{name} must be positive and finite, got {value}")


class MLA(nn.Module):
    """One rank's heads of an MLA layer. The ranks' outputs sum to the layer's."""

    def __init__(
        self,
        config: MlaConfig,
        layer_idx: int,
        *,
        tp_size: int = 1,
        tp_rank: int = 0,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.config, self.layer_idx = config, layer_idx
        self.tp_size, self.tp_rank = tp_size, tp_rank
        self.num_heads = heads = local_count("num_heads", config.num_heads, tp_size, tp_rank)
        self.attn = AttentionLayer(
            layer_idx,
            heads,
            config.qk_nope_head_dim,
            config.qk_rope_head_dim,
            config.kv_lora_rank,
            kv_cache_scale=config.kv_cache_scale,
        )
        self.fmha_manager = FmhaManager(self.attn)
        self._bmm_scales: torch.Tensor | None = None

        def weight(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, dtype=dtype, device=device), requires_grad=False)

        rank, key_dim, value_dim = config.q_lora_rank, config.qk_nope_head_dim, config.v_head_dim
        q_width, o_width = heads * (key_dim + config.qk_rope_head_dim), heads * value_dim
        # Every projection of the input is one GEMM: [cache row | output gate | query].
        gate_width = o_width if config.use_output_gate else 0
        self._in_widths = [config.row_width, gate_width, rank or q_width]
        self.in_proj = weight(sum(self._in_widths), config.hidden_size)
        if rank:
            self.q_a_layernorm = weight(rank)
            self.q_b_proj = weight(q_width, rank)
        self.kv_a_layernorm = weight(config.kv_lora_rank)
        self.kv_b_proj = weight(heads, key_dim + value_dim, config.kv_lora_rank)
        self.o_proj = weight(config.hidden_size, o_width)

    def weight_names(self) -> list[str]:
        """Return the checkpoint tensors that the layer needs, named as under `self_attn.`."""
        return list(self._targets())

    def load_weight(self, name: str, tensor: torch.Tensor) -> None:
        """Copy this rank's slice of a whole checkpoint tensor, in place."""
        targets = self._targets()
        if name not in targets:
            raise ValueError(f"{name} is not a weight of this MLA layer, which has {list(targets)}")
        target, axis = targets[name]
        load_shard(name, target, tensor, axis, self.tp_size, self.tp_rank)

    def _targets(self) -> dict[str, tuple[torch.Tensor, int | None]]:
        """Map each checkpoint name to where it goes, and to the axis that ranks split."""
        kv_a, gate, query = self.in_proj.split(self._in_widths)
        targets: dict[str, tuple[torch.Tensor, int | None]] = {
            "kv_a_proj_with_mqa.weight": (kv_a, None),
            "kv_a_layernorm.weight": (self.kv_a_layernorm, None),
            "kv_b_proj.weight": (self.kv_b_proj.flatten(0, 1), 0),
            "o_proj.weight": (self.o_proj, 1),
        }
        if self.config.q_lora_rank:
            targets["q_a_proj.weight"] = (query, None)
            targets["q_a_layernorm.weight"] = (self.q_a_layernorm, None)
            targets["q_b_proj.weight"] = (self.q_b_proj, 0)
        else:
            targets["q_proj.weight"] = (query, 0)
        if self.config.use_output_gate:
            targets["g_proj.weight"] = (gate, 0)
        return targets

    @torch.no_grad()
    def forward(
        self, hidden_states: torch.Tensor, attn_metadata: AttentionMetadata
    ) -> torch.Tensor:
        """Append the step's `[T, D]` tokens to the cache, and return this rank's `[T, D]`."""
        config, tokens, split = self.config, attn_metadata.num_tokens, attn_metadata.num_ctx_tokens
        shape, dtype = (tokens, config.hidden_size), self.in_proj.dtype
        check_tensor("hidden_states", hidden_states, shape, (dtype,), self.in_proj.device)
        latent, gate, q = F.linear(hidden_states, self.in_proj).split(self._in_widths, -1)
        if config.q_lora_rank:
            q = F.rms_norm(q, (config.q_lora_rank,), self.q_a_layernorm, config.latent_norm_eps)
            q = F.linear(q, self.q_b_proj)
        heads_out = q.new_empty(tokens, self.o_proj.shape[1])

        absorbed, quantized = self._preprocess(latent, q[split:], attn_metadata)
        if split:
            self._attend_contexts(q[:split].contiguous(), heads_out[:split], attn_metadata)
        if split < tokens:
            self._attend_generations(absorbed, quantized, heads_out[split:], attn_metadata)
        if config.use_output_gate:
            heads_out *= gate.sigmoid()
        return F.linear(heads_out, self.o_proj)

    def _preprocess(
        self, latent: torch.Tensor, q: torch.Tensor, metadata: AttentionMetadata
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Append all new rows. Return the generations' absorbed queries, and their E4M3 copy."""
        kv_cache = metadata.kv_cache_manager.get_buffers(self.layer_idx)
        key_dim, latent_dim = self.config.qk_nope_head_dim, self.config.kv_lora_rank
        q_key, q_rope = q.unflatten(1, (self.num_heads, -1)).tensor_split([key_dim], -1)
        absorbed = q.new_empty(len(q), self.num_heads, self.config.row_width)
        quantized = torch.empty_like(absorbed, dtype=FP8) if kv_cache.dtype == FP8 else None
        _multiply_by_head(q_key, self.kv_b_proj[:, :key_dim], absorbed[..., :latent_dim])
        mla_append(
            latent,
            self.kv_a_layernorm,
            kv_cache,
            metadata.cache_rows,
            eps=self.config.latent_norm_eps,
            scale=self.attn.kv_cache_scale,
            q=absorbed,
            q_rope=q_rope,
            quant_q=quantized,
        )
        return absorbed, quantized

    def _attend_contexts(
        self, q: torch.Tensor, out: torch.Tensor, metadata: AttentionMetadata
    ) -> None:
        args = AttentionForwardArgs(out, AttentionInputType.context_only, kv_b_proj=self.kv_b_proj)
        self._run_fmha(q, metadata, args)

    def _attend_generations(
        self,
        q: torch.Tensor,
        quantized: torch.Tensor | None,
        out: torch.Tensor,
        metadata: AttentionMetadata,
    ) -> None:
        output = q.new_empty(len(q), self.num_heads * self.config.kv_lora_rank)
        args = AttentionForwardArgs(output, AttentionInputType.generation_only)
        if quantized is not None:
            args.quant_q_buffer = quantized
            args.mla_bmm1_scale, args.mla_bmm2_scale = self._scales_on(q.device).split([2, 1])
        self._run_fmha(q.flatten(1), metadata, args)
        mixed_rows = args.output.view(len(q), self.num_heads, self.config.kv_lora_rank)
        to_values = self.kv_b_proj[:, self.config.qk_nope_head_dim :].mT
        _multiply_by_head(mixed_rows, to_values, out.unflatten(1, (self.num_heads, -1)))

    def _run_fmha(
        self, q: torch.Tensor, metadata: AttentionMetadata, args: AttentionForwardArgs
    ) -> None:
        library = self.fmha_manager.select(q, None, None, metadata, args)
        library.forward(q, None, None, metadata, args)

    def _scales_on(self, device: torch.device) -> torch.Tensor:
        """BMM1's two scales, then BMM2's. Not a buffer, which `to(dtype)` would round."""
        if self._bmm_scales is None or self._bmm_scales.device != device:
            require_eager(device, f"MLA layer {self.layer_idx}")
            scale = self.attn.kv_cache_scale
            bmm1 = self.attn.softmax_scale * scale * scale
            values = [bmm1, bmm1 * math.log2(math.e), scale]
            self._bmm_scales = torch.tensor(values, dtype=torch.float32, device=device)
        return self._bmm_scales


def _multiply_by_head(x: torch.Tensor, weight: torch.Tensor, out: torch.Tensor) -> None:
    """`[T, H, I] @ [H, I, O] -> [T, H, O]`. The GEMM takes these strides without copies."""
    if len(x):
        torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
