"""The checked arguments of `routed_experts`."""

from typing import NamedTuple

import torch

from trtllm_kimi.ops.experts.weights import Mxfp4Experts


class ExpertsCall(NamedTuple):
    x: torch.Tensor
    experts: Mxfp4Experts
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor
    expert_map: torch.Tensor | None
    activation: str
    situ_beta: float
    situ_linear_beta: float
    fp8_activations: bool
    out: torch.Tensor

    def local_ids(self) -> torch.Tensor:
        """Return int64 `[T, k]`: each pair's expert, or the number of experts if it has none."""
        ids, count = self.expert_ids.long(), self.experts.num_experts
        if self.expert_map is not None:
            inside = ids.clamp(0, len(self.expert_map) - 1)
            ids = torch.where(inside == ids, self.expert_map[inside].long(), count)
        return torch.where((ids >= 0) & (ids < count), ids, count)

    def expected_pairs(self) -> float:
        """Return how many pairs are this rank's if the router is even and no id is padding."""
        count = self.experts.num_experts
        everyone = count if self.expert_map is None else max(len(self.expert_map), count)
        return self.expert_ids.numel() * count / everyone
