"""KDA and MLA attention for Kimi K3."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trtllm_kimi.executor import (
        LLM,
        CudaGraphConfig,
        KvCacheConfig,
        NGramDecodingConfig,
        RequestOutput,
        SamplingParams,
    )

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
    if name in __all__:
        return getattr(importlib.import_module("trtllm_kimi.executor"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
