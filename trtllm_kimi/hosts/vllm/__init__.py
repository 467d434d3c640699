"""The vLLM plugin. vLLM calls `register` in every process, whatever model it serves.

So this module imports neither torch nor vLLM, and `register` hands over names only.
"""

from typing import Any

from trtllm_kimi.log import warn_once

SUPPORTED_VERSION = "0.35"
MLA_BACKEND = "TRTLLM_KIMI_MLA"
# Kimi K3 builds its text model through this name too.
ARCHITECTURE = "KimiLinearForCausalLM"


def register() -> None:
    """Name our model class and attention backend in vLLM's registries, which load them lazily."""
    try:
        _register()
    except Exception as error:  # vLLM would stop, even for a model that is not ours.
        warn_once(f"trtllm_kimi: leaving every model to vLLM: {error}")


def _register() -> None:
    import vllm

    if vllm.__version__.split(".")[:2] != SUPPORTED_VERSION.split("."):
        raise RuntimeError(f"the plugin is for vLLM {SUPPORTED_VERSION}, not {vllm.__version__}")

    from vllm.model_executor.models.registry import ModelRegistry

    _backend()
    owner = getattr(ModelRegistry.models[ARCHITECTURE], "module_name", "")
    if not owner.startswith(("vllm.", __name__)):
        raise RuntimeError(f"another plugin has replaced {ARCHITECTURE}")
    ModelRegistry.register_model(ARCHITECTURE, f"{__name__}.model:{ARCHITECTURE}")


def _backend() -> Any:
    """Return our member of vLLM's enum of attention backends, adding it if need be."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if MLA_BACKEND not in AttentionBackendEnum.__members__:
        register_backend(MLA_BACKEND, f"{__name__}.mla.MlaBackend")
        # A spawned engine unpickles its config, and so this member, before it loads any plugin.
        AttentionBackendEnum[MLA_BACKEND].__reduce_ex__ = lambda protocol: (_backend, ())
    return AttentionBackendEnum[MLA_BACKEND]
