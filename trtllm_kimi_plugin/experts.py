"""K3's MXFP4 experts on Hopper: loaded into the host's W4A16 layer, and run by our kernel.

The host keeps routing, dispatch, combine and reduction. Without `install`, its CUTLASS kernel runs
on the weights as they are loaded here.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from trtllm_kimi.hosts import warmup
from trtllm_kimi.hosts.interface import HostMismatchError, require_attributes, require_parameters
from trtllm_kimi.hosts.settings import Settings
from trtllm_kimi.ops import Mxfp4Experts, routed_experts
from trtllm_kimi_plugin.host import KIMI_MODELING, TENSORRT_LLM, find, kimi_modeling, mix_in

_CONTRACT = "_torch.moe.fused_moe.impl_contract"
_PARAMETERS = ("w3_w1_weight", "fc31_weight_scale", "w2_weight", "fc2_weight_scale")
_LOADED_SLOTS = "_trtllm_kimi_loaded_slots"
_VALUES_PER_BYTE = {"weight_packed": 2, "weight_scale": 32}
_BLOCK = 128  # The host pads both sizes to this, and groups scales by as many inputs.


class Experts:
    """Mixed in ahead of the host's W4A16 backend."""

    activation: Any
    slot_start: int
    moe_max_num_tokens: int
    _options: dict[str, Any]
    _packed: Mxfp4Experts | None = None
    _is_warm = False

    def transform_weights(self) -> None:
        """Move the loaded weights, without their padding, into our layout. A layer at a time."""
        if self._packed is not None:
            return
        tensors = []
        for (matrix, kind), stored in _storage(self).items():
            rows, columns = _shard_shape(self, matrix, kind)
            tensors.append(stored.flatten(2)[:, :rows, :columns])
        self._packed = Mxfp4Experts.pack(*tensors)
        self._options = {
            "situ_beta": self.activation.gate_softcap,
            "situ_linear_beta": self.activation.linear_softcap,
            "fp8_activations": Settings.from_environment().experts_fp8,
        }
        for name in _PARAMETERS:
            parameter = getattr(self, name)
            parameter.data = parameter.data.new_empty(0)

    post_load_weights = transform_weights  # Which of the two the loader calls varies.

    def pre_reload_weights(self) -> None:
        raise NotImplementedError("our experts cannot be reloaded; set TRTLLM_KIMI_EXPERTS=off")

    def run_moe(self, ctx: Any, *, workspace: object = None) -> torch.Tensor:
        """Return this rank's part of each token's weighted sum."""
        if self._packed is None:
            raise RuntimeError("this load format bypasses our experts; set TRTLLM_KIMI_EXPERTS=off")
        # Other ranks' experts and both paddings, -1 and the number of slots, stay out of range.
        ids = ctx.token_selected_experts
        if self.slot_start:
            ids = ids - self.slot_start
        inputs = (ctx.x, self._packed, ids, ctx.token_final_scales)
        if not self._is_warm:
            most = self.moe_max_num_tokens
            self._is_warm = warmup.warm_experts(TENSORRT_LLM, *inputs, most, **self._options)
        return routed_experts(*inputs, **self._options, out=ctx.comm_plan.moe_output)


