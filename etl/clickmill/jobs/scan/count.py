"""Counts the values of each day in one pass over its raw files.

Tasks count each part, and save the result in a scratch file, which is called staging the part. More
tasks then merge the counts of a day's parts into the counts of that day.
"""

import itertools
import shutil
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import msgspec

from clickmill.backends import GPU
from clickmill.backends.steps import COUNT, PARSE, READ, WRITE
from clickmill.counts.merging import plan_merge
from clickmill.counts.parts import PartSummary
from clickmill.counts.runs import FIRST_ROWS_SUFFIX
from clickmill.jobs.scan import tasks
from clickmill.jobs.scan.counted_day import part_start_rows, schema_tags, summarize_day
from clickmill.jobs.scan.day_state import DayPart, DayState
from clickmill.jobs.scan.staging import (
    STAGED_PARQUET_SUFFIX,
    ParquetTarget,
    StagedSplit,
    StagingTask,
    counts_path,
    part_path,
)
from clickmill.jobs.session import Session, Step
from clickmill.runtime.tasks import Task
from clickmill.storage import array_file
from clickmill.storage.documents import digest
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.work_directory import WorkDirectory

TargetOf = Callable[[DayState], ParquetTarget | None]
"""A function that says where to write a day's Parquet while it is read, or None to stage it."""


@dataclass(frozen=True)
class _SplitRequest:
    """An input split that has to be read."""

    state: DayState
    split_index: int
    only_parts: list[int] | None = None
    """The parts whose rows are needed again, or None to count all parts."""


