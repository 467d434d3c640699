"""Gated DeltaNet, as in Qwen3-Next and Qwen3.5."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from trtllm_kimi.mamba.cache import StateShape
from trtllm_kimi.mamba.mixer import PITCH_MULTIPLE, DeltaRuleMixer, Projected, zero_parameter
from trtllm_kimi.sharding import check_weight, load_sections, load_shard, local_count


@dataclass(frozen=True)
class GdnConfig:
    """A Gated DeltaNet layer, before tensor parallelism. Value heads share key heads in groups."""

    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_head_dim: int = 128
    value_head_dim: int = 128
    conv_width: int = 4
    rms_norm_eps: float = 1e-6


class GdnMixer(DeltaRuleMixer):
    """One tensor-parallel rank of a Gated DeltaNet layer.

    Its one input GEMM has the rows q, k, v, output gate, beta, decay and padding.
    """

    other_weight_names = tuple(f"in_proj_{part}.weight" for part in ("qkv", "z", "b", "a"))

    def __init__(
        self,
        config: GdnConfig,
        layer_idx: int,
        *,
        tp_size: int = 1,
        tp_rank: int = 0,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        key_heads = local_count("num_key_heads", config.num_key_heads, tp_size, tp_rank)
        heads = local_count("num_value_heads", config.num_value_heads, tp_size, tp_rank)
        if heads % key_heads:
            raise ValueError(
                f"num_key_heads ({config.num_key_heads}) must divide "
                f"num_value_heads ({config.num_value_heads})"
            )
        shape = StateShape(
            heads, key_heads, config.key_head_dim, config.value_head_dim, config.conv_width
        )
        super().__init__(
            layer_idx,
            config.hidden_size,
            shape,
            gate_channels=heads,
            lower_bound=None,
            norm_eps=config.rms_norm_eps,
            gate_activation="silu",
            dtype=dtype,
            device=device,
        )
        self.config = config
        self._rank = (tp_size, tp_rank)
        rows = (sum(shape.conv_sections), heads * shape.value_dim, heads, heads)
        self._rows = (*rows, -sum(rows) % PITCH_MULTIPLE)
        self.in_weight = zero_parameter((sum(self._rows), config.hidden_size), dtype, device)

    def project(self, hidden_states: torch.Tensor) -> Projected:
        packed = F.linear(hidden_states, self.in_weight)
        qkv, output_gate, beta, decay, _ = packed.split_with_sizes(self._rows, 1)
        heads = (self.state_shape.num_heads, self.state_shape.value_dim)
        return Projected(qkv, decay, beta, output_gate.unflatten(1, heads))

    def weight_names(self) -> list[str]:
        modules = ("in_proj_qkvz", "in_proj_ba", "conv1d", "norm", "out_proj")
        return [*(f"{module}.weight" for module in modules), "A_log", "dt_bias"]

    def _load(self, name: str, tensor: torch.Tensor) -> None:
        qkv, output_gate, beta, decay, _ = self.in_weight.split(self._rows)
        sections = self.state_shape.conv_sections
        by_rows = {
            "in_proj_qkv.weight": qkv.split(sections),
            "in_proj_z.weight": [output_gate],
            "in_proj_b.weight": [beta],
            "in_proj_a.weight": [decay],
            "conv1d.weight": self.conv_weight.unsqueeze(1).split(sections),
            "A_log": [self.A_log],
            "dt_bias": [self.dt_bias],
        }
        if name == "in_proj_qkvz.weight":
            self._load_by_key_head(name, [*qkv.split(sections), output_gate], tensor)
        elif name == "in_proj_ba.weight":
            self._load_by_key_head(name, [beta, decay], tensor)
        elif name == "norm.weight":
            load_shard(name, self.norm_weight, tensor)
        elif name == "out_proj.weight":
            load_shard(name, self.out_weight, tensor, 1, *self._rank)
        else:
            load_sections(name, by_rows[name], tensor, *self._rank)

    def _load_by_key_head(
        self, name: str, targets: list[torch.Tensor], tensor: torch.Tensor
    ) -> None:
        """Unpack a weight that holds, for each key head in turn, its rows of every target."""
        targets = [x.unflatten(0, (self.state_shape.num_key_heads, -1)) for x in targets]
        sizes, key_heads = [x.shape[1] for x in targets], self.config.num_key_heads
        check_weight(name, tensor, (key_heads * sum(sizes), self.config.hidden_size))
        sections = tensor.unflatten(0, (key_heads, -1)).split(sizes, 1)
        for target, section in zip(targets, sections, strict=True):
            load_shard(name, target, section, 0, *self._rank)
