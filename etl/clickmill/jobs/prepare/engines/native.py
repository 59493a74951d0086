"""The native engine, which fits from the counts alone and writes with clickmill's own kernels.

On the CPU, the rows to write are in staged files. On a GPU they wait in device memory, or in
staged files if they did not fit. Rows that are in neither place are read from the raw files again.
"""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from clickmill.backends import GPU
from clickmill.backends.steps import WRITE
from clickmill.jobs.prepare import tasks
from clickmill.jobs.prepare.engines.base import Engine, FitRequest, PendingFile
from clickmill.jobs.scan.staging import counts_path, part_path
from clickmill.jobs.session import Step
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest
from clickmill.transform import residuals
from clickmill.workspace.journal import TaskResult


@dataclass(frozen=True)
class _ReadyFile:
    """A pending file whose rows are at hand."""

    key: str
    file: PendingFile
    scratch_path: Path
    """The staged part, or only its counts if the codes are on a GPU."""
    gpu_worker: str | None = None
    """The address of the worker whose GPU has the codes. That worker may be lost by now."""


class NativeEngine(Engine):
    """The default engine, which runs on the job's own workers and backend."""

    @property
    def backend(self) -> str | None:
        return self.session.runtime.backend

    @property
    def writes_while_counting(self) -> bool:
        return True

    def fit(self, request: FitRequest) -> TaskResult:
        calls = {fit.column: partial(tasks.fit_column, fit) for fit in request.columns}
        return self._run_column_tasks(request, calls)

    def write(self, files: Mapping[str, PendingFile]) -> dict[str, TaskResult]:
        task_results = self._written_while_reading(files)
        remaining = _without(files, task_results)
        if not remaining:
            return task_results
        self.session.runtime.compare_with_cpu(WRITE)
        task_results |= self._run_write_tasks(_interleave_workers(self._locate_rows(remaining)))
        remaining = _without(files, task_results)
        if any(file.target.transform.rules.has_targets for file in remaining.values()):
            # A target depends on its row's number, which a task that reads rows does not know.
            paths = self.stager.ensure_staged([file.part for file in remaining.values()])
            ready = [
                _ReadyFile(*item, path) for item, path in zip(remaining.items(), paths, strict=True)
            ]
            return task_results | self._run_write_tasks(ready)
        return task_results | self._read_and_write(remaining)

    def _is_on_gpu(self) -> bool:
        return self.session.runtime.backend_choice.backend == GPU

    def _read_and_write(self, files: Mapping[str, PendingFile]) -> dict[str, TaskResult]:
        """Has tasks parse the rows again, and write them without staging them."""
        targets = {file.part.state.day.name: file.target for file in files.values()}
        parts = [file.part for file in files.values()]
        self.stager.read_again(parts, lambda state: targets[state.day.name])
        if self._is_on_gpu() and targets.keys() & self.stager.counted_days:
            self.session.fall_back("Rows that a GPU no longer held were parsed a second time.")
        return self._written_while_reading(files)

    def _written_while_reading(self, files: Mapping[str, PendingFile]) -> dict[str, TaskResult]:
        """Finds the files that reading tasks have written, and records them under their keys."""
        journal = self.work_dir.journal
        paths = {
            key: file.target.path(self.stager.prefix_of(file.part), file.part.part_index)
            for key, file in files.items()
        }
        task_results = {}
        for key, path in paths.items():
            intact = journal.intact_files([path, path.with_suffix(residuals.SUFFIX)])
            if path in intact:
                task_results[key] = TaskResult(intact)
                journal.record(key, task_results[key])
        return task_results

    def _locate_rows(self, files: Mapping[str, PendingFile]) -> list[_ReadyFile]:
        """Returns those of the files whose rows are on a GPU or in a staged part."""
        paths_by_worker = {}
        if self._is_on_gpu():
            paths_by_worker = self.session.runtime.query_workers(tasks.list_parts_on_gpu)
        worker_of = {path: worker for worker, paths in paths_by_worker.items() for path in paths}
        part_paths = {
            key: part_path(self.stager.prefix_of(file.part), file.part.part_index)
            for key, file in files.items()
        }
        intact = self.work_dir.journal.intact_files(part_paths.values())
        ready_files = []
        for key, file in files.items():
            counts_file = counts_path(self.stager.prefix_of(file.part), file.part.part_index)
            if counts_file in worker_of:
                ready_files.append(_ReadyFile(key, file, counts_file, worker_of[counts_file]))
            elif part_paths[key] in intact:
                ready_files.append(_ReadyFile(key, file, part_paths[key]))
        return ready_files

    def _run_write_tasks(self, ready_files: Sequence[_ReadyFile]) -> dict[str, TaskResult]:
        """Runs one task for each file. Returns the results of those that found their rows."""
        journal = self.work_dir.journal

        def on_written(index: int, task_result: TaskResult) -> None:
            ready = ready_files[index]
            if task_result.files and ready.gpu_worker is not None:
                journal.record(ready.key, task_result)
            self.session.workspace.start_flushing(task_result.files)
            ready.scratch_path.unlink(missing_ok=True)

        steps = [self._write_step(ready) for ready in ready_files]
        task_results = self.session.perform(journal, "write", steps, on_written)
        return {
            ready.key: task_result
            for ready, task_result in zip(ready_files, task_results, strict=True)
            if task_result.files
        }

    def _write_step(self, ready: _ReadyFile) -> Step:
        target, part = ready.file.target, ready.file.part
        fold_start = target.transform.fold_start(part.state.counted.key, part.first_row)
        arguments = target, ready.scratch_path, ready.file.staged_path, fold_start
        if ready.gpu_worker is None:
            call = partial(tasks.write_staged_part, *arguments)
            key = ready.key
        else:
            call = partial(tasks.write_part_on_gpu, *arguments)
            # The task writes nothing if its rows are gone, so a later run must not count on it.
            key = digest(ready.key, self.stager.run_id)
        row_count = ready.file.part.rows
        return Step(key, Task(call, weight=row_count, rows=row_count, worker=ready.gpu_worker))


def _without(
    files: Mapping[str, PendingFile], written: Mapping[str, TaskResult]
) -> dict[str, PendingFile]:
    return {key: file for key, file in files.items() if key not in written}


def _interleave_workers(ready_files: Sequence[_ReadyFile]) -> list[_ReadyFile]:
    """Takes the workers in turn, which keeps them all busy even if one GPU has a whole day."""
    by_worker = defaultdict(list)
    for ready in ready_files:
        by_worker[ready.gpu_worker].append(ready)
    rounds = itertools.zip_longest(*by_worker.values())
    return [ready for one_round in rounds for ready in one_round if ready is not None]