class Stager:
    """Reads raw days into scratch files, from which it merges their counts.

    With `keep_rows`, the staged parts also hold the rows, so that writing them needs no second
    read of the raw files.
    """

    def __init__(self, session: Session, work_dir: WorkDirectory, *, keep_rows: bool) -> None:
        self._session = session
        self._work_dir = work_dir
        self._keep_rows = keep_rows
        self._day_folders: dict[str, Path] = {}
        self.run_id = uuid.uuid4().hex
        """A unique id, which keeps what workers cache for this run apart from other runs' data."""
        self.counted_days: set[str] = set()
        """The names of the days that this run has counted."""

    def count(self, states: Sequence[DayState], target_of: TargetOf | None = None) -> None:
        """Counts the days that need it, and records their counts in the states and the manifest.

        A day for which `target_of` returns a target is written as Parquet by the same tasks.
        """
        workspace = self._session.workspace
        pending = [state for state in states if state.needs_counting]
        if pending:
            workspace.manifest.begun_part_rows = pending[-1].part_rows
        workspace.save()

        requests = [
            _SplitRequest(state, index) for state in pending for index in range(len(state.splits))
        ]
        days = self._merge_counts(pending, self._read_splits(requests, target_of))

        for state, day in zip(pending, days, strict=True):
            state.stored_counts = day
            state.needs_counting = False
            self.counted_days.add(day.name)
        self._warn_of_duplicate_days(states, pending)
        workspace.manifest.counted += days
        workspace.manifest.begun_part_rows = None
        workspace.save()

    def ensure_staged(self, parts: Sequence[DayPart]) -> list[Path]:
        """Returns each part's staged file. A missing or damaged one is first staged again."""
        paths = [part_path(self.prefix_of(part), part.part_index) for part in parts]
        intact = self._work_dir.journal.intact_files(paths)
        missing = [part for part, path in zip(parts, paths, strict=True) if path not in intact]
        self.read_again(missing, None)
        return paths

    def read_again(self, parts: Sequence[DayPart], target_of: TargetOf | None) -> None:
        """Stages these parts of counted days, or writes them as Parquet if `target_of` is given."""
        states = {part.state.day.name: part.state for part in parts}
        parts_by_split: dict[tuple[str, int], list[int]] = defaultdict(list)
        for part in parts:
            parts_by_split[part.state.day.name, part.split_index].append(part.part_index)
        requests = [
            _SplitRequest(states[day_name], split_index, part_indices)
            for (day_name, split_index), part_indices in parts_by_split.items()
        ]
        self._read_splits(requests, target_of)

    def prefix_of(self, part: DayPart) -> Path:
        """Returns the path prefix that all scratch files of the part's input split share."""
        return self._prefix(part.state, part.split_index)

    def _prefix(self, state: DayState, split_index: int) -> Path:
        name = state.day.name
        if name not in self._day_folders:
            self._day_folders[name] = self._choose_day_folder(state)
        return self._day_folders[name] / str(split_index)

    def _choose_day_folder(self, state: DayState) -> Path:
        """Returns the day's scratch folder, whose name depends on its raw files and settings.

        It also deletes the folders that earlier runs left for this day under other names.
        """
        stored_path = self._session.layout.stored_path
        files = [
            (stored_path(split.file.path), split.file_size, split.file_times)
            for split in state.splits
        ]
        tags = *_first_rows_tag(state), *schema_tags(state)
        key = digest(files, state.parts_key, state.reading, array_file.FORMAT, *tags)
        name_digest = digest(state.day.name)
        folder = self._work_dir.scratch / f"{name_digest}-{key}"
        for stale_folder in self._earlier_folders[name_digest] - {folder}:
            shutil.rmtree(stale_folder, ignore_errors=True)
        return folder

    @cached_property
    def _earlier_folders(self) -> dict[str, set[Path]]:
        """Returns the scratch folders that earlier runs left, by the digest of their day's name."""
        folders = defaultdict(set)
        for folder in self._work_dir.scratch.glob("*-*"):
            folders[folder.name.partition("-")[0]].add(folder)
        return folders

    def _read_splits(
        self, requests: Sequence[_SplitRequest], target_of: TargetOf | None
    ) -> list[TaskResult]:
        """Runs one task for each split, and returns their results in order."""
        if not requests:
            return []
        # A compressed file is a single task, so there may be far fewer tasks than cores. If there
        # are two cores for each task, it may use the second one to read ahead.
        spare_core = 2 * len(requests) <= self._session.runtime.capacity().slots
        self._compare_gpu_with_cpu(requests)
        steps = []
        for request in requests:
            target = target_of(request.state) if target_of else None
            steps.append(self._read_step(request, target, spare_core=spare_core))

        def flush_parquet_files(_: int, task_result: TaskResult) -> None:
            paths = (path for path in task_result.files if path.suffix == STAGED_PARQUET_SUFFIX)
            self._session.workspace.start_flushing(paths)

        stage = "read and write" if target_of else "read"
        return self._session.perform(self._work_dir.journal, stage, steps, flush_parquet_files)

    def _compare_gpu_with_cpu(self, requests: Sequence[_SplitRequest]) -> None:
        """Checks that a GPU gives the CPU's results in each step that this pass will use."""
        runtime = self._session.runtime
        backend_steps = [PARSE, COUNT]
        if self._keep_rows:
            backend_steps.append(WRITE)
        splits = (request.state.splits[request.split_index] for request in requests)
        may_be_parquet = any(split.text is None and not split.schema.log for split in splits)
        if may_be_parquet and "cuDF" in runtime.backend_choice.libraries:
            backend_steps.append(READ)
        runtime.compare_with_cpu(*backend_steps)

    def _read_step(
        self, request: _SplitRequest, target: ParquetTarget | None, *, spare_core: bool
    ) -> Step:
        state = request.state
        split = state.splits[request.split_index]
        prefix = self._prefix(state, request.split_index)
        is_counting = request.only_parts is None
        is_on_gpu = self._session.runtime.backend_choice.backend == GPU
        staging = StagingTask(
            split,
            state.reading,
            prefix,
            request.only_parts,
            keep_first_rows=state.needs_first_rows,
            spare_core=spare_core,
            keep_rows=self._keep_rows,
            staging_dirs=(self._work_dir.parquet_staging_dir, self._work_dir.staging_dir),
            may_keep_on_gpu=is_counting and is_on_gpu and not state.schema.log,
            target=target,
        )
        # The key of a counting task leaves out the target, so that an earlier run's counts are
        # reused whether or not that run wrote Parquet.
        target_key = [target.key] if target and not is_counting else []
        key = digest(prefix.parent.name, request.split_index, request.only_parts, *target_key)
        self._forget_if_staged_elsewhere(key, prefix)
        task = Task(partial(tasks.stage, staging), split.expected_rows)
        return Step(key, task, split.file.reading_order)

    def _forget_if_staged_elsewhere(self, key: str, prefix: Path) -> None:
        """Forgets a task result whose files are in another workspace's scratch folder.

        The journal of a copied workspace still names the original's files in --scratch-dir.
        """
        task_result = self._work_dir.journal.recorded_result(key)
        if task_result is None or not task_result.files:
            return
        if all(path.parent != prefix.parent for path in task_result.files):
            self._work_dir.journal.forget(key)

    def _merge_counts(
        self, states: Sequence[DayState], split_results: Sequence[TaskResult]
    ) -> list[CountedDay]:
        """Merges the counts of each day's parts. `split_results` covers all days, in order."""
        session = self._session
        remaining_results = iter(split_results)
        days: list[CountedDay] = []
        steps: list[Step] = []
        day_of_step: list[CountedDay] = []
        for state in states:
            results = list(itertools.islice(remaining_results, len(state.splits)))
            staged_splits = [msgspec.convert(result.details, StagedSplit) for result in results]
            prefixes = [self._prefix(state, index) for index in range(len(results))]
            day = summarize_day(session, state, staged_splits, prefixes)
            days.append(day)
            parts = _parts_by_path(results, staged_splits, prefixes)
            for step in self._merge_steps(state, day, parts):
                steps.append(step)
                day_of_step.append(day)

        merge_results = session.perform(self._work_dir.journal, "count", steps)
        for day, task_result in zip(day_of_step, merge_results, strict=True):
            for path, fingerprint in task_result.files.items():
                day.files[session.layout.stored_path(path)] = fingerprint
            session.workspace.start_flushing(task_result.files)
        return days

    def _merge_steps(
        self, state: DayState, day: CountedDay, parts: dict[Path, PartSummary]
    ) -> list[Step]:
        """Returns one step for each file of the day's counts, which covers some ranges of keys."""
        summaries = list(parts.values())
        partitions = plan_merge(summaries, state.schema)
        start_rows = part_start_rows(summaries) if state.needs_first_rows else []
        steps = []
        for key_ranges in partitions:
            key = digest(
                day.name, day.key, day.cut, key_ranges, array_file.FORMAT, *_first_rows_tag(state)
            )
            path = self._session.layout.counts / f"{key}.counts"
            call = partial(
                tasks.merge_counts, list(parts), key_ranges, path, state.schema, start_rows
            )
            steps.append(Step(key, Task(call, day.rows / len(partitions))))
        return steps

    def _warn_of_duplicate_days(
        self, states: Sequence[DayState], new_states: Sequence[DayState]
    ) -> None:
        """Warns of two days with the same rows, if at least one of them has just been counted."""
        first_by_key: dict[str, DayState] = {}
        new_names = {state.day.name for state in new_states}
        for state in states:
            first = first_by_key.setdefault(state.counted.key, state)
            if first is not state and new_names & {state.day.name, first.day.name}:
                self._session.progress.warn(
                    f"{first.day.name} and {state.day.name} hold the same rows, which now count "
                    "twice. `clickmill prepare --drop` retires one of them."
                )


