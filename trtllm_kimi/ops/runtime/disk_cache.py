"""Compiled code on disk, kept so that damage, races and unwritable folders do no harm.

A file is named by the digest of its contents, because the driver may crash on a cut or altered
image. Files are published by rename and never deleted, so processes need no lock.
"""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

from trtllm_kimi.log import warn_once


def cache_dir() -> Path | None:
    """Return $TRTLLM_KIMI_CACHE_DIR, or a folder in the user's cache; None without a home."""
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "trtllm_kimi")
    root = os.path.expanduser(os.environ.get("TRTLLM_KIMI_CACHE_DIR") or default)
    if not root.startswith("~"):
        return Path(root)
    warn_once(f"the kernel cache {root!r} names no folder, so the next process will compile again")
    return None


def find(root: Path, key: str) -> bytes | None:
    """Return what was stored under `key`, unless it is missing or damaged."""
    paths = []
    with contextlib.suppress(OSError):
        paths = sorted((root / key).glob("*.cubin"))
    for path in paths:
        with contextlib.suppress(OSError):
            contents = path.read_bytes()
            if path.name == _file_name(contents):
                return contents
    if paths:
        warn_once(f"rebuilding damaged files of the kernel cache {root}")
    return None


def store(root: Path, key: str, contents: bytes) -> None:
    """Write a file, or log once that `root` cannot take it."""
    path = root / key / _file_name(contents)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # In a folder, because a temporary file could be read by its owner alone.
        with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(contents)
            draft.replace(path)
    except OSError as error:
        warn_once(
            f"the kernel cache {root} cannot be written ({error.strerror}), "
            "so the next process will compile again"
        )


def _file_name(contents: bytes) -> str:
    return f"{hashlib.sha256(contents).hexdigest()[:32]}.cubin"
