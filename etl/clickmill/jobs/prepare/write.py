"""Writes the Parquet files that `prepare` lacks, from wherever their rows are.

The CPU's rows are always in staged files. A GPU's wait on the device, or in staged files if they
did not fit. Rows that are in neither place are read again, and on a GPU written by the same task.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clickmill.backends import GPU
from clickmill.backends.steps import WRITE
from clickmill.jobs.prepare import tasks
from clickmill.jobs.scan.count import Part, Stager
from clickmill.jobs.scan.day_state import DayState
from clickmill.jobs.scan.staging import ParquetTarget, counts_path, part_path
from clickmill.jobs.session import Session, Step
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest
from clickmill.workspace.journal import Journal, TaskResult


@dataclass(frozen=True)
class Wanted:
    """A Parquet file that has to be written."""

    source: DayState
    part: Part
    rows: int
    draft: Path


Pending = Mapping[str, Wanted]
"""Files by the keys of their steps."""


@dataclass(frozen=True)
class PartWriter:
    """Has the workers write parts with the native engine."""

    session: Session
    journal: Journal
    stager: Stager
    target_of: Callable[[DayState], ParquetTarget]

    def write(self, pending: Pending) -> dict[str, TaskResult]:
        """Returns a receipt for each file, under its key."""
        task_results = self._written_while_reading(pending)

        def rest() -> Pending:
            return {key: each for key, each in pending.items() if key not in task_results}

        if rest() and self.session.runtime.backend_choice.backend == GPU:
            self.session.runtime.compare_with_cpu(WRITE)
            task_results |= self._from_gpus_and_files(rest())
            parts = [(each.source, each.part) for each in rest().values()]
            self.stager.read_again(parts, self.target_of)
            if any(source.day.name in self.stager.counted_days for source, _ in parts):
                self.session.fall_back("Rows that a GPU no longer held were parsed a second time.")
            return task_results | self._written_while_reading(rest())
        staged = self.stager.staged([(each.source, each.part) for each in rest().values()])
        return task_results | self._write(rest(), dict(zip(rest(), staged, strict=True)), {})

    def _written_while_reading(self, pending: Pending) -> dict[str, TaskResult]:
        paths = {
            key: self._path(self.target_of(each.source).path, each) for key, each in pending.items()
        }
        file_fingerprints = self.journal.intact_files(paths.values())
        task_results = {
            k: TaskResult({path: file_fingerprints[path]})
            for k, path in paths.items()
            if path in file_fingerprints
        }
        for key, task_result in task_results.items():
            self.journal.record(key, task_result)
        return task_results

    def _from_gpus_and_files(self, pending: Pending) -> dict[str, TaskResult]:
        held = self.session.runtime.query_workers(tasks.held_parts)
        holders = {path: worker for worker, paths in held.items() for path in paths}
        in_files = self.journal.intact_files(
            self._path(part_path, each) for each in pending.values()
        )
        staged, workers = {}, {}
        for key, each in pending.items():
            if (path := self._path(counts_path, each)) in holders:
                staged[key], workers[key] = path, holders[path]
            elif (path := self._path(part_path, each)) in in_files:
                staged[key] = path
        # One GPU may hold all of a day. Taking the workers in turn keeps each of them busy.
        by_worker = defaultdict(list)
        for key in staged:
            by_worker[workers.get(key)].append(key)
        order = filter(None, itertools.chain(*itertools.zip_longest(*by_worker.values())))
        return self._write({key: pending[key] for key in order}, staged, workers)

    def _write(
        self, pending: Pending, staged: Mapping[str, Path], workers: Mapping[str, str]
    ) -> dict[str, TaskResult]:
        """`workers` has the holder of each part that waits on a GPU, which may be lost by now."""
        keys, steps = list(pending), []
        for key, each in pending.items():
            write = tasks.write_held_part if key in workers else tasks.write_part
            call = partial(write, self.target_of(each.source), staged[key], each.draft)
            # A step that finds its rows gone writes nothing, so it must not count in a later run.
            step_key = digest(key, self.stager.run) if key in workers else key
            steps.append(Step(step_key, Task(call, each.rows, each.rows, workers.get(key))))

        def written(index: int, task_result: TaskResult) -> None:
            if task_result.files and keys[index] in workers:
                self.journal.record(keys[index], task_result)
            self.session.workspace.start_flushing(task_result.files)
            staged[keys[index]].unlink(missing_ok=True)

        task_results = self.session.perform(self.journal, "write", steps, written)
        return {
            key: task_result
            for key, task_result in zip(keys, task_results, strict=True)
            if task_result.files
        }

    def _path(self, name: Callable[[Path, int], Path], wanted: Wanted) -> Path:
        split, part = wanted.part
        return name(self.stager.prefix(wanted.source, split), part)
