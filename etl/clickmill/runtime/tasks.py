"""A unit of work, and how it speaks to the client while it runs."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from clickmill.backends import CPU, BackendSettings, using
from clickmill.runtime.executors.external import node_name

Outcome = TypeVar("Outcome")

REPORT_INTERVAL_SECONDS = 0.25

_running = threading.local()


@dataclass(frozen=True)
class Task(Generic[Outcome]):
    """Running a task twice must be harmless, and its outcome must be small."""

    call: Callable[[], Outcome]
    weight: float = 1
    """Its share of the stage's work, in any unit."""
    rows: int = 0
    """What to show once it is done, unless it reports its rows itself."""
    worker: str | None = None
    """The address of the worker that must run it, for as long as that worker lives."""


def on_backend(
    settings: BackendSettings, function: Callable[..., Outcome], *arguments: Any
) -> Outcome:
    if settings.name == CPU:  # Such a task may need no kernel, and then loads none.
        return function(*arguments)
    with using(settings.load()):
        return function(*arguments)


def run_task(call: Callable[[], Any], listener: Callable[[int, float], None]) -> tuple[Any, int]:
    """The outcome, and the rows that the task reported."""
    _running.listener, _running.reported_at, _running.rows = listener, time.monotonic(), 0
    return call(), _running.rows


def report(rows: int, share: float) -> None:
    """Tell how far the running task is. This is also where it stops, if its client has left."""
    _running.rows = max(rows, _running.rows)
    if time.monotonic() - _running.reported_at >= REPORT_INTERVAL_SECONDS:
        _running.listener(rows, share)
        _running.reported_at = time.monotonic()


def run_on_worker(
    call: Callable[[], Any], listener: Callable[[int, float], None]
) -> tuple[Any, int, str]:
    """`run_task`, and the node that ran it."""
    return *run_task(call, listener), node_name()


def tell_client(topic: str, index: int, rows: int, share: float) -> None:
    """The listener on a Dask worker."""
    from distributed import get_worker

    worker = get_worker()
    state = worker.state.tasks.get(worker.get_current_task())
    if state is None or state.state == "cancelled":
        raise CancelledError
    worker.log_event(topic, (index, rows, share))
