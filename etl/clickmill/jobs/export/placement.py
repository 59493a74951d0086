"""Gives each row of an export its place, and shuffles the training rows to theirs."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from clickmill.jobs.export import shuffle
from clickmill.jobs.export.shuffle import Chunk, Run
from clickmill.jobs.export.tasks import FileRows, InputSplit, ShuffledRows
from clickmill.jobs.session import Session, Step
from clickmill.prepared.permutation import Permutation
from clickmill.prepared.row_matrix import count_row_words
from clickmill.prepared.splits import RangeSplit, Split
from clickmill.prepared.table import Table
from clickmill.runtime.tasks import Task
from clickmill.schema import Column
from clickmill.storage.files import FileFingerprint
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

PLACE_BYTES = 8
SHUFFLE_ROWS = 3 * shuffle.SPAN_ROWS // 2
"""A part of this size takes as much memory as a merge does."""


def shuffle_bytes(table: Table, columns: Sequence[Column], split: Split) -> int:
    """Returns the scratch that shuffling the first split takes."""
    levels = 1 + (len(table.files) > shuffle.FAN_IN)  # Two levels stand side by side.
    return levels * split.sizes[0] * (4 * count_row_words(columns) + PLACE_BYTES)


def placed_rows(
    session: Session, table: Table, columns: Sequence[Column], split: Split
) -> list[FileRows]:
    """In input order within each split."""
    calls = [partial(split.counts, file.first_row, file.rows) for file in table.files]
    if isinstance(split, RangeSplit):
        counts = {index: call() for index, call in enumerate(calls)}
    else:
        counts = dict(session.runtime.run("split", list(map(Task, calls))))
    places, found = list(accumulate(split.sizes, initial=0)), []
    for index, file in enumerate(table.files):
        spans = [InputSplit(at, places[at], rows) for at, rows in enumerate(counts[index]) if rows]
        for span in spans:
            places[span.split] += span.rows
        found.append(FileRows(file.path, columns, file.first_row, split, spans))
    return found


class Shuffle:
    """Of the first split. `origins` then give all rows, once `carry_out` has run."""

    def __init__(self, files: Sequence[FileRows], seed: int, folder: Path) -> None:
        self._folder, self._width = folder, count_row_words(files[0].columns)
        total = files[0].split.sizes[0]
        runs = self._plan_scatter(_only(files, training=True), Permutation(total, (seed,)))
        while len(runs) > shuffle.FAN_IN:
            runs = self._plan_merge(runs)
        self.origins: list[FileRows | ShuffledRows] = []
        for low in range(0, total, shuffle.SPAN_ROWS):
            high = min(total, low + shuffle.SPAN_ROWS)
            sources = shuffle.sources_of(runs, low, high)
            self.origins.append(
                ShuffledRows(sources, self._width, [InputSplit(0, low, high - low)])
            )
        self.origins += _only(files, training=False)

    def carry_out(self, session: Session, work_dir: WorkDirectory) -> None:
        """Each level replaces the one before, so a stopped run goes on from the last whole one."""
        first = 0
        for level, steps in enumerate(self._levels):
            if len(work_dir.journal.finished_results(step.key for step in steps)) == len(steps):
                first = level
        for level, steps in list(enumerate(self._levels))[first:]:
            session.perform(work_dir.journal, "shuffle", steps)
            shutil.rmtree(self._folder / str(level - 1), ignore_errors=True)

    def _plan_scatter(self, files: Sequence[FileRows], permutation: Permutation) -> list[Run]:
        self._levels: list[list[Step]] = [[]]
        runs = []
        for file in files:
            path, rows = self._folder / "0" / f"{file.first_row}.rows", file.spans[0].rows
            self._add(path, partial(file.scatter, permutation, path), rows)
            runs.append(Run([Chunk(path, 0, permutation.size)], rows))
        return runs

    def _plan_merge(self, runs: Sequence[Run]) -> list[Run]:
        merges = shuffle.plan_merges(runs, self._folder / str(len(self._levels)))
        self._levels.append([])
        for run, group in merges:
            for chunk in run.chunks:
                sources = shuffle.sources_of(group, chunk.low, chunk.high)
                call = partial(shuffle.merge_chunk, sources, chunk, self._width)
                self._add(chunk.path, call, run.rows // len(run.chunks))
        return [run for run, _ in merges]

    def _add(self, path: Path, write: Callable[[], FileFingerprint], rows: int) -> None:
        task = Task(partial(_written, path, write), rows, rows)
        self._levels[-1].append(Step(str(path.relative_to(self._folder.parent)), task))


def _written(path: Path, write: Callable[[], FileFingerprint]) -> TaskResult:
    return TaskResult({path: write()})


def _only(files: Sequence[FileRows], *, training: bool) -> list[FileRows]:
    narrowed = (
        replace(file, spans=[each for each in file.spans if (each.split == 0) == training])
        for file in files
    )
    return [file for file in narrowed if file.spans]
