"""Compilation of a .cu file for sm_90a with NVRTC, behind a disk cache."""

import contextlib
import hashlib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trtllm_kimi.ops.runtime import disk_cache

INCLUDE_DIRS = [Path(__file__).parent / "include" / name for name in ("common", "sm90")]
_FLAGS = (
    "--gpu-architecture=sm_90a",
    "--std=c++20",
    "--device-as-default-execution-space",
    "--generate-line-info",
    "--no-cache",  # the driver's own cache would return an empty log
    "--ptxas-options=-v",
)
_CUBIN = "kernel.cubin"


class BuildError(RuntimeError):
    """A kernel could not be compiled or loaded."""


def cache_dir() -> Path:
    """Return the folder of compiled kernels: $TRTLLM_KIMI_CACHE_DIR, or one in the user's cache."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trtllm_kimi")
    return disk_cache.resolve(os.environ.get("TRTLLM_KIMI_CACHE_DIR") or default)


def headers_of(source: Path) -> dict[str, bytes]:
    """Return, by name, what `source` may include: the shared headers and those beside it."""
    paths = [path for each in (*INCLUDE_DIRS, source.parent) for path in sorted(each.glob("*.cuh"))]
    return {path.name: path.read_bytes() for path in paths}


def build(source: Path, defines: Mapping[str, int]) -> bytes:
    """Return the cubin of `source`, from the cache if a sound copy is there."""
    inputs = (source.read_bytes(), headers_of(source), _flags(defines), _call("nvrtcVersion"))
    digest = hashlib.sha256(repr(inputs).encode()).hexdigest()[:32]
    root, key = cache_dir(), f"{source.stem}-{digest}"
    if entry := disk_cache.find(root, key, _CUBIN):
        return entry.contents
    cubin, _ = compile_cubin(source, defines)
    with contextlib.suppress(OSError):  # the cubin is loaded from memory
        disk_cache.store(root, key, _CUBIN, cubin)
    return cubin


def compile_cubin(source: Path, defines: Mapping[str, int]) -> tuple[bytes, str]:
    """Compile `source`, which needs no GPU. Return the cubin and the log of NVRTC and ptxas."""
    headers = headers_of(source)
    names = [name.encode() for name in headers]
    [program] = _call(
        "nvrtcCreateProgram",
        source.read_bytes(),
        source.name.encode(),
        len(headers),
        list(headers.values()),
        names,
    )
    try:
        flags = _flags(defines)
        try:
            _call("nvrtcCompileProgram", program, len(flags), flags)
        except BuildError as error:
            raise BuildError(f"{source.name} does not compile:\n{_log(program)}") from error
        return _fetch("CUBIN", program), _log(program)
    finally:
        _call("nvrtcDestroyProgram", program)


def _flags(defines: Mapping[str, int]) -> list[bytes]:
    macros = [f"-D{name}={int(value)}" for name, value in sorted(defines.items())]
    return [flag.encode() for flag in (*_FLAGS, *macros)]


def _call(function: str, *arguments: Any) -> list[Any]:
    try:
        from cuda.bindings import nvrtc

        status, *results = getattr(nvrtc, function)(*arguments)
    except (AttributeError, ImportError, OSError, RuntimeError) as error:
        raise BuildError(f"NVRTC could not be loaded: {error}") from error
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
