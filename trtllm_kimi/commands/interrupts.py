"""Ctrl-C that arrives during an import.

Libraries swallow a `KeyboardInterrupt` there, report it as a broken install, or abort in C++.
"""

import _thread
import contextlib
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType

_RETRY_SECONDS = 0.01


@contextlib.contextmanager
def handling_interrupts(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    """Give Ctrl-C to `handler`, unless the caller ignores it or has a handler of its own."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@contextlib.contextmanager
def interrupts_after_imports() -> Iterator[None]:
    """Raise `KeyboardInterrupt` for Ctrl-C as usual, but not before an import has finished."""
    outer = _count_imports(None)
    retries: list[threading.Timer] = []

    def handle(number: int, frame: FrameType | None) -> None:
        while retries:
            retries.pop().cancel()
        if _count_imports(frame) <= outer:
            raise KeyboardInterrupt
        retries.append(threading.Timer(_RETRY_SECONDS, _thread.interrupt_main))
        retries[-1].start()

    with handling_interrupts(handle):
        try:
            yield
        finally:
            if retries:
                retries.pop().cancel()
                raise KeyboardInterrupt


def _count_imports(frame: FrameType | None) -> int:
    files = (each.f_code.co_filename for each, _ in traceback.walk_stack(frame))
    return sum(file.startswith("<frozen importlib") for file in files)
