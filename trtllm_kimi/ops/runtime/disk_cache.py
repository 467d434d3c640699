"""Files of compiled code, kept so that damage, races and unwritable folders do no harm.

A file's name starts with the digest of its contents, because a loader may crash on a cut or altered
image. Files are published by rename and never deleted, so processes need no lock.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

from trtllm_kimi.log import warn_once


class Entry(NamedTuple):
    """A sound file."""

    path: Path
    contents: bytes


def find(root: Path, key: str, name: str) -> Entry | None:
    """Return what was stored under `key` and `name`, unless it is missing or damaged."""
    paths = [path for path in _listing(root / key) if path.name.partition("-")[2] == name]
    for path in paths:
        with contextlib.suppress(OSError):
            contents = path.read_bytes()
            if path.name == _file_name(name, contents):
                return Entry(path, contents)
    if paths:
        warn_once(f"rebuilding damaged files of the kernel cache {root}")
    return None


def store(root: Path, key: str, name: str, contents: bytes) -> Path:
    """Write a file and return its path, which is a temporary one if `root` cannot take it.

    Raises:
        OSError: No temporary file can be written either.
    """
    file_name = _file_name(name, contents)
    try:
        return _publish(root / key / file_name, contents)
    except OSError as error:
        warn_once(
            f"the kernel cache {root} cannot be written ({error.strerror}), "
            "so the next process will compile again"
        )
    return _publish(Path(_private_folder().name, key, file_name), contents)


def resolve(root: str) -> Path:
    """Return a cache's folder: a temporary one if it is unset, or in a home that is unknown."""
    expanded = os.path.expanduser(root)
    if expanded and not expanded.startswith("~"):
        return Path(expanded)
    warn_once(f"the kernel cache {root!r} names no folder, so the next process will compile again")
    return Path(_private_folder().name)


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _file_name(name: str, contents: bytes) -> str:
    return f"{hashlib.sha256(contents).hexdigest()[:32]}-{name}"


def _publish(path: Path, contents: bytes) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    # In a folder, because a temporary file could be read by its owner alone.
    with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as folder:
        draft = Path(folder, path.name)
        draft.write_bytes(contents)
        draft.replace(path)
    return path


@functools.cache
def _private_folder() -> tempfile.TemporaryDirectory:
    """Return a folder that lasts as long as the process."""
    return tempfile.TemporaryDirectory(prefix="trtllm_kimi-", ignore_cleanup_errors=True)
