"""Compilation of a .cu file with NVRTC, behind a disk cache."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from trtllm_kimi.ops.runtime import disk_cache
from trtllm_kimi.ops.runtime.cuda.params import Struct
from trtllm_kimi.ops.runtime.tiers import capability

_INCLUDE_DIR = Path(__file__).parent / "include"
_FLAGS = (
    "--std=c++20",
    "--device-as-default-execution-space",
    "--generate-line-info",
    "--ptxas-options=-v",
)


class BuildError(RuntimeError):
    """A kernel could not be compiled or loaded."""


class Arch(NamedTuple):
    """A GPU architecture that kernels are written for."""

    target: str  # as NVRTC names it
    capability: tuple[int, int]
    headers: str  # its folder in include/

    def runs_on(self, device: torch.device) -> bool:
        return capability(device) == self.capability


SM90 = Arch("sm_90a", (9, 0), "sm90")


class Source(NamedTuple):
    """A .cu file, the architecture that it is written for, and each function's struct."""

    path: Path
    arch: Arch
    functions: Mapping[str, Struct]

    def text(self) -> bytes:
        """Return the file, followed by the assertions on its structs."""
        checks = "".join(params.assertions(name) for name, params in self.functions.items())
        return self.path.read_bytes() + f"\n#include <params_check.cuh>\n{checks}".encode()

    def include_dirs(self) -> tuple[Path, ...]:
        """Return the folders whose .cuh files it may include, by name alone."""
        return _INCLUDE_DIR / "common", _INCLUDE_DIR / self.arch.headers, self.path.parent

    def headers(self) -> dict[str, bytes]:
        paths = [path for folder in self.include_dirs() for path in sorted(folder.glob("*.cuh"))]
        return {path.name: path.read_bytes() for path in paths}


def build(source: Source, defines: Mapping[str, int]) -> bytes:
    """Return the cubin of `source`, from the cache if a sound copy is there."""
    inputs = (source.text(), source.headers(), _flags(source.arch, defines), _call("nvrtcVersion"))
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    root, key = disk_cache.cache_dir(), f"{source.path.stem}-{digest}"
    if root and (cubin := disk_cache.find(root, key)):
        return cubin
    cubin, _ = compile_cubin(source, defines)
    if root:
        disk_cache.store(root, key, cubin)
    return cubin


def compile_cubin(source: Source, defines: Mapping[str, int]) -> tuple[bytes, str]:
    """Compile `source`, which needs no GPU. Return the cubin and the log of NVRTC and ptxas."""
    headers = source.headers()
    names = [name.encode() for name in headers]
    [program] = _call(
        "nvrtcCreateProgram",
        source.text(),
        source.path.name.encode(),
        len(headers),
        list(headers.values()),
        names,
    )
    try:
        flags = _flags(source.arch, defines)
        try:
            _call("nvrtcCompileProgram", program, len(flags), flags)
        except BuildError as error:
            raise BuildError(f"{source.path.name} does not compile:\n{_log(program)}") from error
        return _fetch("CUBIN", program), _log(program)
    finally:
        _call("nvrtcDestroyProgram", program)


def _flags(arch: Arch, defines: Mapping[str, int]) -> list[bytes]:
    flags = [f"--gpu-architecture={arch.target}", *_FLAGS]
    if _call("nvrtcVersion") >= [12, 9]:
        flags.append("--no-cache")  # the cache that came with 12.9 would return an empty log
    flags += [f"-D{name}={int(value)}" for name, value in sorted(defines.items())]
    return [flag.encode() for flag in flags]


def _call(function: str, *arguments: Any) -> list[Any]:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*arguments)
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        raise BuildError(f"NVRTC could not be loaded: {error}") from error
    if status == nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY:
        raise MemoryError(f"{function} ran out of host memory")
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise BuildError(f"{function} failed with {status.name}")
    return results


def _fetch(what: str, program: Any) -> bytes:
    [size] = _call(f"nvrtcGet{what}Size", program)
    buffer = bytearray(size)
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _log(program: Any) -> str:
    return _fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
