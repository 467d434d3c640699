"""A single-device executor with TensorRT-LLM's LLM API."""

from trtllm_kimi.executor.llm import LLM
from trtllm_kimi.executor.request import CompletionOutput, RequestOutput
from trtllm_kimi.executor.settings import (
    CudaGraphConfig,
    KvCacheConfig,
    NGramDecodingConfig,
    SamplingParams,
)

__all__ = [
    "LLM",
    "CompletionOutput",
    "CudaGraphConfig",
    "KvCacheConfig",
    "NGramDecodingConfig",
    "RequestOutput",
    "SamplingParams",
]
