"""The one door into a Kimi model: vLLM's text model, built with our layers in place of its own.

vLLM's hooks are global, and other models and drafters share these layers. So each hook is in place
only while this model is being built.
"""

import contextlib
from typing import Any
from unittest import mock

from vllm import envs
from vllm.model_executor.custom_op import op_registry_oot
from vllm.models import kimi_k3
from vllm.platforms import current_platform
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from trtllm_kimi.hosts.activation import Activation
from trtllm_kimi.hosts.interface import HostMismatchError, find_symbol, require_overrides
from trtllm_kimi.hosts.settings import is_proven
from trtllm_kimi.hosts.vllm import MLA_BACKEND, support

_PARTS = ("kda_prefill", "kda_decode", "mla_decode", "experts")


class KimiLinearForCausalLM(kimi_k3.KimiLinearForCausalLM):
    """Kimi Linear, and the text model of Kimi K3."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        with _Hooks(vllm_config) as hooks:
            hooks.install()
            super().__init__(vllm_config=vllm_config, prefix=prefix)
        hooks.activation.log(vllm_config.parallel_config.rank)


class _Hooks(contextlib.ExitStack):
    """Decides which parts are ours, and undoes their hooks on exit."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self._config = config
        self.activation = Activation(support.VLLM)

    def install(self) -> None:
        config, activation = self._config, self.activation
        reason = _platform_refusal() or support.model_refusal(config)
        if reason is not None:
            for part in _PARTS:
                activation.record(part, reason)
            return

        kda_ops: set[str] = set()
        for op in ("kda_prefill", "kda_decode"):
            if self._attempt(op, support.kda_refusal(config, op), lambda: self._kda(kda_ops)):
                kda_ops.add(op)
        if config.speculative_config is not None:
            self._attempt("kda_verify", support.verify_refusal(config, kda_ops), self._replay)
        self._attempt("experts", support.experts_refusal(config), self._experts)
        if support.named_mla_backend(config) == MLA_BACKEND:
            our_mla = activation.record("mla_decode", None)
        else:
            our_mla = self._attempt("mla_decode", support.mla_refusal(config), self._mla)
        fp8 = config.cache_config.cache_dtype in support.FP8_CACHES
        if fp8 and (our_mla or is_proven(activation.device)):
            activation.attempt("fp8_cache", self._fp8_cache)

    def _attempt(self, part: str, reason: str | None, install: Any) -> bool:
        if reason is not None:
            return self.activation.record(part, reason)
        return self.activation.attempt(part, install)

    def _kda(self, ops: set[str]) -> None:
        """`ops` holds the KDA ops that are ours by the time that the layers are built."""
        if not ops:
            self._plug(_ours("kda", "K3Kda"), _ours("kda", "KimiLinearKda"))
            self.enter_context(mock.patch.object(_ours("kda", "KdaLayer"), "selected", ops))

    def _replay(self) -> None:
        """Replace the layer that `_kda` has plugged in for K3."""
        _ours("replay", "ReplayBuilder")
        _ours("replay", "ReplayBackend")
        layer = _ours("replay", "ReplayKda")
        self.enter_context(mock.patch.dict(op_registry_oot, {layer.__bases__[-1].__name__: layer}))

    def _experts(self) -> None:
        _ours("experts", "Kernel")
        _ours("experts", "Method")
        self._plug(_ours("experts", "Experts"))
        # vLLM pads a rank's share of an expert to 256 columns for its own kernels: TP16 has 192.
        # Within K3, `hf_config` is a copy of this config, which the layers never see.
        text = self._config.model_config.hf_text_config
        width = "min_moe_intermediate_per_partition"
        self.enter_context(mock.patch.object(text, width, support.MXFP4_GROUP, create=True))

    def _mla(self) -> None:
        _ours("mla", "MlaBuilder")
        _ours("mla", "MlaImpl")
        default = {support.MLA_KIND: AttentionBackendEnum[MLA_BACKEND]}
        self.enter_context(mock.patch.dict(self._config.attention_config.backend_per_kind, default))

    def _fp8_cache(self) -> None:
        self.enter_context(find_symbol(f"{__package__}.fp8_cache", "shim")())

    def _plug(self, *layers: type) -> None:
        """Stand in for each layer's last base, as `PluggableLayer.register_oot` would for good."""
        names = {layer.__bases__[-1].__name__: layer for layer in layers}
        if taken := sorted(names.keys() & op_registry_oot.keys()):
            raise HostMismatchError(f"another plugin has replaced {', '.join(taken)}")
        self.enter_context(mock.patch.dict(op_registry_oot, names))


def _platform_refusal() -> str | None:
    if not current_platform.is_cuda():
        return "the GPU is not NVIDIA's"
    return "VLLM_BATCH_INVARIANT is set" if envs.VLLM_BATCH_INVARIANT else None


def _ours(module: str, name: str) -> Any:
    """Import one of our subclasses, and check it against the vLLM that is installed."""
    found = find_symbol(f"{__package__}.{module}", name)
    require_overrides(found)
    return found
