"""This module defines a task, and lets a running task report its progress."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from clickmill.backends import CPU, BackendSettings, using

Outcome = TypeVar("Outcome")
"""The value that a task returns."""
Listener = Callable[[int, float], None]
"""A function that receives a task's progress: the rows done, and the fraction of the task done."""

REPORT_INTERVAL_SECONDS = 0.25

_current_task = threading.local()


@dataclass(frozen=True)
class Task(Generic[Outcome]):
    """A unit of work for an executor.

    A task runs again if its worker is lost, so running it twice must be harmless. Its outcome
    travels to the client, so it must be small.
    """

    call: Callable[[], Outcome]
    weight: float = 1
    """The task's amount of work relative to the stage's other tasks, in rows if it has any."""
    rows: int = 0
    """The number of rows to show once the task is done, unless it reports its rows itself."""
    worker: str | None = None
    """The address of the worker that must run the task, for as long as that worker lives."""


def on_backend(
    settings: BackendSettings, function: Callable[..., Outcome], *arguments: Any
) -> Outcome:
    """Calls the function with the given backend as this thread's current one."""
    # The CPU backend is the default. Selecting it would load kernels that the task may not need.
    if settings.name == CPU:
        return function(*arguments)
    with using(settings.load()):
        return function(*arguments)


def run_task(call: Callable[[], Any], listener: Listener) -> tuple[Any, int]:
    """Runs a task's call on this thread. Returns its outcome and the rows that it reported."""
    _current_task.listener = listener
    _current_task.reported_at = time.monotonic()
    _current_task.rows = 0
    outcome = call()
    return outcome, _current_task.rows


def report_progress(rows: int, fraction: float) -> None:
    """Reports the total rows that the running task has done, and the fraction of its work.

    This is also where a task stops: it raises CancelledError if the outcome is no longer wanted.
    """
    _current_task.rows = max(rows, _current_task.rows)
    if time.monotonic() - _current_task.reported_at >= REPORT_INTERVAL_SECONDS:
        _current_task.listener(rows, fraction)
        _current_task.reported_at = time.monotonic()
