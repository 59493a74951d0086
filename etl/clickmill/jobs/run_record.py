"""Writes the folder in runs/ that records what a command was asked for, and how it ended."""

import contextlib
import platform
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from clickmill import __version__
from clickmill.jobs.session import Session
from clickmill.runtime.parallel_time import PARALLEL_TIME
from clickmill.storage import documents
from clickmill.storage.remote.base import without_secrets

RUN_FORMAT = 1


@contextlib.contextmanager
def recording_run(command: str, session: Session) -> Iterator[None]:
    """Sends the session's logs to a new folder, and writes run.json there when the command ends."""
    started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    folder = _create_unique_folder(session.run_folder / f"{started}-{command}")
    session.run_folder = folder
    session.progress.log_file = folder / "log.txt"
    session.runtime.monitor.log = folder / "workers.log"
    outcome = "done"
    started_at = time.monotonic()
    parallel_before = PARALLEL_TIME.seconds
    try:
        yield
    except BaseException as error:
        outcome = "failed" if isinstance(error, Exception) else "stopped"
        session.progress.log(f"{outcome}: {error}")
        raise
    finally:
        record = _record(command, outcome, session)
        record["total_seconds"] = time.monotonic() - started_at
        record["serial_seconds"] = None  # Tasks in other processes are not timed.
        if session.runtime.is_in_process:
            parallel_seconds = PARALLEL_TIME.seconds - parallel_before
            record["serial_seconds"] = record["total_seconds"] - parallel_seconds
        with contextlib.suppress(OSError):
            (folder / "run.json").write_bytes(documents.encode_indented(record))


def _record(command: str, outcome: str, session: Session) -> dict[str, Any]:
    """Returns the content of run.json, which is a stored format."""
    options = {
        name: without_secrets(value) if isinstance(value, str) else value
        for name, value in session.options.given_values().items()
    }
    versions = {"clickmill": __version__, "python": platform.python_version()}
    return {
        "format": RUN_FORMAT,
        "command": command,
        "outcome": outcome,
        "options": options,
        "settings": session.workspace.manifest.request.options,
        "backend": session.runtime.backend,
        "fallbacks": {job: notes for job, notes in session.fallbacks.items() if notes},
        "steps_by_node": dict(session.runtime.tasks_by_node),
        "seconds": session.seconds,
        "stage_seconds": session.progress.stage_seconds,
        "versions": versions | session.runtime.versions,
    }


def _create_unique_folder(path: Path) -> Path:
    """Creates the folder, with -2, -3 and so on after its name if that is taken."""
    folder = path
    number = 1
    while folder.exists():
        number += 1
        folder = Path(f"{path}-{number}")
    folder.mkdir(parents=True)
    return folder
