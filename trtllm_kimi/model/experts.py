"""A layer's routed experts. Nothing is read back to the host, so graphs can capture them."""

import abc
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from trtllm_kimi.model.activation import activation
from trtllm_kimi.model.config import MXFP4_GROUP, ModelConfig
from trtllm_kimi.model.grouped_products import apply_by_expert
from trtllm_kimi.model.layers import empty_parameter
from trtllm_kimi.ops import Mxfp4Experts, routed_experts


class RoutedExperts(nn.Module, abc.ABC):
    """Every expert's gate (`w1`), up (`w3`) and down (`w2`) projection."""

    def __init__(
        self,
        config: ModelConfig,
        columns_an_item: dict[str, int],
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        hidden, inner = config.expert_hidden_size, config.moe_intermediate_size
        shapes = {"w1": (inner, hidden), "w3": (inner, hidden), "w2": (hidden, inner)}
        self.stacked = nn.ParameterDict()
        for matrix, (rows, columns) in shapes.items():
            for suffix, count in columns_an_item.items():
                shape = (config.num_experts, rows, columns // count)
                self.stacked[f"{matrix}_{suffix}"] = empty_parameter(shape, device, dtype)

    def checkpoint_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each expert's tensors under their checkpoint names, as views."""
        for name, stacked in self.stacked.items():
            for expert, tensor in enumerate(stacked.unbind()):
                yield f"{expert}.{name.replace('_', '.', 1)}", tensor

    def finish_loading(self) -> None:
        """Bring the loaded tensors into the form that `forward` needs."""

    @abc.abstractmethod
    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """Sum the outputs of the experts `chosen [T, k]` on `x [T, L]`, times `weights [T, k]`."""


class QuantizedExperts(RoutedExperts):
    """MXFP4 experts, which stay 4-bit in memory."""

    def __init__(self, config: ModelConfig, device: torch.device) -> None:
        columns_a_byte = {"weight_packed": 2, "weight_scale": MXFP4_GROUP}
        super().__init__(config, columns_a_byte, device, torch.uint8)
        self._options: dict[str, Any] = {"activation": config.hidden_act}
        if config.hidden_act == "situ":
            self._options["situ_beta"] = config.activation_situ_beta
            self._options["situ_linear_beta"] = config.activation_situ_linear_beta

    def finish_loading(self) -> None:
        self._packed = Mxfp4Experts.pack(*self.stacked.values())
        self.stacked.clear()

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return routed_experts(x, self._packed, chosen, weights, **self._options)


class UnquantizedExperts(RoutedExperts):
    """Experts in the model's dtype, on PyTorch's products."""

    def __init__(self, config: ModelConfig, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(config, {"weight": 1}, device, dtype)
        self._activation = activation(config)

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        outputs = apply_by_expert(x, chosen, tuple(self.stacked.values()), self._activation)
        return (outputs * weights[..., None]).sum(1).to(x.dtype)
