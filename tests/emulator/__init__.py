"""Runs the Hopper kernels on CPU tensors: the same .cu files and launchers, built by g++.

`include/` holds a twin of each PTX wrapper. Every CUDA thread is a fiber. To expose missing
synchronisation, warps run in random order and each as far ahead as it can, asynchronous work
happens as late as it may, and shared memory starts as NaN. Deadlocks, misaligned or stray shared
addresses and misused barriers raise `EmulationError`. Not modelled: proxy fences, register
budgets, the error of approximate functions and the matrix units' rounding.
"""

import contextlib
import ctypes
import hashlib
import os
import shutil
import struct
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from trtllm_kimi.ops.runtime import disk_cache, tiers
from trtllm_kimi.ops.runtime.cuda import compiler, driver, kernel

INCLUDE_DIR = Path(__file__).parent / "include"
_FLAGS = [
    *("-std=c++20", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-fno-gnu-unique"),
    *("-fno-strict-aliasing", "-U_FORTIFY_SOURCE", "-Wno-unknown-pragmas", "-Wno-psabi"),
    "-Wno-invalid-offsetof",
]
# Under scripts/memcheck, a tensor's storage has guarded ends. Fibers' stacks get no guards.
if "libasan" in os.environ.get("LD_PRELOAD", ""):
    _FLAGS += ["-fsanitize=address", "--param=asan-stack=0", "-g1"]


class EmulationError(Exception):
    """The kernel did something that would hang or fault on a GPU."""


@contextlib.contextmanager
def emulate_hopper(seed=0):
    """Force the Hopper tier and run its kernels on the CPU. `seed` picks the order of warps."""
    if shutil.which("g++") is None:
        pytest.skip("the emulator needs g++")
    with (
        mock.patch.object(_Function, "seed", seed),
        mock.patch.object(kernel, "load_function", _Function),
        mock.patch.object(driver, "encode_tensor_map", _encode_tensor_map),
        mock.patch.object(compiler.Arch, "runs_on", lambda arch, device: arch is compiler.SM90),
        tiers.force_tier(tiers.Tier.HOPPER),
    ):
        yield


class _Function:
    """Stands in for `driver.Function`."""

    seed = 0

    def __init__(self, variant, device):
        assert device.type == "cpu", "the emulator takes CPU tensors"
        self._variant = variant
        self._resident = tiers.multiprocessor_count(device)
        self._emulate = ctypes.CDLL(str(_build(variant)))[f"emulate_{variant.name}"]
        self._emulate.restype = ctypes.c_char_p

    def launch(self, grid, params):
        variant = self._variant
        assert min(grid) > 0 and max(grid[1:]) < 2**16 and grid[0] % variant.cluster == 0, grid
        assert variant.shared_bytes <= 227 * 1024
        block = (variant.threads, variant.shared_bytes, variant.cluster)
        launch = struct.pack("8I", *grid, *block, self._resident, self.seed)
        if fault := self._emulate(launch, params):
            raise EmulationError(f"{variant.name}: {fault.decode()}")

    def resident_blocks(self):
        return self._resident


def _build(variant):
    """Compile all functions of the kernel's file into a library, kept beside the cubins."""
    flags = [*_FLAGS, *(f"-D{name}={int(value)}" for name, value in variant.defines.items())]
    twins = [path.read_bytes() for path in sorted(INCLUDE_DIR.iterdir())]
    source = variant.source
    text = source.text() + (INCLUDE_DIR / "entry.cpp").read_bytes()
    text += "".join(f"EMULATE({name})\n" for name in source.functions).encode()
    inputs = (text, source.headers(), twins, flags)
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    library = disk_cache.cache_dir() / "emulator" / f"{source.path.stem}-{key}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        draft = library.with_suffix(f".{os.getpid()}")
        folders = (INCLUDE_DIR, *source.include_dirs())
        command = ["g++", *flags, *(f"-I{folder}" for folder in folders), "-o", draft]
        command += ["-include", "builtins.h", "-x", "c++", "-"]
        result = subprocess.run(command, input=text, capture_output=True)
        if result.returncode:
            raise EmulationError(f"{source.path.name} does not compile:\n{result.stderr.decode()}")
        draft.replace(library)
    return library


def _encode_tensor_map(device, address, element_bytes, sizes, strides, box, swizzle, l2_promotion):
    """Apply the driver's rules and pack the `BoxLayout` of ptx_copy.cuh."""
    rank, width = len(sizes), box[0] * element_bytes
    assert len(box) == len(strides) + 1 == rank <= 5
    assert address % 16 == 0 and width % 16 == 0 and swizzle in (0, width)
    assert all(0 < size < 2**32 for size in sizes) and all(0 < size <= 256 for size in box)
    assert all(stride % 16 == 0 and 0 <= stride < 2**40 for stride in strides)
    unused = [1] * (5 - rank)
    axes = (element_bytes, *strides, *unused, *sizes, *unused, *box, *unused)
    return struct.pack("P5q5I5I2I", address, *axes, rank, swizzle).ljust(128, b"\0")
