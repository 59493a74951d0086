"""This module starts and stops the long-running child processes of clickmill."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import IO

STOP_SECONDS = 3
"""How long a child has to exit by default before it is killed."""
WARNING_SIGNALS = signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP
"""The signals by which Slurm may warn of a time limit. It sends them to every process of a step."""
PR_SET_PDEATHSIG = 1
"""The option of Linux's prctl that has a process signalled when its parent dies."""


def module_command(module: str, *arguments: str) -> list[str]:
    """Returns the command that runs a module, without the current directory on its import path."""
    return [sys.executable, "-P", "-m", module, *arguments]


def same_imports() -> dict[str, str]:
    """Returns the variables that make a child import the same copy of clickmill as this process."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def child_environment(variables: Mapping[str, str] | None = None) -> dict[str, str]:
    """Returns this process's environment with `variables` and `same_imports()` added."""
    return {**os.environ, **(variables or {}), **same_imports()}


class ChildProcess:
    """A child process that runs in its own session and reads messages from standard input.

    Because of the session, Ctrl-C reaches only the parent, which decides how its children stop.
    Standard input is a pipe. Unlike arguments, it is hidden from other users, so it can carry
    secrets. It also closes when the parent dies, which tells the child to exit.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        pipe_stdout: bool = False,
        cwd: Path | None = None,
        pass_fds: Sequence[int] = (),
        under_slurm: bool = False,
    ) -> None:
        """Starts the command without waiting for it. Raises OSError if it cannot be run.

        Args:
            command: The program and its arguments.
            env: The child's whole environment. The default is `child_environment()`.
            log: The file to append the child's output to. By default it shares the parent's output.
            pipe_stdout: Whether the parent reads standard output, which then bypasses the log.
            cwd: The child's working directory.
            pass_fds: The file descriptors that the child inherits.
            under_slurm: Whether the child ignores `WARNING_SIGNALS`, and gets SIGTERM when the
                thread that started it ends. This works on Linux only.
        """
        with log.open("ab") if log else contextlib.nullcontext() as log_file:
            self._process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if pipe_stdout else log_file,
                stderr=log_file,
                env=child_environment() if env is None else env,
                cwd=cwd,
                pass_fds=pass_fds,
                start_new_session=True,
                preexec_fn=_slurm_signal_setup() if under_slurm else None,
            )

    @property
    def returncode(self) -> int | None:
        """Returns the exit status (negative for a signal), or None while the child is running."""
        return self._process.poll()

    @property
    def alive(self) -> bool:
        """Returns whether the child is still running."""
        return self.returncode is None

    @property
    def stdout(self) -> IO[bytes]:
        """Returns the child's standard output. The child must have `pipe_stdout`."""
        assert self._process.stdout
        return self._process.stdout

    def send(self, message: bytes = b"") -> None:
        """Writes one line to the child. A dead child is not an error here: `alive` reports it."""
        assert self._process.stdin
        unsent = message + b"\n"
        with contextlib.suppress(BrokenPipeError):
            while unsent:
                written = os.write(self._process.stdin.fileno(), unsent)
                unsent = unsent[written:]

    def read_first_line(self, timeout: float) -> bytes | None:
        """Returns the child's first line, b"" if it exited without one, or None on a timeout."""
        poller = select.poll()
        poller.register(self.stdout, select.POLLIN)
        if not poller.poll(timeout * 1000):
            return None
        return self.stdout.readline()

    def wait(self, timeout: float | None = None) -> int | None:
        """Waits for the child to exit. Returns its status, or None if `timeout` seconds pass."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout)
        return None

    def terminate(self) -> None:
        """Sends SIGTERM to the child, but not to the processes that it started."""
        self._process.terminate()

    def close_stdin(self) -> None:
        """Closes the child's standard input, as the death of the parent would."""
        assert self._process.stdin
        self._process.stdin.close()

    def kill(self) -> None:
        """Kills the child and every process left in its process group, and closes the pipes."""
        # Leaving the context closes the pipes and reaps the child.
        with self._process:
            self.send_sigkill()

    def send_sigkill(self) -> None:
        """Sends SIGKILL to the child's process group, and does not wait for the child to exit."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """Asks the child to exit, waits up to `STOP_SECONDS`, and kills whatever is left."""
        close_all([self])


def close_all(children: Sequence[ChildProcess], timeout: float = STOP_SECONDS) -> None:
    """Sends SIGTERM to all children, waits `timeout` seconds in total, and kills what is left."""
    deadline = time.monotonic() + timeout
    try:
        for child in children:
            child.terminate()
        for child in children:
            child.wait(max(0, deadline - time.monotonic()))
    finally:
        for child in children:
            child.kill()


def kill_all(children: Sequence[ChildProcess]) -> None:
    """Kills all children before waiting for any, so one that is slow to exit delays no other."""
    for child in children:
        child.send_sigkill()
    for child in children:
        child.kill()


def end_with_parent() -> None:
    """Has Linux kill this `ChildProcess` when the thread that started it ends.

    A child needs this if a long call into a library keeps it from watching its standard input.
    """
    import ctypes

    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if select.select([sys.stdin], [], [], 0)[0]:  # The parent has ended already.
        sys.exit(1)


def _slurm_signal_setup() -> Callable[[], None]:
    """Returns the function that a child of a Slurm rank runs between fork and exec."""
    import ctypes

    prctl = ctypes.CDLL(None).prctl  # Loading a library after the fork could deadlock.

    def set_up_signals() -> None:
        prctl(PR_SET_PDEATHSIG, int(signal.SIGTERM))
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for number in WARNING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)

    return set_up_signals
