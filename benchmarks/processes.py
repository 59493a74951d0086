"""This module runs a command with a time limit, and leaves none of its processes running."""

import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

CHECKOUT = Path(__file__).resolve().parents[1]
POLL_SECONDS = 0.005
GRACE_SECONDS = 3
"""An interrupted command has this long to print its traceback before it is killed."""


@dataclass(frozen=True)
class Ended:
    """The exit status and wall-clock time of a command that finished or was stopped."""

    status: int | None
    """This is the exit status, or None if the command was stopped before it finished."""
    seconds: float


def importing_from(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy of the environment with the folder at the front of PYTHONPATH."""
    paths = filter(None, [str(folder), environment.get("PYTHONPATH")])
    return {**environment, "PYTHONPATH": os.pathsep.join(paths)}


def run_within(
    seconds: float,
    command: Sequence[object],
    *,
    environment: Mapping[str, str],
    stdout: IO[Any],
    stderr: IO[Any],
    stop: threading.Event | None = None,
) -> Ended:
    """Runs the command from the checkout's root until it exits, times out or `stop` is set.

    In every case, any of its processes that are still running are then terminated.
    """
    began = time.monotonic()
    process = subprocess.Popen(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=stdout,
        stderr=stderr,
        cwd=CHECKOUT,
        env=environment,
        start_new_session=True,
    )
    try:
        has_ended = _wait(process.pid, began + seconds, stop)
        taken = time.monotonic() - began
    finally:
        _end_all(process)
    return Ended(process.returncode if has_ended else None, taken)


def _wait(pid: int, deadline: float, stop: threading.Event | None = None) -> bool:
    """Waits for the child until the deadline or `stop`, and returns whether it has exited.

    The child is not reaped, so no other process can reuse its process id.
    """
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if time.monotonic() >= deadline or (stop and stop.is_set()):
            return False
        time.sleep(POLL_SECONDS)
    return True


def _end_all(process: subprocess.Popen[bytes]) -> None:
    """Interrupts and then kills the child's process group, and kills descendants that left it."""
    descendants = []
    with suppress(psutil.Error):
        descendants = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
    _wait(process.pid, time.monotonic() + GRACE_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    for each in descendants:
        with suppress(psutil.Error):
            each.kill()
    # A process that is stuck in the GPU driver does not exit even when it is killed.
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
