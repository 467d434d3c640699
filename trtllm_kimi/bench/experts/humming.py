"""Humming, in the layer that vLLM builds for K3 and through the call that vLLM makes."""

import atexit
import functools
import math
import os
from typing import Any
from unittest import mock

import torch

from trtllm_kimi.bench.experts.problem import BETA, LINEAR_BETA, Layer, Step

_FP8_ACTIVATIONS = {"VLLM_HUMMING_INPUT_QUANT_CONFIG": '{"dtype": "float8e4m3"}'}


class Humming:
    """Raises `ImportError` without vLLM 0.35 and what it needs to run."""

    def __init__(self, layer: Layer, checkpoint: list[torch.Tensor], *, fp8: bool = False) -> None:
        from vllm.config import VllmConfig, set_current_vllm_config
        from vllm.model_executor.layers.fused_moe.layer import FusedMoEFactory
        from vllm.model_executor.layers.quantization.mxfp4 import Mxfp4Config

        self._config = config = VllmConfig()
        config.parallel_config.enable_expert_parallel = layer.ranks > 1
        config.kernel_config.moe_backend = "humming"
        config.scheduler_config.max_num_batched_tokens = 32768
        device = checkpoint[0].device
        environment = mock.patch.dict(os.environ, _FP8_ACTIVATIONS if fp8 else {})
        with set_current_vllm_config(config), environment:
            _start_one_rank(device)
            with device:
                self._layer: Any = FusedMoEFactory(
                    num_experts=layer.experts * layer.ranks,
                    top_k=layer.top_k,
                    hidden_size=layer.hidden,
                    intermediate_size=max(layer.width, 256),  # as vLLM's K3 pads it
                    params_dtype=torch.bfloat16,
                    quant_config=Mxfp4Config(),
                    tp_size=layer.ranks,
                    prefix="model.layers.0.experts",
                    activation="situ",
                    activation_situ_beta=BETA,
                    activation_situ_linear_beta=LINEAR_BETA,
                ).routed_experts
            ours = self._layer
            (w1, w3), (s1, s3) = ours.w13_weight.chunk(2, 1), ours.w13_weight_scale.chunk(2, 1)
            targets = w1, s1, w3, s3, ours.w2_weight, ours.w2_weight_scale
            for index, (target, source) in enumerate(zip(targets, checkpoint, strict=True)):
                target.data.fill_(int(source.amin()) if index % 2 else 0)
                target.data[:, : source.shape[1], : source.shape[2]] = source
            ours.quant_method.process_weights_after_loading(ours)

    def __call__(self, step: Step) -> torch.Tensor:
        from vllm.forward_context import set_forward_context

        layer = self._layer
        with set_forward_context(None, self._config):
            return layer.quant_method.apply(layer, step.x, step.weights, step.ids, None, None)

    def workspace_bytes(self, step: Step) -> int:
        """Return the size of the two workspaces that vLLM holds for the call."""
        layer, (tokens, top_k) = self._layer, step.ids.shape
        *shapes, _ = layer.quant_method.moe_kernel.fused_experts.workspace_shapes(
            tokens, 0, 0, top_k, layer.global_num_experts, 0, None, layer.activation
        )
        return step.x.itemsize * sum(map(math.prod, shapes))


@functools.cache
def _start_one_rank(device: torch.device) -> None:
    from vllm.distributed import init_distributed_environment, initialize_model_parallel
    from vllm.v1.worker.workspace import init_workspace_manager

    distributed = torch.distributed
    distributed.init_process_group("nccl", store=distributed.HashStore(), rank=0, world_size=1)
    atexit.register(distributed.destroy_process_group)
    init_distributed_environment(1, 0, local_rank=device.index or 0)
    initialize_model_parallel()
    init_workspace_manager(device)
