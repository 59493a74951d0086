"""This module lets a job tell its user that it is slow because kernels are being compiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

MESSAGE = "Compiling kernels for this machine. Later commands reuse them."

_listeners: list[Callable[[str], None]] = []


@contextmanager
def announcing_compilation(show: Callable[[str], None]) -> Iterator[None]:
    """Calls `show` with a message, once, if this process compiles a kernel during the block."""
    _listeners.append(show)
    try:
        yield
    finally:
        with suppress(ValueError):  # It has been called and removed.
            _listeners.remove(show)


def announce_compilation() -> None:
    """Tells each listener that has not been told yet."""
    with suppress(IndexError):
        while True:
            _listeners.pop()(MESSAGE)
