"""The dense feed-forward network and the mixture of experts. Attributes have checkpoint names."""

import torch
from torch import nn

from trtllm_kimi.model.activation import activation
from trtllm_kimi.model.config import ModelConfig
from trtllm_kimi.model.experts import QuantizedExperts, UnquantizedExperts
from trtllm_kimi.model.layers import Linear, empty_parameter


class GatedMlp(nn.Module):
    """`down(act(gate(x), up(x)))`."""

    def __init__(
        self, config: ModelConfig, inner: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.gate_proj = Linear(config.hidden_size, inner, device, dtype)
        self.up_proj = Linear(config.hidden_size, inner, device, dtype)
        self.down_proj = Linear(inner, config.hidden_size, device, dtype)
        self._activation = activation(config)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.down_proj(self._activation(self.gate_proj(x), self.up_proj(x)))


class Router(nn.Module):
    """Sigmoid routing in fp32. The bias takes part in the choice, but not in the weights."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        super().__init__()
        experts = config.num_experts
        self.weight = empty_parameter((experts, config.hidden_size), device, torch.float32)
        self.e_score_correction_bias = empty_parameter((experts,), device, torch.float32)
        self._config = config

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the chosen experts and their weights, both `[T, k]`."""
        scores = nn.functional.linear(x.float(), self.weight).sigmoid_()
        biased = scores + self.e_score_correction_bias
        chosen = biased.topk(self._config.num_experts_per_token, sorted=False).indices
        weights = scores.gather(1, chosen)
        if self._config.moe_renormalize:
            weights /= weights.sum(1, keepdim=True) + 1e-20
        return chosen, weights * self._config.routed_scaling_factor


class SparseMoe(nn.Module):
    """Routed experts beside shared ones. K3's routed experts work in a narrower latent space."""

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.gate = Router(config, device)
        self.experts = (
            QuantizedExperts(config, device)
            if config.has_mxfp4_experts
            else UnquantizedExperts(config, device, dtype)
        )
        shared_width = config.moe_intermediate_size * config.num_shared_experts
        self.shared_experts = GatedMlp(config, shared_width, device, dtype)

        self.routed_expert_down_proj: nn.Module = nn.Identity()
        self.routed_expert_norm: nn.Module = nn.Identity()
        self.routed_expert_up_proj: nn.Module = nn.Identity()
        if latent := config.routed_expert_hidden_size:
            self.routed_expert_down_proj = Linear(config.hidden_size, latent, device, dtype)
            self.routed_expert_up_proj = Linear(latent, config.hidden_size, device, dtype)
            if config.latent_moe_use_norm:
                eps = config.rms_norm_eps
                self.routed_expert_norm = nn.RMSNorm(latent, eps, device=device, dtype=dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        routed = self.experts(self.routed_expert_down_proj(x), *self.gate(x))
        return self.routed_expert_up_proj(self.routed_expert_norm(routed)) + self.shared_experts(x)
