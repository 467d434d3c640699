"""The input projections of a KDA layer, and the strategies for running them."""

import functools
from dataclasses import dataclass
from typing import Literal, get_args

import torch
import torch.nn.functional as F
from torch import nn

from trtllm_kimi.mamba.mixer import PITCH_MULTIPLE, Projected, zero_parameter
from trtllm_kimi.ops.fp8_linear import fp8_linear, fp8_refusal, quantize_rows
from trtllm_kimi.sharding import load_shard

Strategy = Literal["merged_low_rank", "composed"]
_QKV = ("q_proj", "k_proj", "v_proj")
_REPLICATED = ("f_a_proj", "g_a_proj")


@dataclass(frozen=True)
class ProjectionConfig:
    """How a KDA layer runs its input projections. Every choice reads the same checkpoint.

    Attributes:
        strategy: "merged_low_rank" packs `f_a_proj` with the other weights and applies `f_b_proj`
            afterwards, which rounds as the checkpoint's own code does. "composed" packs
            `f_b_proj @ f_a_proj`, formed in float32 at load: one GEMM fewer, but a larger one.
        overlap: Run the gates' GEMMs on a second CUDA stream, beside that of q, k and v.
        fp8_qkv: Quantize the q, k and v weights to E4M3 at load, and their input at each step.
    """

    strategy: Strategy = "merged_low_rank"
    overlap: bool = False
    fp8_qkv: bool = False

    def __post_init__(self) -> None:
        if self.strategy not in get_args(Strategy):
            raise ValueError(f"strategy must be in {get_args(Strategy)}, got {self.strategy!r}")


class KdaProjections(nn.Module):
    """One rank's q, k, v, decay, beta and output-gate projections.

    Everything that reads the hidden state is a run of rows in `weight`: q, k and v (unless they
    are FP8), the output gate or its first factor, the decay or its first factor, beta, padding.
    """

    def __init__(
        self,
        config: ProjectionConfig,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        full_rank_output_gate: bool,
        dtype: torch.dtype,
        device: torch.device | str | None,
    ) -> None:
        super().__init__()
        if config.fp8_qkv and (hidden_size % 16 or head_dim % 16):
            raise ValueError(
                f"fp8_qkv needs hidden_size ({hidden_size}) and head_dim ({head_dim}) "
                "to be multiples of 16"
            )
        if config.fp8_qkv and (reason := fp8_refusal(torch.device(device or "cpu"))):
            raise ValueError(f"fp8_qkv cannot run on {device}: {reason}")
        self.config = config
        self._heads = (num_heads, head_dim)
        self._composed = composed = config.strategy == "composed"
        self._full_rank = full_rank_output_gate
        width = num_heads * head_dim
        gates = (width if self._full_rank else head_dim, width if composed else head_dim, num_heads)
        self._gate_rows = (*gates, -sum(gates) % PITCH_MULTIPLE)
        self._qkv_rows = 0 if config.fp8_qkv else 3 * width

        parameter = functools.partial(zero_parameter, dtype=dtype, device=device)
        self.weight = parameter((self._qkv_rows + sum(self._gate_rows), hidden_size))
        self.f_b_weight = parameter((width, head_dim))
        if composed:
            self.f_a_weight = parameter((head_dim, hidden_size))
        if not full_rank_output_gate:
            self.g_b_weight = parameter((width, head_dim))
        if config.fp8_qkv:
            self.qkv_weight = parameter((3 * width, hidden_size), dtype=torch.float8_e4m3fn)
            self.qkv_scales = parameter((3 * width,), dtype=torch.float32)

    def module_names(self) -> list[str]:
        """Return the checkpoint's linear modules that this one stands for."""
        output_gate = ["g_proj"] if self._full_rank else ["g_a_proj", "g_b_proj"]
        return [*_QKV, "f_a_proj", "f_b_proj", "b_proj", *output_gate]

    def load(self, module: str, tensor: torch.Tensor, tp_size: int, tp_rank: int) -> None:
        """Copy in a rank's share of a module's weight; rebuild in place what derives from it."""
        axis = None if module in _REPLICATED else 0
        target = self._target(module)
        load_shard(f"{module}.weight", target, tensor, axis, tp_size, tp_rank)
        if self.config.fp8_qkv and module in _QKV:
            values, scales = quantize_rows(target)
            self.qkv_weight.chunk(3)[_QKV.index(module)].copy_(values)
            self.qkv_scales.chunk(3)[_QKV.index(module)].copy_(scales)
        elif self._composed and module in ("f_a_proj", "f_b_proj"):
            precise = torch.promote_types(target.dtype, torch.float32)
            self._gate_weights()[1].copy_(self.f_b_weight.to(precise) @ self.f_a_weight.to(precise))

    def _gate_weights(self) -> tuple[torch.Tensor, ...]:
        return self.weight[self._qkv_rows :].split(self._gate_rows)

    def _target(self, module: str) -> torch.Tensor:
        if module in _QKV and self.config.fp8_qkv:
            return self.weight.new_empty(len(self.qkv_weight) // 3, self.weight.shape[1])
        if module in _QKV:
            return self.weight[: self._qkv_rows].chunk(3)[_QKV.index(module)]
        if module == "g_b_proj":
            return self.g_b_weight
        output_gate, decay, beta, _ = self._gate_weights()
        f_a = self.f_a_weight if self._composed else decay
        targets = {"f_a_proj": f_a, "f_b_proj": self.f_b_weight, "b_proj": beta}
        return targets.get(module, output_gate)

    def forward(self, x: torch.Tensor) -> Projected:
        """Project `[T, hidden_size]`."""
        if self.config.overlap and x.is_cuda:
            return self._overlapped(x)
        if self.config.fp8_qkv:
            return Projected(self._qkv(x), *self._finish_gates(F.linear(x, self.weight)))
        merged = F.linear(x, self.weight)
        gates = self._finish_gates(merged[:, self._qkv_rows :])
        return Projected(merged[:, : self._qkv_rows], *gates)

    def _overlapped(self, x: torch.Tensor) -> Projected:
        # No tensor needs `record_stream`. `x` is held until the join. The gates are allocated on
        # the side stream, which takes memory again only after waiting for the main one, and so
        # for their last reader.
        main = torch.cuda.current_stream(x.device)
        side = _side_stream(main)
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                gates = self._finish_gates(F.linear(x, self.weight[self._qkv_rows :]))
            return Projected(self._qkv(x), *gates)
        finally:
            main.wait_stream(side)

    def _qkv(self, x: torch.Tensor) -> torch.Tensor:
        if self.config.fp8_qkv:
            return fp8_linear(x.contiguous(), self.qkv_weight, self.qkv_scales)
        return F.linear(x, self.weight[: self._qkv_rows])

    def _finish_gates(
        self, packed: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Split the packed gates and apply any second factors; return decay, beta, output gate."""
        output_gate, decay, beta, _ = packed.split_with_sizes(self._gate_rows, 1)
        if not self._composed:
            decay = F.linear(decay, self.f_b_weight)
        if not self._full_rank:
            output_gate = F.linear(output_gate, self.g_b_weight)
        heads = (packed.shape[0], *self._heads)
        return decay.view(heads), beta, output_gate.view(heads)


@functools.cache
def _side_stream(main: torch.cuda.Stream) -> torch.cuda.Stream:
    """Return the stream that all layers fork from `main`, and from no other."""
    return torch.cuda.Stream(main.device)
