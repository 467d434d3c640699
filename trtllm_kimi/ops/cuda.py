"""Launching a Hopper kernel whose struct is packed by position, for code outside this package.

The ops use `trtllm_kimi.ops.runtime.cuda`, which names and checks every field.
"""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from trtllm_kimi.ops.runtime import cuda
from trtllm_kimi.ops.runtime.cuda import driver

__all__ = ["Kernel", "tensor_map"]

# A struct is padded to its alignment, which is at most a tensor map's.
_MAX_PADDING = 64


class _Packed(cuda.Struct):
    """A struct of which only the size, before padding, is known."""

    def __init__(self, params: str) -> None:
        self.size = struct.calcsize(params)
        self.pack = struct.Struct(f"{params}{_MAX_PADDING}x").pack

    def assertions(self, function: str) -> str:
        padding = f"sizeof(params_check::struct_of({function})) - {self.size}"
        return f'static_assert({padding} < {_MAX_PADDING}, "its format packs {self.size} bytes");'


class Kernel:
    """Like the runtime's `Kernel`, but `params` is the struct as a native `struct` format."""

    def __init__(
        self,
        source: Path,
        name: str,
        params: str,
        threads: int,
        shared_bytes: int = 0,
        defines: Mapping[str, int] | None = None,
        cluster: int = 1,
        overlap: bool = False,
    ) -> None:
        self._params = _Packed(params)
        file = cuda.Source(source, cuda.SM90, {name: self._params})
        self._kernel = cuda.Kernel(
            file, name, threads, shared_bytes, defines or {}, cluster, overlap
        )
        self.refusal, self.resident_blocks = self._kernel.refusal, self._kernel.resident_blocks

    def launch(
        self, device: torch.device, grid: tuple[int, int, int], *fields: int | float | bytes
    ) -> None:
        """Queue `grid` blocks on torch's current stream. Pointers are given as addresses."""
        self._kernel.function(device).launch(grid, self._params.pack(*fields))


def tensor_map(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> bytes:
    """Return the 128 bytes of what the runtime's `tensor_map` describes."""
    view: Any = cuda.tensor_map(tensor, *args, **kwargs).view
    return driver.encode_tensor_map(tensor.device, tensor.data_ptr(), *view)
