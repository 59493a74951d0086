"""Keeps a thread from writing files once the job that it works for has stopped.

A worker process can be killed, but a thread cannot. Without this, a task could still change a
workspace after the job has given up its lease.
"""

import threading
from concurrent.futures import CancelledError

_thread_state = threading.local()


def cancel_writes_when(stopped: threading.Event) -> None:
    """Makes the calling thread's writes fail from the moment that the event is set."""
    _thread_state.stopped = stopped


def check_not_cancelled() -> None:
    """Raises CancelledError if the calling thread's job has stopped."""
    stopped = getattr(_thread_state, "stopped", None)
    if stopped and stopped.is_set():
        raise CancelledError
