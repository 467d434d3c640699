"""K3's experts on `routed_experts`. Routing, shared experts and communication stay vLLM's."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe.config import mxfp4_w4a16_moe_quant_config
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.layers.fused_moe.modular_kernel import (
    FusedMoEActivationFormat,
    FusedMoEExpertsModular,
)
from vllm.model_executor.layers.fused_moe.oracle.base import make_moe_kernel
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4MoeBackend, Mxfp4MoEMethod

from trtllm_kimi.hosts.settings import Settings
from trtllm_kimi.hosts.vllm.support import VLLM
from trtllm_kimi.hosts.warmup import warm_experts
from trtllm_kimi.ops import Mxfp4Experts, routed_experts

# The parameters that take the packed tensors, in the order of `Mxfp4Experts`. As parameters they
# are reloaded with the others.
_PARAMETERS = ("w13_weight", "w13_weight_scale", "w2_weight", "w2_weight_scale")
_MOST_WARM_TOKENS = 32768  # Longer calls need no other build.


class Experts(RoutedExperts):
    """The layer that owns the weights."""

    def _get_quant_method(self, prefix: str, quant_config: Any, moe_config: Any) -> "Method":
        return Method(moe_config)


class Method(Mxfp4MoEMethod):
    """Loads the checkpoint as vLLM does, then swaps each layer for its packed form."""

    supports_pre_processed_weights = False

    def __init__(self, moe: Any) -> None:
        super().__init__(moe)
        self.mxfp4_backend, self.experts_cls = Mxfp4MoeBackend.NONE, Kernel

    def maybe_roundup_sizes(self, *args: Any, **kwargs: Any) -> tuple[int, int]:
        return FusedMoEMethodBase.maybe_roundup_sizes(self, *args, **kwargs)

    def get_fused_moe_quant_config(self, layer: Any) -> Any:
        return mxfp4_w4a16_moe_quant_config(layer.w13_weight_scale, layer.w2_weight_scale)

    def process_weights_after_loading(self, layer: Any) -> None:
        (w1, w3), (s1, s3) = layer.w13_weight.chunk(2, 1), layer.w13_weight_scale.chunk(2, 1)
        packed = Mxfp4Experts.pack(w1, s1, w3, s3, layer.w2_weight, layer.w2_weight_scale)
        # vLLM's `replace_parameter` would keep the scales' storage, a sixteenth of the weights.
        for name, tensor in zip(_PARAMETERS, packed, strict=False):
            getattr(layer, name).data = tensor
        self.moe_quant_config = self.get_fused_moe_quant_config(layer)
        tables = layer._expert_routing_tables()
        self.moe_kernel = make_moe_kernel(self.moe_quant_config, self.moe, Kernel, tables)
        self._warm_up(packed, layer.expert_map)

    def _warm_up(self, packed: Mxfp4Experts, expert_map: torch.Tensor | None) -> None:
        """Now, since in vLLM's memory profile the self-check would count against the cache."""
        moe, routes = self.moe, torch.empty(1, self.moe.experts_per_token, device=packed.device)
        x = routes.new_empty(1, packed.hidden_size, dtype=moe.in_dtype)
        ids = routes.to(self.topk_indices_dtype or torch.int32)
        tokens = min(moe.max_num_tokens * moe.dp_size, _MOST_WARM_TOKENS)
        options = self.moe_kernel.fused_experts.options | {"expert_map": expert_map}
        warm_experts(VLLM, x, packed, ids, routes.float(), tokens, **options)


class Kernel(FusedMoEExpertsModular):
    """The step of vLLM's modular kernel between dispatch and combine."""

    def __init__(self, moe_config: Any, quant_config: Any) -> None:
        super().__init__(moe_config, quant_config)
        self.options: dict[str, Any] = {
            "activation": moe_config.activation.value,
            "fp8_activations": Settings.from_environment().experts_fp8,
        }
        if self.options["activation"] == "situ":
            self.options["situ_beta"] = moe_config.activation_situ_beta
            self.options["situ_linear_beta"] = moe_config.activation_situ_linear_beta

    @staticmethod
    def activation_format() -> Any:
        return FusedMoEActivationFormat.Standard

    def _supports_anything(*args: Any) -> bool:
        """vLLM's selector never sees this class: `support.experts_refusal` has decided."""
        return True

    _supports_current_device = _supports_no_act_and_mul = _supports_quant_scheme = (
        _supports_anything
    )
    _supports_activation = _supports_parallel_config = _supports_anything

    def finalize_weight_and_reduce_impl(self) -> Any:
        return TopKWeightAndReduceNoOP()

    def moe_problem_size(
        self, a1: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, topk_ids: torch.Tensor
    ) -> tuple[int, int, int, int, int]:
        width = 2 * self.moe_config.intermediate_size_per_partition
        return w1.shape[0], a1.shape[0], width, a1.shape[1], topk_ids.shape[1]

    def workspace_shapes(
        self, M: int, N: int, K: int, *args: Any, **kwargs: Any
    ) -> tuple[tuple[int, ...], ...]:
        """The op allocates its own scratch, so only the output has a size."""
        return (0,), (0,), (M, K)

    def apply(
        self,
        output: torch.Tensor,
        hidden_states: torch.Tensor,
        w1: torch.Tensor,
        w2: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        activation: Any,
        global_num_experts: int,
        expert_map: torch.Tensor | None,
        a1q_scale: torch.Tensor | None,
        a2_scale: torch.Tensor | None,
        workspace13: torch.Tensor,
        workspace2: torch.Tensor,
        expert_tokens_meta: Any,
        apply_router_weight_on_input: bool,
    ) -> None:
        moe = self.moe_config
        sizes = moe.hidden_dim, moe.intermediate_size_per_partition
        packed = Mxfp4Experts(w1, self.w1_scale, w2, self.w2_scale, *sizes)
        routed_experts(
            hidden_states,
            packed,
            topk_ids,
            topk_weights,
            expert_map=expert_map,
            out=output,
            **self.options,
        )
