"""Runs a command within a time limit, and leaves none of its processes behind."""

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
"""An interrupted command has this long to say where it was, before it is killed."""


@dataclass(frozen=True)
class Ended:
    status: int | None
    """The exit status, or None if the command was stopped before it ended."""
    seconds: float


def importing_from(folder: Path, environment: Mapping[str, str]) -> dict[str, str]:
    """Returns an environment in which Python looks in this folder before any installed package."""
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
    """Runs the command in the checkout, until it ends, its time is up or `stop` is set."""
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
    """Tells whether the child has ended. It is not reaped, so no other process can take its id."""
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        if time.monotonic() >= deadline or (stop and stop.is_set()):
            return False
        time.sleep(POLL_SECONDS)
    return True


def _end_all(process: subprocess.Popen[bytes]) -> None:
    """Ends the child's process group, and those of its descendants that have left the group."""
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
    # A process that is stuck in a GPU's driver does not even end when it is killed.
    with suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
