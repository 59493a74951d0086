"""This module starts a server's worker processes, replaces those that die, and stops them.

uvicorn's `workers=` cannot do this job (tried with 0.58). Its workers run the caller's script again
and outlive a killed parent, it restarts a failing worker for ever, and it needs the main thread.
"""

import signal
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import msgspec

from clickmill.errors import ResourceError
from clickmill.runtime.process import ChildProcess, close_all, module_command
from clickmill.runtime.progress import Progress
from clickmill.serving.settings import STOP_SIGNALS, ServeSettings

WORKER_MODULE = "clickmill.serving.worker"
POLL_SECONDS = 0.2
STOP_SECONDS = 28
"""Workers are killed this long after SIGTERM, which leaves them their 25 s to finish requests."""


def supervise_workers(
    settings: ServeSettings,
    listener: socket.socket,
    copies_folder: Path,
    progress: Progress,
    on_ready: Callable[[], None],
) -> None:
    """Keeps `settings.workers` processes serving on `listener` until a stop signal arrives.

    It calls `on_ready` once all of them are serving, and raises if one cannot start.
    """
    # This lies in the server's temporary folder, so the next server deletes it after a kill.
    metrics_folder = copies_folder.with_name("metrics")
    metrics_folder.mkdir()

    def start(index: int) -> ChildProcess:
        # All workers load the same versions, so only the first one logs its progress.
        worker_settings = replace(settings, quiet=settings.quiet or index > 0)
        return _start_worker(worker_settings, listener, copies_folder, metrics_folder)

    workers: list[ChildProcess] = []
    with _record_stop_signals() as stop_signals:
        try:
            for index in range(settings.workers):
                workers.append(start(index))
            for worker in workers:
                _wait_until_ready(worker, stop_signals)
            if not stop_signals:
                on_ready()
            while not stop_signals:
                time.sleep(POLL_SECONDS)
                for index, worker in enumerate(workers):
                    if worker.alive or stop_signals:
                        continue
                    progress.warn(
                        f"A worker exited with status {worker.returncode}. Starting a new one."
                    )
                    worker.kill()  # This closes its pipes.
                    workers[index] = start(index)
                    _wait_until_ready(workers[index], stop_signals)
        finally:
            listener.close()
            close_all(workers, STOP_SECONDS)


def _start_worker(
    settings: ServeSettings, listener: socket.socket, copies_folder: Path, metrics_folder: Path
) -> ChildProcess:
    """Starts a worker process that inherits `listener`.

    The settings go through its standard input, which keeps the token out of the process list. That
    pipe then stays open, and the worker stops when it closes, so it cannot outlive this process.
    """
    arguments = str(listener.fileno()), str(copies_folder), str(metrics_folder)
    worker = ChildProcess(
        module_command(WORKER_MODULE, *arguments), pipe_stdout=True, pass_fds=[listener.fileno()]
    )
    worker.send(msgspec.json.encode(settings))
    return worker


def _wait_until_ready(worker: ChildProcess, stop_signals: list[int]) -> None:
    """Waits for the line that a worker prints when it is ready, or for a stop signal."""
    while not stop_signals:
        line = worker.read_first_line(POLL_SECONDS)
        if line is None:
            continue
        if not line:
            raise ResourceError("A worker of the server could not start.\nSee its message above.")
        return


@contextmanager
def _record_stop_signals() -> Iterator[list[int]]:
    """Yields a list to which each stop signal is appended.

    A handler that raised an exception instead could be swallowed, or interrupt the shutdown.
    """
    received: list[int] = []
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                previous_handler = signal.signal(number, lambda number, _: received.append(number))
                stack.callback(signal.signal, number, previous_handler)
        yield received
