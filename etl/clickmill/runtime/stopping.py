"""This module turns stop signals into a KeyboardInterrupt, and makes sure that it is not lost.

Python raises that exception wherever the main thread happens to be. A finalizer discards it, a
library may catch it, and an extension that is being imported turns it into another error. So a
timer raises it again until the command has stopped.
"""

import signal
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from clickmill.errors import ClickmillError

Result = TypeVar("Result")

DISCARDED_SECONDS = 0.01
"""How soon an interrupt is raised again after it was discarded."""
STUCK_SECONDS = 4
"""How soon it is raised again in any case, since clean-up may hang or a library may keep it."""


@dataclass
class _StopState:
    is_requested: bool = False
    """Whether a stop signal has arrived."""
    is_blocked: bool = False
    """Whether signals are ignored for now."""


_state = _StopState()


def run_stoppable(call: Callable[[], Result], signals: Sequence[int]) -> Result:
    """Runs `call`, and interrupts it with KeyboardInterrupt when one of the signals arrives.

    The call must be the process's whole work. Afterwards the signals are ignored, so that a late
    one cannot change the exit status.
    """
    original_hook = sys.unraisablehook

    def report_unless_stopping(failure: "sys.UnraisableHookArgs") -> None:
        # A stop can leave objects half constructed, and their finalizers then fail.
        if not _state.is_requested:
            original_hook(failure)

    sys.unraisablehook = report_unless_stopping
    try:
        for number in signal.SIGALRM, *signals:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, _interrupt)
        return call()
    except Exception as error:
        if _state.is_requested and not isinstance(error, ClickmillError):
            raise KeyboardInterrupt from None  # A library turned the interrupt into this error.
        raise
    finally:
        _state.is_blocked = True
        for number in signal.SIGALRM, *signals:
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def suppress_stop() -> Iterator[None]:
    """Treats a stop within the block as a normal end, for a process that runs until stopped."""
    try:
        yield
    except KeyboardInterrupt:
        _state.is_blocked = True


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ignores signals during a long clean-up. The block must enforce its own time limit."""
    _state.is_blocked = True
    try:
        yield
    finally:
        _state.is_blocked = False
        if _state.is_requested:
            signal.alarm(STUCK_SECONDS)


def _interrupt(number: int, _: object) -> None:
    if _state.is_blocked:
        return
    # Slurm and impatient users send several signals. Only the timer may interrupt the clean-up.
    if _state.is_requested and number != signal.SIGALRM:
        return
    _state.is_requested = True
    signal.alarm(STUCK_SECONDS)
    raise _self_repeating_interrupt()


def _self_repeating_interrupt() -> KeyboardInterrupt:
    """Returns a KeyboardInterrupt that sets the timer when it is garbage-collected.

    The handler must not keep it in a variable: the traceback holds the handler's frame, which would
    keep the exception alive.
    """
    interrupt = KeyboardInterrupt()
    # KeyboardInterrupt does not support weak references, and `subprocess` would not recognize a
    # subclass. So the finalizer watches an object that only the exception refers to.
    sentinel: set[None] = set()
    vars(interrupt)["sentinel"] = sentinel
    weakref.finalize(sentinel, signal.setitimer, signal.ITIMER_REAL, DISCARDED_SECONDS)
    return interrupt
