"""This module starts a server's worker processes, replaces those that die, and stops them.

uvicorn's `workers=` cannot do this job (tried with 0.58). Its workers run the caller's script again
and outlive a killed parent, it restarts a failing worker for ever, and it needs the main thread.
"""

import os
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from multiprocessing import connection
from pathlib import Path

import msgspec

from clickmill.errors import ResourceError
from clickmill.runtime.process import module_command, same_imports
from clickmill.runtime.progress import Progress
from clickmill.serving.settings import STOP_SIGNALS, ServeSettings

WORKER_MODULE = "clickmill.serving.worker"
POLL_SECONDS = 0.2
STOP_SECONDS = 28
"""Workers are killed this long after SIGTERM, which leaves them their 25 s to finish requests."""

Worker = subprocess.Popen[bytes]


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

    def start(index: int) -> Worker:
        # All workers load the same versions, so only the first one logs its progress.
        worker_settings = replace(settings, quiet=settings.quiet or index > 0)
        return _start_worker(worker_settings, listener, copies_folder, metrics_folder)

    workers: list[Worker] = []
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
                    if worker.poll() is None or stop_signals:
                        continue
                    with worker:  # Leaving the block closes its pipes.
                        progress.warn(
                            f"A worker exited with status {worker.returncode}. Starting a new one."
                        )
                    workers[index] = start(index)
                    _wait_until_ready(workers[index], stop_signals)
        finally:
            listener.close()
            _stop_workers(workers)


def _start_worker(
    settings: ServeSettings, listener: socket.socket, copies_folder: Path, metrics_folder: Path
) -> Worker:
    """Starts a worker process that inherits `listener`.

    The settings go through its standard input, which keeps the token out of the process list. That
    pipe then stays open, and the worker stops when it closes, so it cannot outlive this process.
    """
    arguments = str(listener.fileno()), str(copies_folder), str(metrics_folder)
    worker = subprocess.Popen(
        module_command(WORKER_MODULE, *arguments),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | same_imports(),
        pass_fds=[listener.fileno()],
        start_new_session=True,
    )
    assert worker.stdin
    os.write(worker.stdin.fileno(), msgspec.json.encode(settings) + b"\n")
    return worker


def _wait_until_ready(worker: Worker, stop_signals: list[int]) -> None:
    """Waits for the line that a worker prints when it is ready, or for a stop signal."""
    assert worker.stdout
    while not stop_signals:
        if connection.wait([worker.stdout.fileno()], POLL_SECONDS):
            if worker.stdout.readline():
                return
            raise ResourceError("A worker of the server could not start.\nSee its message above.")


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


def _stop_workers(workers: list[Worker]) -> None:
    deadline = time.monotonic() + STOP_SECONDS
    for worker in workers:
        worker.terminate()
    for worker in workers:
        with worker:
            with suppress(subprocess.TimeoutExpired):
                worker.wait(max(0, deadline - time.monotonic()))
            worker.kill()
