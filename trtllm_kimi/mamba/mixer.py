"""What the KDA and GDN layers share: everything after their input projections."""

import abc
import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from trtllm_kimi.mamba.cache import MambaLayerCache, StateShape
from trtllm_kimi.mamba.metadata import Mamba2Metadata
from trtllm_kimi.mamba.step import Step
from trtllm_kimi.ops.delta_rule.prefill import kda_prefill
from trtllm_kimi.ops.delta_rule.step import kda_decode, kda_verify
from trtllm_kimi.ops.runtime.checks import check_tensor

# Merged projections are padded to this many rows, so that every token starts a cache line.
PITCH_MULTIPLE = 64


class Projected(NamedTuple):
    """A layer's raw projections: views into one or more GEMM results."""

    qkv: torch.Tensor  # [T, C]
    g: torch.Tensor  # [T, H, K], or [T, H] for GDN
    beta: torch.Tensor  # [T, H]
    output_gate: torch.Tensor  # [T, H, V]


def zero_parameter(
    shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | str | None
) -> nn.Parameter:
    """Make a weight for loading into. Its padding, if any, stays zero."""
    return nn.Parameter(torch.zeros(shape, dtype=dtype, device=device), requires_grad=False)


class DeltaRuleMixer(nn.Module, abc.ABC):
    """Convolution, gated delta rule, gated norm and output projection, on one rank's heads."""

    # What other checkpoints hold in place of some of `weight_names()`.
    other_weight_names: tuple[str, ...] = ()

    def __init__(
        self,
        layer_idx: int,
        hidden_size: int,
        state_shape: StateShape,
        *,
        gate_channels: int,
        lower_bound: float | None,
        norm_eps: float,
        gate_activation: str,
        dtype: torch.dtype,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        if hidden_size < 1 or not 0 < norm_eps < math.inf:
            raise ValueError(
                f"hidden_size and rms_norm_eps must be positive, got {hidden_size} and {norm_eps}"
            )
        if lower_bound is not None and not -math.inf < lower_bound <= 0:
            raise ValueError(f"gate_lower_bound must be finite and at most 0, got {lower_bound}")
        self.layer_idx = layer_idx
        self.state_shape = state_shape
        self._lower_bound, self._norm_eps = lower_bound, norm_eps
        self._gate_activation = gate_activation
        precise, sections = torch.promote_types(dtype, torch.float32), state_shape.conv_sections
        self.conv_weight = zero_parameter((sum(sections), state_shape.conv_width), precise, device)
        self.A_log = zero_parameter((state_shape.num_heads,), precise, device)
        self.dt_bias = zero_parameter((gate_channels,), precise, device)
        self.norm_weight = zero_parameter((state_shape.value_dim,), precise, device)
        self.out_weight = zero_parameter((hidden_size, sections[2]), dtype, device)

    @abc.abstractmethod
    def weight_names(self) -> list[str]:
        """Return the names of the layer's tensors in a checkpoint."""

    def load_weight(self, name: str, tensor: torch.Tensor) -> None:
        """Check a whole checkpoint tensor and copy this rank's share into place."""
        if name not in self.weight_names() and name not in self.other_weight_names:
            raise ValueError(f"{name} is not among the layer's tensors, {self.weight_names()}")
        with torch.no_grad():
            self._load(name, tensor)

    @abc.abstractmethod
    def _load(self, name: str, tensor: torch.Tensor) -> None: ...

    @abc.abstractmethod
    def project(self, hidden_states: torch.Tensor) -> Projected:
        """Run the input projections on `[T, hidden_size]`."""

    @torch.no_grad()
    def forward(self, hidden_states: torch.Tensor, attn_metadata: Step) -> torch.Tensor:
        """Map a step's tokens `[T, hidden_size]` to this rank's partial sum of the same shape."""
        weight = self.out_weight
        shape = (attn_metadata.num_tokens, weight.shape[0])
        check_tensor("hidden_states", hidden_states, shape, (weight.dtype,), weight.device)
        return F.linear(self.mix(self.project(hidden_states), attn_metadata).flatten(1), weight)

    def mix(self, projected: Projected, attn_metadata: Step) -> torch.Tensor:
        """Run everything between the projections, and return the normed heads `[T, H, V]`."""
        cache = attn_metadata.kv_cache_manager.mamba_layer_cache(self.layer_idx)
        metadata: Mamba2Metadata = attn_metadata.mamba_metadata
        out = projected.output_gate.new_empty(projected.output_gate.shape)
        slots = metadata.state_indices
        if attn_metadata.num_generations == 0:
            self._run_contexts(projected, cache, metadata, slots, out)
        elif attn_metadata.num_contexts == 0:
            self._run_generations(projected, cache, metadata, slots, out)
        else:
            tokens, rows = attn_metadata.num_ctx_tokens, attn_metadata.num_contexts
            contexts = Projected._make(x[:tokens] for x in projected)
            generations = Projected._make(x[tokens:] for x in projected)
            self._run_contexts(contexts, cache, metadata, slots[:rows], out[:tokens])
            self._run_generations(generations, cache, metadata, slots[rows:], out[tokens:])
        return out

    def _run_contexts(
        self,
        projected: Projected,
        cache: MambaLayerCache,
        metadata: Mamba2Metadata,
        slots: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        assert metadata.query_start_loc is not None
        kda_prefill(
            *self._split_heads(projected.qkv),
            projected.g,
            projected.beta,
            **self._keywords(projected, cache, slots, out),
            cu_seqlens=metadata.query_start_loc,
            has_initial_states=metadata.has_initial_states if metadata.use_initial_states else None,
            initial_state_indices=metadata.initial_state_indices,
            snapshot_positions=metadata.snapshot_positions,
            snapshot_indices=metadata.snapshot_indices,
            plan=metadata.prefill_plan,
        )

    def _run_generations(
        self,
        projected: Projected,
        cache: MambaLayerCache,
        metadata: Mamba2Metadata,
        slots: torch.Tensor,
        out: torch.Tensor,
    ) -> None:
        inputs = (*self._split_heads(projected.qkv), projected.g, projected.beta)
        keywords = self._keywords(projected, cache, slots, out)
        accepted = metadata.num_accepted
        if accepted is None or cache.records is None:
            kda_decode(*inputs, **keywords)
        else:
            kda_verify(*inputs, records=cache.records, num_accepted=accepted, **keywords)

    def _keywords(
        self, projected: Projected, cache: MambaLayerCache, slots: torch.Tensor, out: torch.Tensor
    ) -> dict[str, Any]:
        """Return what prefill, decode and verify all take."""
        return {
            "state_pool": cache.temporal,
            "state_indices": slots,
            "A_log": self.A_log,
            "dt_bias": self.dt_bias,
            "lower_bound": self._lower_bound,
            "conv_weight": self.conv_weight,
            "conv_pool": cache.conv,
            "output_gate": projected.output_gate,
            "norm_weight": self.norm_weight,
            "norm_eps": self._norm_eps,
            "gate_activation": self._gate_activation,
            "out": out,
        }

    def _split_heads(self, qkv: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        shape, tokens = self.state_shape, qkv.shape[0]
        q, k, v = qkv.split_with_sizes(shape.conv_sections, 1)
        keys = (tokens, shape.num_key_heads, shape.key_dim)
        return q.view(keys), k.view(keys), v.view(tokens, shape.num_heads, shape.value_dim)
