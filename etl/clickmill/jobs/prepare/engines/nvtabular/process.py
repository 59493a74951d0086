"""Starts script.py in NVTabular's environment, and exchanges lines of JSON with it."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clickmill.errors import ResourceError, UsageError
from clickmill.runtime.process import ChildProcess
from clickmill.runtime.tls import Credentials

SCRIPT = Path(__file__).with_name("script.py")
"""The script, which is run by its path because NVTabular's environment has no clickmill."""

_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}


class ScriptProcess:
    """A running script.py, whose docstring lists the messages."""

    def __init__(
        self, python: str, variables: Mapping[str, str], folder: Path, log_path: Path
    ) -> None:
        """Starts the script in `folder`, with `variables` as its environment.

        NVTabular treats paths as glob patterns. Working in `folder` lets it use plain relative
        names, whatever characters the workspace's path has.
        """
        self._python = python
        self._log_path = log_path
        log_path.touch()  # A log that cannot be written must not be blamed on the interpreter.
        try:
            self._child = ChildProcess(
                [python, SCRIPT],
                env={**variables, **_ONE_THREAD},
                log=log_path,
                pipe_stdout=True,
                cwd=folder,
            )
        except OSError as error:
            raise UsageError(
                f"--nvtabular-python {python} cannot be run ({error.strerror}).\n"
                "Name a Python that has NVTabular, or leave the option out to have one built."
            ) from None
        # The certificates are made here, since NVTabular's environment may lack the library.
        self.send(**Credentials.generate().security_options())

    def send(self, **fields: Any) -> None:
        """Sends one message. If the script has died, the next `receive` reports that."""
        self._child.send(json.dumps(fields, default=os.fspath).encode())

    def receive(self) -> dict[str, Any]:
        """Waits for the script's next reply. Raises an error if the script has failed or died."""
        # A container's entry point may print a banner first.
        line = next((line for line in self._child.stdout if line.startswith(b'{"')), None)
        if line is None:
            raise self._failure("it ended without a word")
        reply: dict[str, Any] = json.loads(line)
        if errno := reply.get("errno"):
            raise OSError(errno, os.strerror(errno), f"NVTabular ({self._log_path})")
        if "error" in reply:
            raise self._failure(reply["error"])
        return reply

    def close(self) -> None:
        """Kills the script and its Dask workers."""
        self._child.kill()

    def _failure(self, reason: str) -> ResourceError:
        return ResourceError(
            f"NVTabular failed under {self._python}: {reason.rstrip('.')}.\nSee {self._log_path}. "
            "Run the same command to resume, or use --engine native, which needs less memory and "
            "no other environment."
        )
