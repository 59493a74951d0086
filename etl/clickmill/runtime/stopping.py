"""Turns a command's stop signals into a KeyboardInterrupt, and sees that it gets through.

Python raises it wherever the main thread happens to be. A finalizer drops it, a library may catch
it, and an extension that is being imported turns it into another error.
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

DROPPED_SECONDS = 0.01
"""Until an interruption that was dropped is repeated."""
STUCK_SECONDS = 4
"""Until any is repeated: the cleaning up may hang, or a library may hold on to the error."""


@dataclass
class _Stop:
    is_asked: bool = False
    is_held: bool = False


_stop = _Stop()


def stoppable(call: Callable[[], Result], numbers: Sequence[int]) -> Result:
    """For a process's whole work: afterwards the signals are ignored, and its status stands."""
    report = sys.unraisablehook
    # The finalizers of objects that a stop left half made fail too.
    sys.unraisablehook = lambda failure: None if _stop.is_asked else report(failure)
    try:
        for number in signal.SIGALRM, *numbers:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, _interrupt)
        return call()
    except Exception as error:
        if _stop.is_asked and not isinstance(error, ClickmillError):
            raise KeyboardInterrupt from None
        raise
    finally:
        _stop.is_held = True
        for number in signal.SIGALRM, *numbers:
            signal.signal(number, signal.SIG_IGN)


@contextmanager
def ending_quietly() -> Iterator[None]:
    """For a process whose normal end is a stop."""
    try:
        yield
    except KeyboardInterrupt:
        _stop.is_held = True


@contextmanager
def uninterrupted() -> Iterator[None]:
    """For cleaning up that takes long, and keeps a time limit of its own."""
    _stop.is_held = True
    try:
        yield
    finally:
        _stop.is_held = False
        if _stop.is_asked:
            signal.alarm(STUCK_SECONDS)


def _interrupt(number: int, _: object) -> None:
    # Slurm and impatient people send several. Only the timer may interrupt the cleaning up.
    if _stop.is_held or (_stop.is_asked and number != signal.SIGALRM):
        return
    _stop.is_asked = True
    signal.alarm(STUCK_SECONDS)
    raise _watched_interruption()


def _watched_interruption() -> KeyboardInterrupt:
    """Not a variable of the handler: its frame is in the traceback, and would keep it alive."""
    interruption = KeyboardInterrupt()
    # It has no weak references itself, and `subprocess` would not recognize a subclass.
    witness = vars(interruption)["witness"] = set[None]()
    weakref.finalize(witness, signal.setitimer, signal.ITIMER_REAL, DROPPED_SECONDS)
    return interruption
