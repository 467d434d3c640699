"""CUDA C++ kernels, compiled by NVRTC on first use and launched on torch's stream."""

from trtllm_kimi.ops.runtime.cuda.compiler import SM90, Arch, Source
from trtllm_kimi.ops.runtime.cuda.kernel import Kernel
from trtllm_kimi.ops.runtime.cuda.launch import Launch, Launcher
from trtllm_kimi.ops.runtime.cuda.params import (
    BOOL,
    F32,
    I32,
    I64,
    POINTER,
    TENSOR_MAP,
    Array,
    Struct,
)
from trtllm_kimi.ops.runtime.cuda.pointers import Address, Scratch, tensor_map

__all__ = [
    "BOOL",
    "F32",
    "I32",
    "I64",
    "POINTER",
    "SM90",
    "TENSOR_MAP",
    "Address",
    "Arch",
    "Array",
    "Kernel",
    "Launch",
    "Launcher",
    "Scratch",
    "Source",
    "Struct",
    "tensor_map",
]