def _storage(backend: Any) -> dict[tuple[str, str], torch.Tensor]:
    """View the host's parameters as `[E, rows, blocks of inputs, bytes]`, in `pack`'s order."""
    w31, s31, w2, s2 = (getattr(backend, name).data for name in _PARAMETERS)
    w31, w2 = (weight.unflatten(2, (-1, _BLOCK // 2)) for weight in (w31, w2))
    s31, s2 = (scale.unflatten(2, (-1, _BLOCK // 32)).transpose(1, 2) for scale in (s31, s2))
    (w3, w1), (s3, s1) = w31.chunk(2, dim=1), s31.chunk(2, dim=1)
    names = [(matrix, kind) for matrix in ("w1", "w3", "w2") for kind in _VALUES_PER_BYTE]
    return dict(zip(names, (w1, s1, w3, s3, w2, s2), strict=True))


def _shard_shape(backend: Any, matrix: str, kind: str) -> tuple[int, int]:
    inner, outer = backend.intermediate_size // backend.tp_size, backend.unpadded_hidden_size
    rows, inputs = (outer, inner) if matrix == "w2" else (inner, outer)
    return rows, inputs // _VALUES_PER_BYTE[kind]


def _load_expert(
    backend: Any,
    base: str,
    expert: int,
    slot: int,
    get_tensor: Callable[[str], torch.Tensor],
    get_optional_tensor: object = None,
) -> None:
    """Store this rank's shard of one expert. The host calls this from several threads."""
    for (matrix, kind), stored in _storage(backend).items():
        key, split = f"{base}.{expert}.{matrix}.{kind}", int(matrix == "w2")
        shards = get_tensor(key).view(torch.uint8).tensor_split(backend.tp_size, split)
        rows, columns = _shard_shape(backend, matrix, kind)
        if any(shard.shape != (rows, columns) for shard in shards):
            raise ValueError(
                f"{key} does not split into {backend.tp_size} shards of {rows} x {columns} bytes, "
                "each of whole groups of 32 values"
            )
        target = stored[slot]
        padding = (0, target[0].numel() - columns, 0, len(target) - rows)
        padded = F.pad(shards[backend.tp_rank].to(target.device), padding)
        target.copy_(padded.view(target.shape))
    vars(backend).setdefault(_LOADED_SLOTS, set()).add(slot)


def check_loading() -> None:
    """Raise `HostMismatchError` unless `load_as_w4a16` finds the host's table of formats."""
    require_attributes(kimi_modeling(), ("_K3_DEFAULT_ROUTED_QUANT_ALGO", "_K3_EXPERT_CKPT_SPECS"))
    fields = ("kinds", "loader", "loaded_slots_attr", "needs_layer_finalize")
    require_parameters(find(KIMI_MODELING, "_K3ExpertCkptSpec"), fields, ("optional_suffixes",))
    find("quantization.mode", "QuantAlgo.W4A16_MXFP4")


def load_as_w4a16() -> None:
    """Have the host build its SM90 layer for a checkpoint's MXFP4 experts, and fill it."""
    modeling, w4a16 = kimi_modeling(), find("quantization.mode", "QuantAlgo.W4A16_MXFP4")
    modeling._K3_DEFAULT_ROUTED_QUANT_ALGO = w4a16
    modeling._K3_EXPERT_CKPT_SPECS[w4a16] = modeling._K3ExpertCkptSpec(
        kinds=tuple(_VALUES_PER_BYTE),
        loader=_load_expert,
        loaded_slots_attr=_LOADED_SLOTS,
        needs_layer_finalize=False,
    )


def check() -> None:
    """Raise `HostMismatchError` unless the host hands a backend what `Experts` reads."""
    check_loading()
    find(KIMI_MODELING, "KimiK3MoERuntime")
    inputs = ("x", "token_selected_experts", "token_final_scales", "comm_plan")
    require_attributes(find(_CONTRACT, "MoERunContext"), inputs)
    require_attributes(find(_CONTRACT, "MoECommPlan"), ("moe_output",))


def install(model: torch.nn.Module) -> None:
    """Give every MoE layer our kernel, or none of them. Their weights need not exist yet."""
    check()
    layer_class = find(KIMI_MODELING, "KimiK3MoERuntime")
    layers: list[Any] = [module for module in model.modules() if isinstance(module, layer_class)]
    for layer in layers:
        require_attributes(layer, ("expert_ckpt_spec", "routed_experts"))
        if layer.expert_ckpt_spec.loader is not _load_expert:
            raise HostMismatchError("they are not W4A16, which the host builds on Hopper only")
        backend = layer.routed_experts.backend
        require_attributes(backend, ("activation", "slot_start", "moe_max_num_tokens"))
        require_attributes(backend, ("run_moe", "post_load_weights"))
        require_attributes(backend.activation, ("gate_softcap", "linear_softcap"))
        require_parameters(backend.run_moe, ("ctx",), known=("workspace",))
    for layer in layers:
        mix_in(layer.routed_experts.backend, Experts)
