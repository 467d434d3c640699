"""What the current thread has forced or overridden, and the launches remembered under that."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any


@dataclasses.dataclass(frozen=True)
class Scope:
    """A remembered launch depends on the first two fields, so each scope has its own memos."""

    forced: str | None = None
    overrides: Mapping[object, Any] = dataclasses.field(default_factory=dict)
    memos: dict[object, Any] = dataclasses.field(default_factory=dict, init=False)


_SHARED = Scope()
_scope = ContextVar("trtllm_kimi.scope", default=_SHARED)
current_scope = _scope.get


@contextlib.contextmanager
def changed_scope(**changes: Any) -> Iterator[None]:
    """Replace some of the scope's fields inside the block, for this thread alone."""
    token = _scope.set(dataclasses.replace(current_scope(), **changes))
    try:
        yield
    finally:
        _scope.reset(token)
