"""What all ops share: their declaration, the choice of kernel, checks, and the kernel cache."""

from trtllm_kimi.ops.runtime.dispatch import call_counts, op
from trtllm_kimi.ops.runtime.kernels import Cuda, OpKernel, Reference, Triton, loaded_kernels

__all__ = ["Cuda", "OpKernel", "Reference", "Triton", "call_counts", "loaded_kernels", "op"]
