"""Kimi Delta Attention, as in Kimi K3 and Kimi Linear."""

from dataclasses import dataclass

import torch

from trtllm_kimi.mamba.cache import StateShape
from trtllm_kimi.mamba.mixer import DeltaRuleMixer, Projected
from trtllm_kimi.mamba.projections import KdaProjections, ProjectionConfig
from trtllm_kimi.sharding import check_unquantized, load_sections, load_shard, local_count

_CONVOLUTIONS = ("q_conv1d.weight", "k_conv1d.weight", "v_conv1d.weight")


@dataclass(frozen=True)
class KdaConfig:
    """A KDA layer, before tensor parallelism.

    Attributes:
        gate_lower_bound: Selects K3's bounded gate; None selects Kimi Linear's softplus.
        full_rank_output_gate: The checkpoint has `g_proj`, not `g_a_proj` and `g_b_proj`.
    """

    hidden_size: int
    num_heads: int
    head_dim: int = 128
    conv_width: int = 4
    gate_lower_bound: float | None = None
    full_rank_output_gate: bool = False
    rms_norm_eps: float = 1e-5


class KdaMixer(DeltaRuleMixer):
    """One tensor-parallel rank of a KDA layer."""

    other_weight_names = (  # As transformers' module names them.
        "conv1d.weight",
        *(
            f"forget_gate.{name}"
            for name in ("f_a_proj.weight", "f_b_proj.weight", "A_log", "dt_bias")
        ),
    )

    def __init__(
        self,
        config: KdaConfig,
        layer_idx: int,
        *,
        projection: ProjectionConfig | None = None,
        tp_size: int = 1,
        tp_rank: int = 0,
        dtype: torch.dtype = torch.bfloat16,
        device: torch.device | str | None = None,
    ) -> None:
        heads, size = local_count("num_heads", config.num_heads, tp_size, tp_rank), config.head_dim
        super().__init__(
            layer_idx,
            config.hidden_size,
            StateShape(heads, heads, size, size, config.conv_width),
            gate_channels=heads * size,
            lower_bound=config.gate_lower_bound,
            norm_eps=config.rms_norm_eps,
            gate_activation="sigmoid",
            dtype=dtype,
            device=device,
        )
        self.config = config
        self._rank = (tp_size, tp_rank)
        self.projections = KdaProjections(
            projection or ProjectionConfig(),
            config.hidden_size,
            heads,
            size,
            config.full_rank_output_gate,
            dtype,
            device,
        )

    def project(self, hidden_states: torch.Tensor) -> Projected:
        return self.projections(hidden_states)

    def weight_names(self) -> list[str]:
        projections = [f"{module}.weight" for module in self.projections.module_names()]
        return [*projections, *_CONVOLUTIONS, "A_log", "dt_bias", "o_norm.weight", "o_proj.weight"]

    def _load(self, name: str, tensor: torch.Tensor) -> None:
        name = name.removeprefix("forget_gate.")
        if name == "conv1d.weight":
            load_sections(name, self.conv_weight.unsqueeze(1).chunk(3), tensor, *self._rank)
        elif name in _CONVOLUTIONS:
            section = self.conv_weight.chunk(3)[_CONVOLUTIONS.index(name)]
            load_shard(name, section.unsqueeze(1), tensor, 0, *self._rank)
        elif name == "A_log":
            load_shard(name, self.A_log, _per_head(tensor, self.config.num_heads), 0, *self._rank)
        elif name == "dt_bias":
            load_shard(name, self.dt_bias, tensor, 0, *self._rank)
        elif name == "o_norm.weight":
            load_shard(name, self.norm_weight, tensor)
        elif name == "o_proj.weight":
            load_shard(name, self.out_weight, tensor, 1, *self._rank)
        else:
            self.projections.load(name.removesuffix(".weight"), tensor, *self._rank)


def _per_head(A_log: torch.Tensor, heads: int) -> torch.Tensor:
    """Return `[H]` from Kimi Linear's `[1, 1, H, 1]`, or from K3's H values followed by zeros."""
    check_unquantized("A_log", A_log)  # Before its padding is read.
    if A_log.shape == (1, 1, heads, 1):
        return A_log.flatten()
    if A_log.dim() != 1 or len(A_log) < heads:
        raise ValueError(
            f"A_log must have shape [1, 1, {heads}, 1], or be {heads} values and then zeros; "
            f"got shape {list(A_log.shape)}"
        )
    if extra := A_log[heads:].nonzero().flatten().tolist():
        raise ValueError(
            f"A_log must hold one value for each of {heads} heads and then zeros, "
            f"but entry {heads + extra[0]} is {A_log[heads + extra[0]].item():g}"
        )
    return A_log[:heads]
