"""The checked arguments of one prefill, as every tier takes them."""

from typing import NamedTuple

import torch

from trtllm_kimi.ops.delta_rule.inputs import KdaInputs
from trtllm_kimi.ops.delta_rule.prefill.plan import KdaPrefillPlan


class PrefillCall(NamedTuple):
    """See `kda_prefill` for the meanings. Index tensors are contiguous, int32 or int64."""

    inputs: KdaInputs
    out: torch.Tensor  # [T, H, V], dense rows at any pitch
    state_pool: torch.Tensor  # [slots, H, V, K], dense rows at any pitch
    conv_weight: torch.Tensor | None  # [C, W]
    conv_pool: torch.Tensor | None  # [slots, C, W - 1], any strides; None exactly with the weight
    output_gate: torch.Tensor | None  # [T, H, V], dense rows at any pitch
    norm_weight: torch.Tensor | None  # [V]; None exactly when the gate is
    norm_eps: float
    gate_activation: str
    state_indices: torch.Tensor  # [N]
    cu_seqlens: torch.Tensor  # [N + 1]
    has_initial_states: torch.Tensor | None  # bool [N]; None when all rows are fresh
    initial_state_indices: torch.Tensor | None  # [N]; None when rows resume from their own slots
    snapshot_positions: torch.Tensor | None  # [N, S]
    snapshot_indices: torch.Tensor | None  # [N, S]; None exactly when the positions are
    plan: KdaPrefillPlan | None
