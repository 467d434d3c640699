"""CUDA C++ kernels for Hopper, compiled by NVRTC on first use and launched on torch's stream."""

from trtllm_kimi.ops.runtime.cuda.kernel import Kernel
from trtllm_kimi.ops.runtime.cuda.tma import tensor_map

__all__ = ["Kernel", "tensor_map"]
