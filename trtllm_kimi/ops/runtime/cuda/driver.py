"""The few CUDA driver calls that the kernels need.

They go through ctypes with packed arguments, because launches and tensor maps are on every
call's path and cuda.bindings builds a Python object for each field.
"""

import contextlib
import ctypes
import functools
import struct
from collections.abc import Iterator, Sequence
from ctypes import byref, c_char_p, c_int, c_uint32, c_uint64, c_void_p
from typing import Any

import torch

_OUT_OF_MEMORY = 2  # CUresult
_MAX_DYNAMIC_SHARED_BYTES, _SHARED_CARVEOUT = 8, 9  # CUfunction_attribute
_CLUSTER_DIMENSION, _PROGRAMMATIC_SERIALIZATION = 4, 6  # CUlaunchAttributeID
_ATTRIBUTE = struct.Struct("I4x3I52x")  # CUlaunchAttribute
_CONFIG = struct.Struct("7IPPI4x")  # CUlaunchConfig
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2, 8: 4}  # CUtensorMapDataType, by element size
_SWIZZLES = {0: 0, 32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_L2_PROMOTIONS = {0: 0, 64: 1, 128: 2, 256: 3}  # CUtensorMapL2promotion


class DriverError(RuntimeError):
    """A CUDA driver call failed."""


class Function:
    """A kernel loaded on one device, with its block shape and launch attributes."""

    def __init__(
        self,
        cubin: bytes,
        name: str,
        device: torch.device,
        *,
        threads: int,
        shared_bytes: int,
        cluster: int,
        overlap: bool,
        shares_sm: bool = False,
    ) -> None:
        self._launch = _library().cuLaunchKernelEx
        self._index = _index_of(device)
        self._block = (threads, 1, 1, shared_bytes)
        self._cluster = cluster
        attributes = [_ATTRIBUTE.pack(_CLUSTER_DIMENSION, cluster, 1, 1)] if cluster > 1 else []
        if overlap:
            attributes.append(_ATTRIBUTE.pack(_PROGRAMMATIC_SERIALIZATION, 1, 0, 0))
        self._attribute_buffer = ctypes.create_string_buffer(b"".join(attributes))
        self._attributes = (ctypes.addressof(self._attribute_buffer), len(attributes))

        module, self._handle = c_void_p(), c_void_p()
        with _context(self._index):
            _call("cuModuleLoadData", byref(module), cubin)
            _call("cuModuleGetFunction", byref(self._handle), module, name.encode())
            _call("cuFuncSetAttribute", self._handle, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)
            if shares_sm:
                _call("cuFuncSetAttribute", self._handle, _SHARED_CARVEOUT, 100)

    def launch(self, grid: Sequence[int], params: bytes) -> None:
        """Queue the kernel on torch's current stream of its device."""
        stream = torch._C._cuda_getCurrentRawStream(self._index)
        config = _CONFIG.pack(*grid, *self._block, stream, *self._attributes)
        arguments = (config, self._handle, byref(c_char_p(params)), None)
        # Another device may be current, or none yet in this thread.
        if torch._C._cuda_getDevice() != self._index or self._launch(*arguments):
            with _context(self._index):
                _call("cuLaunchKernelEx", *arguments)

    def resident_blocks(self) -> int:
        """Return how many blocks the device holds at once; a cluster must fit in one GPC."""
        attribute = ctypes.create_string_buffer(
            _ATTRIBUTE.pack(_CLUSTER_DIMENSION, self._cluster, 1, 1)
        )
        config = _CONFIG.pack(self._cluster, 1, 1, *self._block, 0, ctypes.addressof(attribute), 1)
        clusters = c_int()
        with _context(self._index):
            _call("cuOccupancyMaxActiveClusters", byref(clusters), self._handle, config)
        return clusters.value * self._cluster


def encode_tensor_map(
    device: torch.device,
    address: int,
    element_bytes: int,
    sizes: Sequence[int],
    byte_strides: Sequence[int],
    box: Sequence[int],
    swizzle: int,
    l2_promotion: int,
) -> bytes:
    """Return a CUtensorMap. Axes are innermost first, and the innermost has no stride."""
    rank = len(sizes)
    buffer = ctypes.create_string_buffer(128 + 64)
    aligned = -(-ctypes.addressof(buffer) // 64) * 64
    with _context(_index_of(device)):
        _call(
            "cuTensorMapEncodeTiled",
            c_void_p(aligned),
            _UNSIGNED_TYPES[element_bytes],
            rank,
            c_void_p(address),
            (c_uint64 * rank)(*sizes),
            (c_uint64 * rank)(*byte_strides),
            (c_uint32 * rank)(*box),
            (c_uint32 * rank)(*[1] * rank),  # element strides
            0,  # no interleaving
            _SWIZZLES[swizzle],
            _L2_PROMOTIONS[l2_promotion],
            0,  # elements out of bounds read as zero
        )
    return ctypes.string_at(aligned, 128)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if (call := getattr(_library(), function, None)) is None:
        raise DriverError(f"the CUDA driver is too old to have {function}")
    if status := call(*arguments):
        name = c_char_p()
        _library().cuGetErrorName(status, byref(name))
        error = MemoryError if status == _OUT_OF_MEMORY else DriverError
        raise error(f"{function} failed with {(name.value or b'%d' % status).decode()}")


def _index_of(device: torch.device) -> int:
    return torch.cuda.current_device() if device.index is None else device.index


@functools.cache
def _primary_context(index: int) -> c_void_p:
    torch.cuda.init()
    device, context = c_int(), c_void_p()
    _call("cuDeviceGet", byref(device), index)
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    return context


@contextlib.contextmanager
def _context(index: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(index))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
