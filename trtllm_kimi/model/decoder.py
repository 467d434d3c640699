"""The decoder stack. Attributes have checkpoint names, so parameters map one to one."""

import functools
from collections.abc import Callable

import torch
from torch import nn

from trtllm_kimi.attention_backend.metadata import AttentionMetadata
from trtllm_kimi.attention_backend.mla import MLA, MlaConfig
from trtllm_kimi.mamba import KdaConfig, KdaMixer, KimiK3MambaMetadata, ProjectionConfig
from trtllm_kimi.model.config import ModelConfig
from trtllm_kimi.model.experts import RoutedExperts
from trtllm_kimi.model.feed_forward import GatedMlp, SparseMoe
from trtllm_kimi.model.layers import Linear, empty_parameter
from trtllm_kimi.ops import attention_residual
from trtllm_kimi.sharding import check_weight

WeightLoader = Callable[[torch.Tensor], None]


def _kda_config(config: ModelConfig) -> KdaConfig:
    section = config.linear_attn_config
    return KdaConfig(
        hidden_size=config.hidden_size,
        num_heads=section.num_heads,
        head_dim=section.head_dim,
        conv_width=section.short_conv_kernel_size,
        gate_lower_bound=section.gate_lower_bound,
        full_rank_output_gate=section.use_full_rank_gate,
        rms_norm_eps=config.rms_norm_eps,
    )


def _mla_config(config: ModelConfig) -> MlaConfig:
    return MlaConfig(
        hidden_size=config.hidden_size,
        num_heads=config.num_attention_heads,
        q_lora_rank=config.q_lora_rank,
        use_output_gate=config.mla_use_output_gate,
        qk_nope_head_dim=config.qk_nope_head_dim,
        v_head_dim=config.v_head_dim,
        kv_lora_rank=config.kv_lora_rank,
        qk_rope_head_dim=config.qk_rope_head_dim,
    )


class _ResidualStream:
    """A step's running sum `[T, D]`, and with K3's attention residuals its finished blocks."""

    def __init__(self, embeddings: torch.Tensor, most_blocks: int) -> None:
        self.hidden = embeddings
        self._blocks = embeddings.new_empty(most_blocks, *embeddings.shape)
        self._num_blocks = 0

    def read(self, norm: nn.RMSNorm, owner: nn.Module, name: str) -> torch.Tensor:
        """Return a sublayer's normed input. `owner` has the `name`_norm and _proj that mix it."""
        if len(self._blocks) == 0:
            return norm(self.hidden)
        assert norm.eps is not None
        return attention_residual(
            self.hidden,
            self._blocks[: self._num_blocks],
            getattr(owner, f"{name}_proj").weight,
            getattr(owner, f"{name}_norm").weight,
            eps=norm.eps,
            output_norm_weight=norm.weight,
            output_norm_eps=norm.eps,
        )

    def add(self, output: torch.Tensor, starts_block: bool = False) -> None:
        if starts_block:
            self._blocks[self._num_blocks] = self.hidden
            self._num_blocks += 1
        self.hidden = output if starts_block else self.hidden + output


