"""Talks to the script that runs in NVTabular's environment."""

import contextlib
import json
import os
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clickmill.errors import ResourceError, UsageError
from clickmill.runtime.tls import Credentials

SCRIPT = Path(__file__).with_name("script.py")


class Script:
    def __init__(self, python: str, variables: Mapping[str, str], folder: Path, log: Path) -> None:
        """NVTabular reads paths as patterns, so it works in `folder` and gets names within it."""
        self._python, self._log = python, log
        threads = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        with log.open("ab") as errors:
            try:
                self._process = subprocess.Popen(
                    [python, SCRIPT],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=errors,
                    cwd=folder,
                    env={**variables, **threads},
                    start_new_session=True,
                )
            except OSError as error:
                raise UsageError(
                    f"--nvtabular-python {python} cannot be run ({error.strerror}).\n"
                    "Name a Python that has NVTabular, or leave the option out to have one built."
                ) from None
        # NVTabular's environment may lack the library that makes certificates.
        self.order(**Credentials.generate().security_options())

    def order(self, **order: Any) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # The answer reports it.
            self._process.stdin.write(f"{json.dumps(order, default=os.fspath)}\n".encode())
            self._process.stdin.flush()

    def answer(self) -> dict[str, Any]:
        assert self._process.stdout
        # A container's entry point may print a banner first.
        line = next((line for line in self._process.stdout if line.startswith(b'{"')), None)
        found: dict[str, Any] = json.loads(line) if line else {"error": "it ended without a word"}
        if found.get("errno"):
            raise OSError(found["errno"], os.strerror(found["errno"]), f"NVTabular ({self._log})")
        if "error" in found:
            raise ResourceError(
                f"NVTabular failed under {self._python}: {found['error'].rstrip('.')}.\nSee "
                f"{self._log}. The same command continues, and --engine native needs less memory "
                "and no other environment."
            )
        return found

    def close(self) -> None:
        with contextlib.suppress(ProcessLookupError, BrokenPipeError), self._process:
            os.killpg(self._process.pid, signal.SIGKILL)
