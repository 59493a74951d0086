"""What workers run. Each task reads files, writes whole files, and returns something small."""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from clickmill.backends import BackendSettings, host
from clickmill.storage.files import flush_to_disk
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.journal import TaskResult

_thread = threading.local()
_loading = threading.Lock()
_encoders: dict[str, Encoder] = {}
"""For the run that is writing. Threads share it."""


def begin_activity(activity: str) -> None:
    """A thread keeps its memory between tasks of one activity. Another activity frees it."""
    if getattr(_thread, "activity", None) != activity:
        host().release_scratch()
        _thread.activity = activity
        with _loading:
            for other in _encoders.keys() - {activity}:
                del _encoders[other]


def durably(call: Callable[[], TaskResult]) -> TaskResult:
    """On Lustre, a closed file may be only in its writer's memory, and be lost with that node."""
    task_result = call()
    for path in task_result.files:
        flush_to_disk(path)
    return task_result


def end_job(settings: BackendSettings) -> list[str]:
    """Frees what a job has left on a GPU's worker, and returns the fallbacks that it took."""
    with _loading:
        _encoders.clear()
    return settings.load().end_job()


def for_columns(calls: Mapping[str, Callable[[], TaskResult]]) -> TaskResult:
    begin_activity("merge")
    task_results = {name: call() for name, call in calls.items()}
    files = {
        path: file_fingerprint
        for each in task_results.values()
        for path, file_fingerprint in each.files.items()
    }
    return TaskResult(
        files, {name: task_result.details for name, task_result in task_results.items()}
    )


def shared_encoder(run: str, description: TransformMetadata, transform: Path) -> Encoder:
    # Mapping a large vocabulary anew for each part would cost a page fault for each look-up.
    begin_activity(run)
    with _loading:
        if run not in _encoders:
            _encoders[run] = Encoder(description, transform)
        return _encoders[run]
