"""Access to other projects' kernels, where they are installed. Absence is an `ImportError`.

Importing vLLM needs its own version of PyTorch and all its dependencies. Its kernel libraries and
Triton files do not, so they are loaded one by one: `pip install --no-deps vllm` is enough.
"""

import functools
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from trtllm_kimi.ops.runtime.tiers import capability


def fla(module: str) -> ModuleType:
    """Return a module of flash-linear-attention, kept on its own Triton kernels."""
    os.environ.setdefault("FLA_FLASH_KDA", "0")
    return importlib.import_module(f"fla.{module}")


@functools.cache
def vllm_ops(library: str, namespace: str | None = None) -> Any:
    """Load one of vLLM's compiled libraries, and return its `torch.ops` namespace."""
    path = _vllm_file(f"{library}.abi3.so")
    try:
        torch.ops.load_library(str(path))
    except OSError as error:
        raise ImportError(f"vLLM's {path.name} does not load: {error.__cause__}") from error
    return getattr(torch.ops, namespace or library)


@functools.cache
def vllm_kernels(relative_path: str) -> ModuleType:
    """Run one of vLLM's files of Triton kernels, standing in for the little that it imports."""
    path = _vllm_file(relative_path)
    spec = importlib.util.spec_from_file_location(f"vllm_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    stand_ins = {name: value for name, value in _stand_ins().items() if name not in sys.modules}
    sys.modules.update(stand_ins)
    try:
        spec.loader.exec_module(module)
    finally:
        for name in stand_ins:
            del sys.modules[name]
    return module


def _vllm_file(relative_path: str) -> Path:
    spec = importlib.util.find_spec("vllm")
    if spec is None or not spec.submodule_search_locations:
        raise ImportError("vllm is not installed")
    path = Path(next(iter(spec.submodule_search_locations)), relative_path)
    if not path.is_file():
        raise ImportError(f"this vllm has no {relative_path} (0.35 does)")
    return path


def _stand_ins() -> dict[str, Any]:
    import triton
    import triton.language as tl

    platform = SimpleNamespace(
        is_rocm=lambda: torch.version.hip is not None,
        is_xpu=lambda: False,
        is_arch_support_pdl=lambda: capability(torch.device("cuda")) >= (9, 0),
    )
    modules: dict[str, dict[str, Any]] = {
        "platforms": {"current_platform": platform},
        "triton_utils": {
            "triton": triton,
            "tl": tl,
            "tensor_descriptor_compatible": None,
            "use_tensor_descriptor": None,
        },
        "utils.math_utils": {"cdiv": triton.cdiv, "next_power_of_2": triton.next_power_of_2},
        "third_party.flash_linear_attention.ops.op": {"exp": tl.exp, "log": tl.log},
        "model_executor.warmup.jit_warmup": {"WarmupChoices": None},
        "model_executor.warmup.jit_warmup_triton_helper": {
            "DispatchSpec": None,
            "TritonWarmupTensor": None,
            "triton_kernel_dispatcher_with_warmup": _launcher_decorator,
        },
    }
    return {f"vllm.{name}": SimpleNamespace(**names) for name, names in modules.items()}


def _launcher_decorator(kernel: Any, warmup_inputs: object) -> Callable[..., Callable[..., None]]:
    """Turn a function that returns a grid and keywords into one that launches `kernel`."""

    def decorate(describe: Callable[..., tuple[Any, dict[str, Any]]]) -> Callable[..., None]:
        def launch(*args: Any, **kwargs: Any) -> None:
            grid, keywords = describe(*args, **kwargs)
            kernel[grid](**keywords)

        return launch

    return decorate
