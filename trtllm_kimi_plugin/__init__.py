"""The TensorRT-LLM plugin. Importing it makes the host build Kimi models with our kernels.

It is a top-level package because `--custom_module_dirs` imports a folder by its base name.
"""

from trtllm_kimi_plugin.models import register

__all__ = ["RayWorkerExtension"]


class RayWorkerExtension:
    """Name this as `ray_worker_extension_cls`, and each Ray worker imports the plugin."""


register()
