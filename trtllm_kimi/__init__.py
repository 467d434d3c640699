"""KDA and MLA attention for Kimi K3."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtllm_kimi.executor.llm import LLM
    from trtllm_kimi.executor.request import RequestOutput
    from trtllm_kimi.executor.settings import (
        CudaGraphConfig,
        KvCacheConfig,
        NGramDecodingConfig,
        SamplingParams,
    )

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "CudaGraphConfig",
    "KvCacheConfig",
    "NGramDecodingConfig",
    "RequestOutput",
    "SamplingParams",
]


def __getattr__(name: str) -> Any:
    # On demand, so that a host which only wants the ops does not load the executor.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = {"LLM": "llm", "RequestOutput": "request"}.get(name, "settings")
    return getattr(importlib.import_module(f"trtllm_kimi.executor.{module}"), name)
