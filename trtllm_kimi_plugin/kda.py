"""The host's KDA mixers and their dispatch, into which our prefill and decode both go."""

from typing import Any

import torch

from trtllm_kimi.hosts.interface import HostMismatchError, require_attributes
from trtllm_kimi_plugin.host import find

PACKAGE = "_torch.modules.kimi_kda"
_HEAD_SIZE, _CONV_WIDTH = 128, 4


def batch_rows(rows: int, device: torch.device) -> torch.Tensor:
    """Return the slots of states that lie in batch order."""
    return torch.arange(rows, dtype=torch.int32, device=device)


def dispatch_method(name: str) -> Any:
    """Return a method of the host's own dispatch."""
    return find(f"{PACKAGE}._kda_kernels", f"KDAKernelDispatch.{name}")


def mixer_class() -> type:
    """Return the host's KDA layer."""
    return find(f"{PACKAGE}.kimi_kda_mixer", "KimiKDALinearAttention")


def mixers(model: torch.nn.Module) -> list[Any]:
    """Return the model's KDA layers, or raise `HostMismatchError` if any is not like K3's."""
    layer_class = mixer_class()
    dispatch_class = find(f"{PACKAGE}._kda_kernels", "KDAKernelDispatch")
    found: list[Any] = [module for module in model.modules() if isinstance(module, layer_class)]
    if not found:
        raise HostMismatchError(f"the model has no {layer_class.__name__}")
    for mixer in found:
        require_attributes(mixer, ("_dispatch", "head_dim", "head_k_dim", "conv_size"))
        require_attributes(mixer._dispatch, ("prefill_kernel_path", "decode_kernel_path"))
        if not isinstance(mixer._dispatch, dispatch_class):
            raise HostMismatchError(f"a mixer's dispatch is a {type(mixer._dispatch).__name__}")
        sizes = (mixer.head_k_dim, mixer.head_dim, mixer.conv_size)
        if sizes != (_HEAD_SIZE, _HEAD_SIZE, _CONV_WIDTH):
            raise HostMismatchError(f"key size, value size and conv width are {sizes}, not K3's")
    return found
