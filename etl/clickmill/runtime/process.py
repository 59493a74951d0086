"""The processes that a rank starts. None outlives it, and none acts on Slurm's warning signal."""

import contextlib
import ctypes
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from clickmill.runtime.executors.local import STOP_SECONDS, same_imports

PR_SET_PDEATHSIG = 1
WARNING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP
"""Slurm sends a step's signals to all of its processes."""

_prctl = ctypes.CDLL(None).prctl


class Child:
    def __init__(self, command: Sequence[str], variables: Mapping[str, str], log: Path) -> None:
        with log.open("ab") as output:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                env={**os.environ, **variables, **same_imports()},
                start_new_session=True,
                preexec_fn=_tie_to_parent,
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def tell(self, line: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # `alive` reports it.
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

    def close(self) -> None:
        with self._process:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(STOP_SECONDS)
            with contextlib.suppress(ProcessLookupError):  # Its own children, if it was killed.
                os.killpg(self._process.pid, signal.SIGKILL)


def _tie_to_parent() -> None:
    _prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    for number in WARNING_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
