"""One variant of a CUDA kernel: built on first use, then launched with little host work."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trtllm_kimi.ops.runtime.cuda import compiler, driver
from trtllm_kimi.ops.runtime.cuda.launch import Launch, Launcher

loaded_variants: list[str] = []


@dataclass(eq=False)
class Kernel:
    """A function declared `KERNEL(threads, blocks) name(PARAMS(Struct) p)` in a .cu file.

    Making one does no work. Keep it, as it holds the loaded code.

    Attributes:
        source: The file, with its architecture and its functions' structs.
        name: The function's name.
        threads: The threads of a block.
        shared_bytes: A block's dynamic shared memory.
        defines: Macros that select the variant.
        cluster: The blocks of a cluster, along x.
        overlap: Let it start before the stream's previous kernel ends. It must then call
            `wait_for_previous_kernel()` before it touches global memory.
        shares_sm: Set the SM up with all its shared memory, so that another kernel's block fits.
    """

    source: compiler.Source
    name: str
    threads: int
    shared_bytes: int = 0
    defines: Mapping[str, int] = field(default_factory=dict)
    cluster: int = 1
    overlap: bool = False
    shares_sm: bool = False
    _loaded: dict[torch.device, driver.Function] = field(
        default_factory=dict, init=False, repr=False
    )
    _failures: dict[torch.device, str] = field(default_factory=dict, init=False, repr=False)

    def refusal(self, device: torch.device) -> str | None:
        """Build and load the kernel, once. Return why that failed, or None.

        After a lack of memory, which may pass, the next call tries again.
        """
        if device in self._loaded or device in self._failures:
            return self._failures.get(device)
        try:
            self.function(device)
        except MemoryError as error:
            return f"{self.name} could not be loaded for now: {error}"
        except (compiler.BuildError, driver.DriverError, OSError) as error:
            self._failures[device] = f"{self.name} could not be built: {error}"
        return self._failures.get(device)

    def bind(self, device: torch.device, grid: tuple[int, int, int], /, **fields: Any) -> Launch:
        """Describe a launch of `grid` blocks, with a value for every field of the struct."""
        params, values = self.source.functions[self.name], list[Any]()
        params.flatten(fields, values)
        return Launch(self.function(device), device, grid, params, values)

    def launch(self, device: torch.device, grid: tuple[int, int, int], /, **fields: Any) -> None:
        """Queue a launch on torch's current stream."""
        Launcher.once([self.bind(device, grid, **fields)])

    def resident_blocks(self, device: torch.device) -> int:
        """Return how many blocks the device can run at once. This asks the driver: keep it."""
        return self.function(device).resident_blocks()

    def function(self, device: torch.device) -> driver.Function:
        """Return the loaded code, building it on first use."""
        if device not in self._loaded:
            function = load_function(self, device)
            # On a slice of a GPU, a kernel may load and yet have no room for one cluster.
            if function.resident_blocks() == 0:
                raise compiler.BuildError(f"{device} has no room for {self.name}'s blocks")
            self._loaded[device] = function
            loaded_variants.append(f"{self.name} {dict(self.defines)}")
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
        shares_sm=kernel.shares_sm,
    )
