"""One variant of a CUDA kernel: built on first use, then launched with little host work."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

from trtllm_kimi.ops.runtime.cuda import compiler, driver

# A struct is padded to its alignment, which is at most a tensor map's.
_MAX_PADDING = 64


@dataclass(eq=False)
class Kernel:
    """A function declared `KERNEL(threads, blocks) name(PARAMS(Struct) p)` in a .cu file.

    Making one does no work. Keep it, as it holds the loaded code.

    Attributes:
        source: The .cu file. It may include <ptx.cuh> and the .cuh files beside it.
        name: The function's name.
        params: The fields of its struct as a native `struct` format: "128s" is a tensor map
            (these come first, being aligned to 64 bytes), "P" a pointer, "q" an i64.
        threads: The threads of a block.
        shared_bytes: A block's dynamic shared memory.
        defines: Macros that select the variant.
        cluster: The blocks of a cluster, along x.
        overlap: Let it start before the stream's previous kernel ends. It must then call
            `wait_for_previous_kernel()` before it touches global memory.
    """

    source: Path
    name: str
    params: str
    threads: int
    shared_bytes: int = 0
    defines: Mapping[str, int] = field(default_factory=dict)
    cluster: int = 1
    overlap: bool = False
    _loaded: dict[torch.device, tuple[driver.Function, struct.Struct]] = field(
        default_factory=dict, init=False, repr=False
    )
    _failures: dict[torch.device, str] = field(default_factory=dict, init=False, repr=False)

    def refusal(self, device: torch.device) -> str | None:
        """Build and load the kernel, once. Return why that failed, or None."""
        if device not in self._loaded and device not in self._failures:
            try:
                self._load(device)
            except (compiler.BuildError, driver.DriverError, OSError) as error:
                self._failures[device] = f"{self.name} could not be built: {error}"
        return self._failures.get(device)

    def launch(
        self, device: torch.device, grid: tuple[int, int, int], *fields: int | float | bytes
    ) -> None:
        """Queue `grid` blocks on torch's current stream. Pointers are given as addresses."""
        function, layout = self._loaded.get(device) or self._load(device)
        function.launch(grid, layout.pack(*fields))

    def resident_blocks(self, device: torch.device) -> int:
        """Return how many blocks the device can run at once. This asks the driver: keep it."""
        function, _ = self._loaded.get(device) or self._load(device)
        return function.resident_blocks()

    def _load(self, device: torch.device) -> tuple[driver.Function, struct.Struct]:
        function = load_function(self, device)
        packed = struct.calcsize(self.params)
        padding = function.params_bytes - packed
        if not 0 <= padding < _MAX_PADDING:
            raise compiler.BuildError(
                f"{self.name} takes {function.params_bytes} bytes, but its format packs {packed}"
            )
        # On a slice of a GPU, a kernel may load and yet have no room for one cluster.
        if function.resident_blocks() == 0:
            raise compiler.BuildError(f"{device} has no room for {self.name}'s blocks")
        self._loaded[device] = function, struct.Struct(f"{self.params}{padding}x")
        return self._loaded[device]


def load_function(kernel: Kernel, device: torch.device) -> driver.Function:
    """Compile `kernel`, or find it in the disk cache, and load it on `device`."""
    return driver.Function(
        compiler.build(kernel.source, kernel.defines),
        kernel.name,
        device,
        threads=kernel.threads,
        shared_bytes=kernel.shared_bytes,
        cluster=kernel.cluster,
        overlap=kernel.overlap,
    )
