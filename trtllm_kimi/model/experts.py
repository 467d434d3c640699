"""The routed experts: plain PyTorch with static shapes, reading only the chosen experts.

Token-expert pairs are packed into blocks of equal size that each belong to one expert, and a
batched product applies each block's gathered weights. The number of blocks depends on shapes
alone, so nothing is read back to the host and the layer can be captured in a CUDA graph.
"""

from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.nn.functional import embedding

from trtllm_kimi.model.config import MXFP4_GROUP, ModelConfig
from trtllm_kimi.model.layers import empty_parameter

Activation = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_MAX_BLOCK_ROWS = 512
_MAX_GATHERED_WEIGHTS = 1 << 26  # elements of one matrix that are unpacked at a time


class ExpertMatrices(nn.Module):
    """One `[out, in]` matrix an expert, unquantized."""

    def __init__(
        self, experts: int, rows: int, columns: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.weight = empty_parameter((experts, rows, columns), device, dtype)

    def forward(self, experts: torch.Tensor) -> torch.Tensor:
        """Return the matrices `[N, out, in]` of `experts [N]`."""
        return self.weight.index_select(0, experts)


class Mxfp4ExpertMatrices(nn.Module):
    """One `[out, in]` matrix an expert, kept packed.

    A byte of `weight_packed` holds two E2M1 values, the even column in its low nibble. A byte of
    `weight_scale` multiplies 32 columns by 2^(byte - 127).
    """

    byte_values: torch.Tensor
    scale_values: torch.Tensor

    def __init__(
        self, experts: int, rows: int, columns: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.weight_packed, self.weight_scale = (
            empty_parameter((experts, rows, width), device, torch.uint8)
            for width in (columns // 2, columns // MXFP4_GROUP)
        )
        nibbles = [*_E2M1, *(-value for value in _E2M1)]
        pairs = [(low, high) for high in nibbles for low in nibbles]
        scales = [[2.0 ** (byte - 127)] for byte in range(255)] + [[float("nan")]]
        self.register_buffer("byte_values", torch.tensor(pairs, device=device, dtype=dtype))
        self.register_buffer("scale_values", torch.tensor(scales, device=device, dtype=dtype))

    def forward(self, experts: torch.Tensor) -> torch.Tensor:
        """Return the unpacked matrices `[N, out, in]` of `experts [N]`."""
        packed = self.weight_packed.index_select(0, experts).int()
        scales = embedding(self.weight_scale.index_select(0, experts).int(), self.scale_values)
        groups = embedding(packed, self.byte_values).view(*scales.shape[:3], MXFP4_GROUP)
        return groups.mul_(scales).flatten(2)


class RoutedExperts(nn.Module):
    """Every expert's gate (`w1`), up (`w3`) and down (`w2`) projection."""

    def __init__(
        self, config: ModelConfig, activation: Activation, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__()
        matrices = Mxfp4ExpertMatrices if config.has_mxfp4_experts else ExpertMatrices
        hidden, inner = config.expert_hidden_size, config.moe_intermediate_size
        self.num_experts = config.num_experts
        self.w1 = matrices(self.num_experts, inner, hidden, device, dtype)
        self.w3 = matrices(self.num_experts, inner, hidden, device, dtype)
        self.w2 = matrices(self.num_experts, hidden, inner, device, dtype)
        self._activation = activation
        self._blocks_at_once = max(1, _MAX_GATHERED_WEIGHTS // (hidden * inner))

    def checkpoint_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each expert's tensors under their checkpoint names, as views."""
        for name, stacked in self.named_parameters():
            for expert, tensor in enumerate(stacked.unbind()):
                yield f"{expert}.{name}", tensor

    def forward(self, x: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """Return the outputs `[T, k, L]` of the experts `chosen [T, k]` on `x [T, L]`."""
        tokens, top_k = chosen.shape
        pairs = x.repeat_interleave(top_k, dim=0)
        block_rows = min(tokens * top_k // self.num_experts, _MAX_BLOCK_ROWS)
        if block_rows <= 1:
            return self._apply_blocks(pairs[:, None], chosen.flatten()).view(tokens, top_k, -1)

        rows, block_experts = _pack(chosen.flatten(), self.num_experts, block_rows)
        blocks = x.new_zeros(len(block_experts), block_rows, x.shape[1])
        blocks.flatten(0, 1)[rows] = pairs
        return self._apply_blocks(blocks, block_experts).flatten(0, 1)[rows.view_as(chosen)]

    def _apply_blocks(self, blocks: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        """Run `blocks [N, rows, L]` through `experts [N]`."""
        out = torch.empty_like(blocks)
        for start in range(0, len(blocks), self._blocks_at_once):
            part = slice(start, start + self._blocks_at_once)
            x, ids = blocks[part], experts[part]
            inner = self._activation(x @ self.w1(ids).mT, x @ self.w3(ids).mT)
            torch.bmm(inner, self.w2(ids).mT, out=out[part])
        return out


def _pack(
    experts: torch.Tensor, num_experts: int, block_rows: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Give each pair a row in a block of its expert. Return the rows and each block's expert."""
    pairs, device = len(experts), experts.device
    ordered, order = experts.sort(stable=True)
    first_pairs = torch.searchsorted(ordered, torch.arange(num_experts + 1, device=device))
    block_counts = (first_pairs.diff() + block_rows - 1) // block_rows
    block_ends = block_counts.cumsum(0)

    shifts = (block_ends - block_counts) * block_rows - first_pairs[:-1]
    rows = torch.empty_like(order)
    rows[order] = torch.arange(pairs, device=device) + shifts[ordered]

    most_blocks = (pairs + num_experts * (block_rows - 1)) // block_rows
    owners = torch.searchsorted(block_ends, torch.arange(most_blocks, device=device), right=True)
    # Spare blocks hold zeros, and borrow an expert that is read anyway.
    return rows, torch.minimum(owners, ordered[-1])
