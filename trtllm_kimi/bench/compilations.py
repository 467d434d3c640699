"""Noticing when a kernel is built."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

from trtllm_kimi.ops.runtime.cuda import kernel


@contextlib.contextmanager
def record_compilations() -> Iterator[list[str]]:
    """List the kernel variants first used inside the block, compiled or read from a disk cache."""
    from triton import knobs

    names: list[str] = []
    load_function = kernel.load_function

    def note_triton(**event: Any) -> None:
        names.append(event["repr"])

    def note_cuda(variant: kernel.Kernel, device: Any) -> Any:
        names.append(f"{variant.name} {dict(variant.defines)}")
        return load_function(variant, device)

    with knobs.runtime.scope(), mock.patch.object(kernel, "load_function", note_cuda):
        knobs.runtime.jit_cache_hook = note_triton
        yield names