class DecoderLayer(nn.Module):
    """KDA or MLA, then a dense or a sparse feed-forward network."""

    def __init__(
        self,
        config: ModelConfig,
        index: int,
        projection: ProjectionConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.self_attn = (
            KdaMixer(_kda_config(config), index, projection=projection, device=device, dtype=dtype)
            if index in config.kda_layers
            else MLA(_mla_config(config), index, device=device, dtype=dtype)
        )
        self._is_dense = index < config.first_k_dense_replace
        if self._is_dense:
            self.mlp = GatedMlp(config, config.intermediate_size, device, dtype)
        else:
            self.block_sparse_moe = SparseMoe(config, device, dtype)
        self.input_layernorm = _norm(config, device, dtype)
        self.post_attention_layernorm = _norm(config, device, dtype)

        block_size = config.attn_res_block_size
        self._starts_block = block_size is not None and index % block_size == 0
        if block_size is not None:
            self.self_attention_res_norm = _norm(config, device, dtype)
            self.self_attention_res_proj = Linear(config.hidden_size, 1, device, dtype)
            self.mlp_res_norm = _norm(config, device, dtype)
            self.mlp_res_proj = Linear(config.hidden_size, 1, device, dtype)

    def forward(self, stream: _ResidualStream, attn_metadata: AttentionMetadata) -> None:
        x = stream.read(self.input_layernorm, self, "self_attention_res")
        stream.add(self.self_attn(x, attn_metadata), self._starts_block)
        x = stream.read(self.post_attention_layernorm, self, "mlp_res")
        stream.add(self.mlp(x) if self._is_dense else self.block_sparse_moe(x))


class Decoder(nn.Module):
    """Token ids to normed hidden states."""

    def __init__(
        self,
        config: ModelConfig,
        projection: ProjectionConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        table = empty_parameter((config.vocab_size, config.hidden_size), device, dtype)
        self.embed_tokens = nn.Embedding.from_pretrained(table)
        self.layers = nn.ModuleList(
            DecoderLayer(config, index, projection, device, dtype)
            for index in range(config.num_hidden_layers)
        )
        self.norm = _norm(config, device, dtype)
        self._most_blocks = 0
        if config.attn_res_block_size is not None:
            self._most_blocks = -(-config.num_hidden_layers // config.attn_res_block_size)
            self.output_attn_res_norm = _norm(config, device, dtype)
            self.output_attn_res_proj = Linear(config.hidden_size, 1, device, dtype)

    def forward(self, input_ids: torch.Tensor, attn_metadata: AttentionMetadata) -> torch.Tensor:
        stream = _ResidualStream(self.embed_tokens(input_ids), self._most_blocks)
        for layer in self.layers:
            layer(stream, attn_metadata)
        return stream.read(self.norm, self, "output_attn_res")


class KimiForCausalLM(nn.Module):
    """The text model of Kimi K3 or Kimi Linear. Its weights are unset until they are loaded."""

    mamba_metadata_cls = KimiK3MambaMetadata

    def __init__(
        self,
        config: ModelConfig,
        projection: ProjectionConfig,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.config = config
        self.model = Decoder(config, projection, device, dtype)
        self.lm_head = Linear(config.hidden_size, config.vocab_size, device, dtype)
        self.requires_grad_(False)

    def forward(self, input_ids: torch.Tensor, attn_metadata: AttentionMetadata) -> torch.Tensor:
        """Run a step's tokens `[T]`, and return all their logits."""
        return self.lm_head(self.model(input_ids, attn_metadata))

    def weight_loaders(self) -> dict[str, WeightLoader]:
        """Map each checkpoint name to a function that checks the tensor and copies it in."""
        return _weight_loaders(self, "")

    def finish_loading(self) -> None:
        """Repack the experts, a layer at a time. No loader may be kept: it would hold a copy."""
        for module in self.modules():
            if isinstance(module, RoutedExperts):
                module.finish_loading()


def _norm(config: ModelConfig, device: torch.device, dtype: torch.dtype) -> nn.RMSNorm:
    return nn.RMSNorm(config.hidden_size, config.rms_norm_eps, device=device, dtype=dtype)


def _weight_loaders(module: nn.Module, prefix: str) -> dict[str, WeightLoader]:
    if isinstance(module, KdaMixer | MLA):
        load = module.load_weight
        return {prefix + name: functools.partial(load, name) for name in module.weight_names()}
    if isinstance(module, RoutedExperts):
        targets = module.checkpoint_tensors()
        return {prefix + name: functools.partial(_copy, name, view) for name, view in targets}
    parameters = module.named_parameters(recurse=False)
    loaders: dict[str, WeightLoader] = {
        prefix + name: functools.partial(_copy, name, target) for name, target in parameters
    }
    for name, child in module.named_children():
        loaders |= _weight_loaders(child, f"{prefix}{name}.")
    return loaders


def _copy(name: str, target: torch.Tensor, tensor: torch.Tensor) -> None:
    if target.is_floating_point():
        check_weight(name, tensor, target.shape)
    elif (tensor.dtype, tensor.shape) != (target.dtype, target.shape):
        raise ValueError(
            f"{name} must be {target.dtype} of shape {list(target.shape)}, "
            f"got {tensor.dtype} of shape {list(tensor.shape)}"
        )
    target.copy_(tensor)
