"""Make a transformers Kimi Linear model use our kernels, and undo it.

Only the attention layers' `forward` changes. Weights stay where they are, and a cache filled with
the switch on can be continued with it off, or the other way round.
"""

import abc
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from trtllm_kimi.log import warn_once
from trtllm_kimi.ops.delta_rule.prefill import KdaPrefillPlan, kda_prefill
from trtllm_kimi.ops.delta_rule.step import kda_decode
from trtllm_kimi.ops.mla.decode import mla_decode
from trtllm_kimi.ops.runtime.checks import FLOAT_DTYPES

__all__ = ["disable", "enable"]

_PAGE = 64
_CACHE_NAMES = ("cache", "cache_params", "past_key_values")  # By layer and transformers version.


def enable(model: nn.Module) -> None:
    """Run the model's KDA layers, and its MLA layers' decode steps, on our kernels.

    A call that we do not take, such as one that needs gradients, runs the stock layer; the reason
    is logged once. Enabling twice changes nothing.

    Raises:
        ValueError: The model is not transformers' own Kimi Linear, or has offloaded weights.
    """
    layers = _attention_layers(model)
    for layer, _ in layers:
        if any(parameter.is_meta for parameter in layer.parameters()):
            raise ValueError(f"layer {layer.layer_idx} has offloaded or unloaded weights")
        if unknown := set(_parameter_names(layer)) - {
            "hidden_states",
            "attention_mask",
            *_CACHE_NAMES,
        }:
            raise ValueError(f"this transformers passes {sorted(unknown)}, which we would ignore")
        if getattr(layer, "activation", "silu") != "silu":
            raise ValueError(f"our conv ends in SiLU, but hidden_act is {layer.activation!r}")
    for layer, forward_class in layers:
        name = _forward_name(layer)
        if not isinstance(getattr(layer, name), _Forward):
            setattr(layer, name, forward_class(layer, getattr(layer, name)))


def disable(model: nn.Module) -> None:
    """Give the model its stock layers back."""
    for layer, _ in _attention_layers(model):
        name = _forward_name(layer)
        if isinstance(forward := getattr(layer, name), _Forward):
            delattr(layer, name)
            if getattr(layer, name, None) != forward.stock:  # It was not the class's own method.
                setattr(layer, name, forward.stock)


def _attention_layers(model: nn.Module) -> list[tuple[Any, type["_Forward"]]]:
    try:
        from transformers.models.kimi_linear import modeling_kimi_linear as stock
    except ImportError as error:
        raise ImportError("trtllm_kimi.hf needs transformers 5.17 or later") from error
    ours = {stock.KimiLinearDeltaAttention: _KdaForward, stock.KimiLinearAttention: _MlaForward}
    layers = [(layer, ours[type(layer)]) for layer in model.modules() if type(layer) in ours]
    if not layers:
        model_type = getattr(getattr(model, "config", None), "model_type", None)
        if model_type == "kimi_linear" and not type(model).__module__.startswith("transformers."):
            advice = "load the model without trust_remote_code"
        else:
            advice = f"only Kimi Linear is supported, and its model_type is {model_type!r}"
        raise ValueError(
            f"{type(model).__name__} has none of transformers' Kimi Linear layers; {advice}"
        )
    return layers


def _parameter_names(layer: nn.Module) -> list[str]:
    _, *names = inspect.signature(type(layer).forward).parameters
    return [name for name in names if name != "kwargs"]


def _forward_name(layer: nn.Module) -> str:
    """Accelerate's device hooks own `forward`, and call the layer's under another name."""
    return "_old_forward" if hasattr(layer, "_old_forward") else "forward"


class _Forward(abc.ABC):
    """Stands in for one layer's `forward`."""

    def __init__(self, layer: Any, stock: Callable[..., Any]) -> None:
        self.layer, self.stock = layer, stock
        self._names = _parameter_names(layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(self._names, args, strict=False)) | kwargs
        x, mask = named["hidden_states"], named.get("attention_mask")
        cache = next((named[name] for name in _CACHE_NAMES if name in named), None)
        if self._covers(x, cache):
            reason = self._common_refusal(x, cache) or self._refusal(cache, mask, named)
            if reason is None:
                return self._run(x, cache, mask)
            warn_once(f"trtllm_kimi.hf: running the stock {type(self.layer).__name__}: {reason}")
        return self.stock(*args, **kwargs)

    def _common_refusal(self, x: torch.Tensor, cache: Any) -> str | None:
        if cache is not None and not hasattr(cache, "layers"):
            return f"the cache is a {type(cache).__name__}"
        if torch.is_grad_enabled() and any(t.requires_grad for t in (x, *self.layer.parameters())):
            return "gradients are needed; use torch.no_grad() for inference"
        return None

    def _covers(self, hidden_states: torch.Tensor, cache: Any) -> bool:
        """Tell whether we have a kernel for this kind of step at all."""
        return True

    @abc.abstractmethod
    def _refusal(self, cache: Any, mask: torch.Tensor | None, named: dict[str, Any]) -> str | None:
        """Say why this call has to be the stock layer's, if it does."""

    @abc.abstractmethod
    def _run(self, hidden_states: torch.Tensor, cache: Any, mask: torch.Tensor | None) -> Any:
        """Return what the stock layer would."""


