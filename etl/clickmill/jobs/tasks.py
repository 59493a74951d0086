"""Helpers for the tasks that workers run.

A task reads files, writes whole files, and returns something small. Each command keeps its own
tasks in its folder.
"""

import threading
from collections.abc import Callable, Mapping
from pathlib import Path

from clickmill.backends import BackendSettings, host
from clickmill.storage.files import flush_to_disk
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.journal import TaskResult

_thread_state = threading.local()
_encoders_lock = threading.Lock()
_encoders: dict[str, Encoder] = {}
"""The encoder of the run that is writing, by the run's id. A worker's threads share it.

It is replaced in the rare run that also writes a file with another generation of its transform.
"""


def begin_activity(activity: str) -> None:
    """Frees the memory of this thread's previous task, unless that had the same activity.

    An activity is any name for a series of similar tasks, which reuse each other's buffers.
    """
    if getattr(_thread_state, "activity", None) != activity:
        host().release_scratch()
        _thread_state.activity = activity
        with _encoders_lock:
            for other in _encoders.keys() - {activity}:
                del _encoders[other]


def run_and_flush(call: Callable[[], TaskResult]) -> TaskResult:
    """Runs a task, and flushes the files that it wrote to disk.

    On Lustre, a closed file may exist only in its writer's memory, and be lost with that node.
    """
    task_result = call()
    for path in task_result.files:
        flush_to_disk(path)
    return task_result


def release_encoders() -> None:
    """Unmaps the vocabularies that tasks have loaded in this process."""
    with _encoders_lock:
        _encoders.clear()


def end_job(settings: BackendSettings) -> list[str]:
    """Frees what a job has left on a GPU's worker, and returns the fallbacks that it took."""
    release_encoders()
    return settings.load().end_job()


def run_columns(calls: Mapping[str, Callable[[], TaskResult]]) -> TaskResult:
    """Runs one call for each column, and returns all their files, and their details by column."""
    begin_activity("merge")
    results = {column: call() for column, call in calls.items()}
    files = dict(item for result in results.values() for item in result.files.items())
    details = {column: result.details for column, result in results.items()}
    return TaskResult(files, details)


def shared_encoder(run: str, description: TransformMetadata, transform: Path) -> Encoder:
    """Returns the run's encoder, which each worker process loads only once.

    Mapping a large vocabulary again for each part would cost a page fault for each look-up.
    """
    begin_activity(run)
    with _encoders_lock:
        if run not in _encoders or _encoders[run].metadata.fingerprint != description.fingerprint:
            _encoders[run] = Encoder(description, transform)
        return _encoders[run]
