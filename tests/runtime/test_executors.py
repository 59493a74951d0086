"""A runtime works with any executor, and starts it only when there is work."""

import os
import threading
from concurrent.futures import CancelledError, Future
from contextlib import closing
from functools import partial

import pytest

from clickmill import ResourceError
from clickmill.runtime.backend_choice import BackendChoice
from clickmill.runtime.executors.base import Executor
from clickmill.runtime.progress import Progress
from clickmill.runtime.runtime import Runtime
from clickmill.runtime.settings import RuntimeSettings
from clickmill.runtime.sizing import Capacity
from clickmill.runtime.tasks import Task
from clickmill.storage.files import write_file

SQUARES = [Task(partial(pow, number, 2)) for number in range(3)]


class BackwardsExecutor(Executor):
    """An executor that runs the last task first."""

    def __init__(self):
        self.events = []

    def choose_backend(self):
        return BackendChoice("cpu", "It has no GPU.")

    def capacity(self, part_rows):
        return Capacity(slots=1, slot_bytes=10**9)

    def start(self, part_rows):
        self.events.append("start")

    def run(self, tasks, slots, stage):
        for index in reversed(range(len(tasks))):
            yield index, tasks[index].call(), "far"

    def submit(self, function, *arguments, name, worker=None):
        return partial(function, *arguments)

    def gather(self, futures):
        return [future() for future in futures]

    def on_each_worker(self, function, *arguments):
        return {"far": function(*arguments)}

    def close(self):
        self.events.append("close")


def runtime_with(executor):
    return closing(Runtime(RuntimeSettings(), Progress(quiet=True), executor))


def test_own_executor_starts_once_there_is_work_and_gets_all_of_it():
    executor = BackwardsExecutor()
    with runtime_with(executor) as runtime:
        assert runtime.capacity().slots == 1
        assert list(runtime.run("nothing", [])) == []
        assert executor.events == []
        assert list(runtime.run("square", SQUARES)) == [(2, 4), (1, 1), (0, 0)]
        assert runtime.gather([runtime.submit(abs, -3)]) == [3]
    assert executor.events == ["start", "close"]
    assert runtime.tasks_by_node == {"far": 3}


def test_folder_that_is_shared_after_the_start_is_still_checked(tmp_path):
    class BlindExecutor(BackwardsExecutor):
        """An executor whose worker is on a node that sees none of our files."""

        def spans_nodes(self):
            return True

        def on_each_worker(self, function, markers):
            return {"far": ("node2", markers[0])}

    with runtime_with(BlindExecutor()) as runtime:
        runtime.start()
        runtime.shared_folders.append(tmp_path)
        with pytest.raises(ResourceError, match=f"node2 cannot see {tmp_path}"):
            list(runtime.run("square", SQUARES))


@pytest.mark.parametrize(
    ("settings", "rows", "max_threads", "is_in_process"),
    [
        ({}, 10**6, 0, True),
        ({}, 10**9, 10**4, True),
        ({}, 10**9, 0, False),
        ({"workers": 1}, 1, 10**4, False),
    ],
)
def test_processes_are_started_only_if_asked_for_or_for_many_rows_on_many_cores(
    monkeypatch, settings, rows, max_threads, is_in_process
):
    monkeypatch.setattr("clickmill.runtime.executors.selection.MAX_BUSY_THREADS", max_threads)
    with closing(Runtime(RuntimeSettings(**settings), Progress(quiet=True))) as runtime:
        assert list(runtime.run("small stage", SQUARES[:1])) == [(0, 0)]
        [(_, process_id)] = runtime.run("stage", [Task(os.getpid, weight=rows)])
    assert (process_id == os.getpid()) == is_in_process


def test_task_that_outlives_a_stop_cannot_write(tmp_path, monkeypatch):
    monkeypatch.setattr("clickmill.runtime.executors.threads.JOIN_SECONDS", 0)
    has_started, has_stopped, outcome = threading.Event(), threading.Event(), Future()

    def write_late():
        has_started.set()
        has_stopped.wait()
        try:
            outcome.set_result(write_file(tmp_path / "late/file", [b"rows"]))
        except CancelledError as error:
            outcome.set_result(error)

    with (
        closing(Runtime(RuntimeSettings(), Progress(quiet=True))) as runtime,
        closing(runtime.run("stage", [SQUARES[0], Task(write_late)])) as outcomes,
    ):
        next(outcomes)
        has_started.wait()
    has_stopped.set()
    assert isinstance(outcome.result(10), CancelledError)
    assert not any(tmp_path.iterdir())