class _KdaForward(_Forward):
    def _run(self, hidden_states: torch.Tensor, cache: Any, mask: torch.Tensor | None) -> Any:
        layer = self.layer
        cache = None if cache is None else cache.layers[layer.layer_idx]
        batch, length, _ = hidden_states.shape
        if mask is not None:  # As in the stock layer, padding is a row of zeros.
            hidden_states = hidden_states * mask[..., None].to(hidden_states.dtype)
        x = hidden_states.flatten(0, 1)
        qkv = layer.q_proj(x), layer.k_proj(x), layer.v_proj(x)
        resumed = cache is not None and cache.has_previous_state[0]
        windows, states = self._pools(cache, batch, qkv[0])
        slots = torch.arange(batch, dtype=torch.int32, device=x.device)
        if resumed and length == 1:
            out = self._decode(x, qkv, windows, states, slots)
        else:
            out = self._prefill(x, qkv, windows, states, slots, resumed)
        if cache is not None:
            cache.has_previous_state[0] = True
            if hasattr(cache, "cumulative_length_linear"):  # Newer versions count tokens here.
                cache.cumulative_length_linear.add_(length)
        return layer.o_proj(out.view(batch, length, -1))

    def _refusal(self, cache: Any, mask: torch.Tensor | None, named: dict[str, Any]) -> str | None:
        if cache is not None and cache.layers[self.layer.layer_idx].record_past:
            return "the cache records its past for rollback"
        if named.get("cu_seqlens") is not None or named.get("seq_idx") is not None:
            return "the batch is packed"
        return _hook_refusal(self.layer, "forget_gate") or _hook_refusal(self.layer, "o_norm")

    def _pools(self, cache: Any, batch: int, like: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Return the conv and state pools. The cache holds views of them, in its own axis order."""
        layer, taps = self.layer, self.layer.conv_kernel_size - 1
        if cache is None or not cache.is_recurrent_states_initialized[0]:
            windows = like.new_empty(batch, layer.conv_dim, taps)
            shape = (batch, layer.num_heads, layer.head_dim, layer.head_dim)
            states = like.new_empty(shape, dtype=torch.float32)
            if cache is None:
                return windows, states
            cache.lazy_initialization(conv_states=windows, recurrent_states=states.mT)
        if len(cache.conv_states[0]) != batch:
            raise ValueError(f"the cache is for {len(cache.conv_states[0])} rows, not {batch}")
        # These copy only after the stock layer or a beam reorder made the tensors: the stock layer
        # keeps a tap that it never uses, and its states are K-first where ours are V-first.
        windows = cache.conv_states[0]
        is_ours = cache.conv_kernel_size[0] == taps and windows.is_contiguous()
        if not is_ours or windows.dtype != like.dtype:  # Autocast may be on for only some steps.
            cache.conv_states[0] = windows[..., -taps:].to(like.dtype).contiguous()
            cache.conv_kernel_size[0] = taps
        if not cache.recurrent_states[0].mT.is_contiguous():
            cache.recurrent_states[0] = cache.recurrent_states[0].mT.contiguous().mT
        return cache.conv_states[0], cache.recurrent_states[0].mT

    def _heads(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(1, (-1, self.layer.head_dim))

    def _gates(self, x: torch.Tensor) -> dict[str, Any]:
        forget = self.layer.forget_gate
        return {
            "g": self._heads(forget.f_b_proj(forget.f_a_proj(x))),
            "beta": self.layer.b_proj(x),
            "A_log": forget.A_log.flatten().float(),
            "dt_bias": forget.dt_bias.float(),
        }

    def _output_gate(self, x: torch.Tensor) -> torch.Tensor:
        return self._heads(self.layer.g_b_proj(self.layer.g_a_proj(x)))

    def _decode(
        self,
        x: torch.Tensor,
        qkv: tuple[torch.Tensor, ...],
        windows: torch.Tensor,
        states: torch.Tensor,
        slots: torch.Tensor,
    ) -> torch.Tensor:
        return kda_decode(*map(self._heads, qkv), **self._keywords(x, windows, states, slots))

    def _keywords(
        self, x: torch.Tensor, windows: torch.Tensor, states: torch.Tensor, slots: torch.Tensor
    ) -> dict[str, Any]:
        return self._gates(x) | {
            "state_pool": states,
            "state_indices": slots,
            "conv_weight": self.layer.conv1d.weight[:, 0],
            "conv_pool": windows,
            "output_gate": self._output_gate(x),
            "norm_weight": self.layer.o_norm.weight,
            "norm_eps": self.layer.o_norm.variance_epsilon,
        }

    def _prefill(
        self,
        x: torch.Tensor,
        qkv: tuple[torch.Tensor, ...],
        windows: torch.Tensor,
        states: torch.Tensor,
        slots: torch.Tensor,
        resumed: bool,
    ) -> torch.Tensor:
        batch = len(slots)
        length, tracing = len(x) // batch, torch.compiler.is_compiling()
        return kda_prefill(
            *map(self._heads, qkv),
            **self._keywords(x, windows, states, slots),
            cu_seqlens=torch.arange(0, len(x) + 1, length, dtype=torch.int32, device=x.device),
            has_initial_states=torch.ones_like(slots, dtype=torch.bool) if resumed else None,
            plan=None if tracing else KdaPrefillPlan.build([length] * batch, x.device),
        )


class _MlaForward(_Forward):
    """Decode in the absorbed form. The stock layer expands the whole cache for every token."""

    def _covers(self, hidden_states: torch.Tensor, cache: Any) -> bool:
        return hidden_states.shape[1] == 1 and cache is not None

    def _run(self, hidden_states: torch.Tensor, cache: Any, mask: torch.Tensor | None) -> Any:
        layer, x = self.layer, hidden_states[:, 0]
        widths = [layer.kv_lora_rank, layer.qk_rope_head_dim]
        latent, shared = layer.kv_a_proj_with_mqa(x)[:, None, None].split(widths, dim=-1)
        latent, shared = cache.update(layer.kv_a_layernorm(latent), shared, layer.layer_idx)
        up = layer.kv_b_proj.weight.view(layer.num_heads, -1, layer.kv_lora_rank)
        key_up, value_up = up.split([layer.qk_nope_head_dim, layer.v_head_dim], dim=1)
        q = self._absorbed_query(x, key_up)
        pages = _paged(latent, shared, mask, q.dtype)
        out = mla_decode(q, *pages, bmm1_scale=layer.scaling, value_width=layer.kv_lora_rank)
        values = torch.bmm(out.transpose(0, 1), value_up.mT).transpose(0, 1)
        return layer.o_proj(values.reshape(len(x), 1, -1)), None

    def _refusal(self, cache: Any, mask: torch.Tensor | None, named: dict[str, Any]) -> str | None:
        layer = self.layer
        if layer.config._attn_implementation != "sdpa":
            return "attn_implementation is not 'sdpa'"
        if mask is not None and (mask.dtype != torch.bool or mask.shape[1] != 1):
            return "the mask is additive, or differs by head"
        if layer.training and layer.attention_dropout:
            return "attention dropout is on"
        # Some quantizers, and tensor parallelism, keep the module and swap its weight's class.
        up = layer.kv_b_proj
        if type(up) is not nn.Linear or type(up.weight) not in (nn.Parameter, torch.Tensor):
            return "kv_b_proj is quantized, sharded or adapted"
        if up.weight.dtype not in FLOAT_DTYPES:
            return f"its weights are {up.weight.dtype}"
        return _hook_refusal(layer, "kv_b_proj")

    def _absorbed_query(self, x: torch.Tensor, key_up: torch.Tensor) -> torch.Tensor:
        layer = self.layer
        if layer.q_lora_rank is None:
            q = layer.q_proj(x)
        else:
            q = layer.q_b_proj(layer.q_a_layernorm(layer.q_a_proj(x)))
        own, shared = q.view(len(x), layer.num_heads, -1).tensor_split([key_up.shape[1]], dim=-1)
        return torch.cat([torch.bmm(own.transpose(0, 1), key_up).transpose(0, 1), shared], dim=-1)


def _hook_refusal(layer: nn.Module, name: str) -> str | None:
    """We read this submodule's weights without calling it, so its hooks would not run."""
    module = getattr(layer, name)
    return f"{name} has a hook" if module._forward_hooks or module._forward_pre_hooks else None


def _paged(
    latent: torch.Tensor, shared: torch.Tensor, mask: torch.Tensor | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Copy a `[B, 1, S, ...]` cache into pages; return them, their table and the lengths.

    The pages take the query's `dtype`, which under autocast is narrower than the cache's.
    """
    batch, _, length, rank = latent.shape
    pages, width = -(-length // _PAGE), rank + shared.shape[3]
    rows = latent.new_empty(batch, pages * _PAGE, width, dtype=dtype)
    rows[:, :length, :rank], rows[:, :length, rank:] = latent[:, 0], shared[:, 0]
    if mask is None:
        lengths = torch.full((batch,), length, dtype=torch.int32, device=rows.device)
    else:  # Order does not matter to attention, so move the visible rows to the front.
        visible = mask[:, 0, -1, :length].expand(batch, -1)
        order = visible.argsort(dim=1, descending=True, stable=True)
        rows[:, :length] = rows.gather(1, order[..., None].expand(-1, -1, width))
        lengths = visible.sum(1, dtype=torch.int32)
    table = torch.arange(batch * pages, dtype=torch.int32, device=rows.device).view(batch, pages)
    return rows.view(-1, _PAGE, width), table, lengths
