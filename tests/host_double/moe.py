"""K3's routed experts in the host: its table of formats, the SM90 backend and the loader.

Upstream, at 00458fc2 unless marked: `modeling_kimi_linear.py`, `configurable_moe.py`,
`moe_scheduler.py` and `impl_base.py`.
"""

import enum
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from tests.host_double.modeling import modeling

QuantAlgo = enum.Enum("QuantAlgo", "W4A8_MXFP4_MXFP8 W4A16_MXFP4 NVFP4 FP8_BLOCK_SCALES FP8")


class _K3ExpertCkptSpec(NamedTuple):
    kinds: tuple[str, ...]
    loader: Any
    loaded_slots_attr: str
    needs_layer_finalize: bool
    optional_suffixes: tuple[str, ...] = ()


@dataclass(frozen=True)
class MoECommPlan:
    moe_output: Any  # Under all-to-all, the buffer from which `combine` reads.


@dataclass(frozen=True)
class MoERunContext:
    token_selected_experts: Any
    token_final_scales: Any
    x: Any
    comm_plan: MoECommPlan


def dequantize(packed, scales):
    """MXFP4 `[out, in / 2]` and `[out, in / 32]` into float32 `[out, in]`."""
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=packed.device)
    codes = torch.stack([packed & 15, packed >> 4], dim=-1).flatten(1).long()
    return torch.cat([values, -values])[codes] * (scales - 127.0).exp2().repeat_interleave(32, 1)


def situ(gate, up, beta=4.0, linear_beta=25.0):
    return beta * (gate / beta).tanh() * gate.sigmoid() * linear_beta * (up / linear_beta).tanh()


class TrtllmCutlassW4a16Mxfp4Impl(nn.Module):
    """Sizes are padded to 128 [9bec114e]. The layout is `WFP4A16FusedMoEMethod`'s [00611fb8]."""

    def __init__(self, config, mapping):
        super().__init__()
        self.tp_size, self.tp_rank = mapping.moe_tp_size, mapping.moe_tp_rank
        self.expert_size_per_partition = experts = config.experts // mapping.moe_ep_size
        self.slot_start, self.moe_max_num_tokens = mapping.moe_ep_rank * experts, config.max_tokens
        self.unpadded_hidden_size, self.intermediate_size = config.latent_size, config.expert_size
        self.activation = SimpleNamespace(
            gate_softcap=config.situ_betas[0], linear_softcap=config.situ_betas[1]
        )
        sizes = (config.latent_size, config.expert_size // self.tp_size)
        outer, inner = (-(-size // 128) * 128 for size in sizes)
        for name, shape in {
            "w3_w1_weight": (2 * inner, outer // 2),
            "w2_weight": (outer, inner // 2),
            "fc31_weight_scale": (outer // 128, 8 * inner),
            "fc2_weight_scale": (inner // 128, 4 * outer),
        }.items():
            values = torch.empty(experts, *shape, dtype=torch.uint8)
            self.register_parameter(name, nn.Parameter(values, requires_grad=False))

    def post_load_weights(self): ...

    def run_moe(self, ctx, *, workspace=None):
        padding = self.w2_weight.shape[1] - self.unpadded_hidden_size
        x = nn.functional.pad(ctx.x.float(), (0, padding))
        total = torch.zeros_like(x)
        for slot in range(self.expert_size_per_partition):
            up, gate = (x @ _matrix(self.w3_w1_weight, self.fc31_weight_scale, slot).t()).chunk(
                2, 1
            )
            hidden = situ(gate, up, *vars(self.activation).values())
            chosen = ctx.token_selected_experts == self.slot_start + slot
            weight = (ctx.token_final_scales * chosen).sum(1, keepdim=True)
            total += weight * (hidden @ _matrix(self.w2_weight, self.fc2_weight_scale, slot).t())
        result = total[:, : self.unpadded_hidden_size].to(ctx.x.dtype)
        out = ctx.comm_plan.moe_output
        return result if out is None else out.copy_(result)


def _matrix(weights, scales, slot):
    """Scale `[b, 4n + j]` belongs to row n and group 4b + j."""
    rows, groups = weights.shape[1], weights.shape[2] // 16
    n, group = torch.arange(rows)[:, None], torch.arange(groups)
    return dequantize(weights[slot], scales[slot][group // 4, 4 * n + group % 4])


class KimiK3MoERuntime(nn.Module):
    """Only its routed experts: the caller routes, and sums over the ranks."""

    def __init__(self, model_config, sm):
        super().__init__()
        algo = modeling()._K3_DEFAULT_ROUTED_QUANT_ALGO
        self.expert_ckpt_spec = modeling()._K3_EXPERT_CKPT_SPECS[algo]
        # CUTLASS's formats by SM [02320c35], and `_check_trtllm_situ_quant`.
        on_hopper = (QuantAlgo.W4A16_MXFP4, "CUTLASS")
        if ((algo, model_config.moe_backend) == on_hopper) != (sm == 90):
            raise ValueError(f"{model_config.moe_backend} cannot serve {algo.name} on SM{sm}")
        self.routed_experts = nn.Module()
        self.routed_experts.backend = TrtllmCutlassW4a16Mxfp4Impl(
            model_config.pretrained_config, model_config.mapping
        )

    def load(self, weights, base):
        """`_load_expert_slices`, then the loader's walk over `post_load_weights` [003f48e3]."""
        backend, spec = self.routed_experts.backend, self.expert_ckpt_spec
        slots = range(backend.expert_size_per_partition)
        for parameter in backend.parameters():
            parameter.data.fill_(255)  # As a scale, NaN: padding must be written too.

        def load_expert(slot):
            expert = backend.slot_start + slot
            spec.loader(backend, base, expert, slot, weights.__getitem__, weights.get)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(load_expert, slots))
        assert getattr(backend, spec.loaded_slots_attr) == set(slots)
        assert not spec.needs_layer_finalize
        backend.post_load_weights()

    def forward(self, x, expert_ids, expert_weights, moe_output=None):
        context = MoERunContext(expert_ids.int(), expert_weights, x, MoECommPlan(moe_output))
        result = self.routed_experts.backend.run_moe(context, workspace=None)
        return result if moe_output is None else moe_output


def modeling_symbols():
    blackwell = _K3ExpertCkptSpec(("weight_packed", "weight_scale"), None, "_loaded", False)
    return {
        "KimiK3MoERuntime": KimiK3MoERuntime,
        "_K3ExpertCkptSpec": _K3ExpertCkptSpec,
        "_K3_DEFAULT_ROUTED_QUANT_ALGO": QuantAlgo.W4A8_MXFP4_MXFP8,
        "_K3_EXPERT_CKPT_SPECS": {QuantAlgo.W4A8_MXFP4_MXFP8: blackwell},
    }


SYMBOLS = {
    "_torch.moe.fused_moe.impl_contract": {
        "MoERunContext": MoERunContext,
        "MoECommPlan": MoECommPlan,
    }
}
