"""Finding TensorRT-LLM's private symbols, wherever a revision keeps them, and extending them."""

import functools
import importlib
from typing import Any

from trtllm_kimi.hosts.activation import Host
from trtllm_kimi.hosts.interface import HostMismatchError, find_symbol

TENSORRT_LLM = Host("TensorRT-LLM", checks_proven_gpus=False)
KIMI_MODELING = "_torch.models.modeling_kimi_linear"

# Upstream moves its modules. Each is sought under the name on the left, then those on the right.
_OLDER_HOMES = {
    "_torch.attention.backends": ("_torch.attention_backend",),
    "_torch.moe": ("_torch.modules",),
    "_torch.pyexecutor.kv_cache": ("_torch.pyexecutor",),
}


def find(module: str, name: str) -> Any:
    """Return `tensorrt_llm.<module>.<name>`, where `name` may be dotted."""
    homes = [module]
    for home, older in _OLDER_HOMES.items():
        homes += [module.replace(home, old, 1) for old in older if module.startswith(home)]
    errors = []
    for home in homes:
        try:
            return find_symbol(f"tensorrt_llm.{home}", name)
        except HostMismatchError as error:
            errors.append(error)
    raise errors[0]


def kimi_modeling() -> Any:
    """Return the module of K3's text model, whose globals are its only switches."""
    find(KIMI_MODELING, "KimiLinearForCausalLM")
    return importlib.import_module(f"tensorrt_llm.{KIMI_MODELING}")


def mix_in(instance: Any, mixin: type) -> None:
    """Put `mixin` ahead of the instance's class. The host's references to the instance hold."""
    if not isinstance(instance, mixin):
        instance.__class__ = combined(mixin, instance.__class__)


@functools.cache
def combined(mixin: type, base: type) -> type:
    """Return the one subclass of `base` that has `mixin` ahead of it."""
    return type(f"Kimi{mixin.__name__}{base.__name__}", (mixin, base), {})
