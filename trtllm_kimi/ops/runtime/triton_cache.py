"""Puts what Triton compiles for our ops behind `disk_cache`.

Triton's own cache raises if it cannot be written, and hands damaged metadata, cubins and shared
libraries to their loaders. The host process shares Triton with us, so its kernels keep that cache,
and ours get a folder inside it.
"""

import json
import sys
from types import FrameType
from typing import Any

from triton import knobs
from triton.runtime.cache import CacheManager, FileCacheManager

from trtllm_kimi.ops.runtime import disk_cache

_FOLDER = "trtllm_kimi"


def install() -> None:
    """Register the manager, unless the host has chosen one."""
    if knobs.cache.manager_class is None:
        knobs.cache.manager_class = CheckedCacheManager


class CheckedCacheManager(CacheManager):
    """The files of one kernel or launcher. Outside an op, this makes Triton's usual manager."""

    def __new__(cls, key: str, **purpose: bool) -> Any:
        # A fresh set of knobs reads the environment, which may have changed since `install`.
        chosen = type(knobs.cache)().manager_class
        if chosen is None and not any(purpose.values()) and _is_inside_an_op():
            return super().__new__(cls)
        return (chosen or FileCacheManager)(key, **purpose)

    def __init__(self, key: str, **purpose: bool) -> None:
        self._root, self._key = disk_cache.resolve(knobs.cache.dir) / _FOLDER, key

    def get_file(self, filename: str) -> str | None:
        entry = disk_cache.find(self._root, self._key, filename)
        return None if entry is None else str(entry.path)

    def put(self, data: Any, filename: str, binary: bool = True) -> str:
        # As in Triton's manager, the type decides, and `binary` does not.
        contents = data if isinstance(data, bytes) else str(data).encode()
        return str(disk_cache.store(self._root, self._key, filename, contents))

    def get_group(self, filename: str) -> dict[str, str] | None:
        index = disk_cache.find(self._root, self._key, f"{filename}.group")
        if index is None:
            return None
        paths = {name: self.get_file(name) for name in json.loads(index.contents)}
        group = {name: path for name, path in paths.items() if path is not None}
        return group if len(group) == len(paths) else None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        # Names and not paths, so that the cache can be moved.
        return self.put(json.dumps(list(group)), f"{filename}.group")


def _is_inside_an_op() -> bool:
    """Ask the call stack, which costs a launch nothing and is each thread's own."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module = frame.f_globals.get("__name__") or ""
        if module.startswith("trtllm_kimi.ops.") and module != __name__:
            return True
        frame = frame.f_back
    return False