def counts_files_of(session: Session, states: Sequence[DayState]) -> list[Path]:
    """Returns the files that hold the days' counts.

    Raises a RawFilesGoneError if a day has lost both its counts and its raw files.
    """
    for state in states:
        if not state.day.available:
            files = state.counted.files
            if len(session.workspace.intact_files(files)) < len(files):
                state.require_files()
    return [session.layout.root / name for state in states for name in state.counted.files]


def keep_counts(session: Session, states: Sequence[DayState]) -> None:
    """Makes these days' counts durable, and deletes the counts of all other days."""
    workspace = session.workspace
    workspace.manifest.counted = [state.counted for state in states]
    for day in workspace.manifest.counted:
        workspace.flush_in_place(day.files)
    workspace.save()
    workspace.remove_unused_counts()


def _first_rows_tag(state: DayState) -> list[str]:
    """Returns an extra item for cache keys if the counts record each value's first row."""
    return [FIRST_ROWS_SUFFIX] if state.needs_first_rows else []


def _parts_by_path(
    results: Sequence[TaskResult], staged_splits: Sequence[StagedSplit], prefixes: Sequence[Path]
) -> dict[Path, PartSummary]:
    """Returns the summary of each of a day's parts, by the scratch file that has its counts."""
    parts = {}
    for result, staged, prefix in zip(results, staged_splits, prefixes, strict=True):
        for part_index, summary in enumerate(staged.parts):
            path = counts_path(prefix, part_index)
            if path not in result.files:  # The counts share a file with the rows.
                path = part_path(prefix, part_index)
            parts[path] = summary
    return parts
