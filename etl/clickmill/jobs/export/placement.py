"""Gives each row its output position, in input order or shuffled. `train` uses the shuffle too."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import accumulate
from pathlib import Path

from clickmill.jobs.export import shuffle
from clickmill.jobs.export.encodings import WORD_BYTES
from clickmill.jobs.export.shuffle import RunChunk, SortedRun
from clickmill.jobs.export.tasks import FileRows, OutputSpan, RowSource, ShuffledRows
from clickmill.jobs.session import Session, Step
from clickmill.prepared.permutation import Permutation
from clickmill.prepared.row_matrix import count_row_words
from clickmill.prepared.splits import SPLIT_NAMES, TRAIN, RangeSplit, Split
from clickmill.prepared.table import ParquetTable
from clickmill.runtime.tasks import Task
from clickmill.schema import Column
from clickmill.storage.files import FileFingerprint
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

POSITION_BYTES = 8
"""The size of the output position that the sort stores with each row."""
SHUFFLE_TASK_ROWS = 3 * shuffle.SPAN_ROWS // 2
"""A part with this many rows takes as much memory as a merge task of the shuffle does."""
_TRAIN_INDEX = SPLIT_NAMES.index(TRAIN)


def shuffle_bytes(table: ParquetTable, columns: Sequence[Column], split: Split) -> int:
    """Returns the scratch space that shuffling the training rows takes."""
    row_bytes = WORD_BYTES * count_row_words(columns) + POSITION_BYTES
    level_bytes = split.sizes[_TRAIN_INDEX] * row_bytes
    if len(table.files) > shuffle.FAN_IN:
        return 2 * level_bytes  # A merge writes one level while the previous one still exists.
    return level_bytes


def assign_positions(
    session: Session, table: ParquetTable, columns: Sequence[Column], split: Split
) -> list[FileRows]:
    """Returns each file's rows with their output positions, in input order within each split."""
    calls = [partial(split.counts, file.first_row, file.rows) for file in table.files]
    if isinstance(split, RangeSplit):  # This takes no work for each row, so it needs no tasks.
        counts_by_file = {index: call() for index, call in enumerate(calls)}
    else:
        counts_by_file = dict(session.runtime.run("split", [Task(call) for call in calls]))

    next_positions = list(accumulate(split.sizes, initial=0))
    sources = []
    for index, file in enumerate(table.files):
        spans = []
        for split_index, rows in enumerate(counts_by_file[index]):
            if rows:
                spans.append(OutputSpan(split_index, next_positions[split_index], rows))
                next_positions[split_index] += rows
        sources.append(FileRows(file.path, columns, file.first_row, split, spans))
    return sources


class Shuffle:
    """A shuffle of the training rows, planned as levels of the external sort in shuffle.py.

    Level 0 sorts each prepared file, and each further level merges runs of the previous one. A
    level's files are in the subfolder of `folder` that has its number.
    """

    def __init__(self, files: Sequence[FileRows], seed: int, folder: Path) -> None:
        self._folder = folder
        self._row_words = count_row_words(files[0].columns)
        self._levels: list[list[Step]] = []

        train_rows = files[0].split.sizes[_TRAIN_INDEX]
        permutation = Permutation(train_rows, (seed,))
        runs = self._plan_sorts(_select_spans(files, training=True), permutation)
        while len(runs) > shuffle.FAN_IN:
            runs = self._plan_merges(runs)

        self.sources: list[RowSource] = []
        """The sources of all rows: the shuffled training rows, and then the others in order."""
        for start in range(0, train_rows, shuffle.SPAN_ROWS):
            span = OutputSpan(_TRAIN_INDEX, start, min(shuffle.SPAN_ROWS, train_rows - start))
            chunk_paths = shuffle.overlapping_chunks(runs, span.start, span.stop)
            self.sources.append(ShuffledRows(chunk_paths, self._row_words, [span]))
        self.sources += _select_spans(files, training=False)

    def run(self, session: Session, work_dir: WorkDirectory) -> None:
        """Runs the sort, after which the shuffled rows can be loaded.

        Each level replaces the previous one, so a stopped run resumes from the last complete one.
        """
        first_level = 0
        for level, steps in enumerate(self._levels):
            finished = work_dir.journal.finished_results(step.key for step in steps)
            if len(finished) == len(steps):
                first_level = level
        for level in range(first_level, len(self._levels)):
            session.perform(work_dir.journal, "shuffle", self._levels[level])
            shutil.rmtree(self._folder / str(level - 1), ignore_errors=True)

    def _plan_sorts(self, files: Sequence[FileRows], permutation: Permutation) -> list[SortedRun]:
        """Adds level 0, and returns the runs that it will write."""
        steps = []
        runs = []
        for file in files:
            path = self._folder / "0" / f"{file.first_row}.rows"
            rows = file.spans[0].rows
            steps.append(self._step(path, partial(file.write_sorted_run, permutation, path), rows))
            runs.append(SortedRun([RunChunk(path, 0, permutation.size)], rows))
        self._levels.append(steps)
        return runs

    def _plan_merges(self, runs: Sequence[SortedRun]) -> list[SortedRun]:
        """Adds a level that merges these runs, and returns the runs that it will write."""
        merges = shuffle.plan_merges(runs, self._folder / str(len(self._levels)))
        steps = []
        for merged, inputs in merges:
            for chunk in merged.chunks:
                input_paths = shuffle.overlapping_chunks(inputs, chunk.start, chunk.stop)
                write = partial(shuffle.merge_chunk, input_paths, chunk, self._row_words)
                steps.append(self._step(chunk.path, write, merged.rows // len(merged.chunks)))
        self._levels.append(steps)
        return [merged for merged, _ in merges]

    def _step(self, path: Path, write: Callable[[], FileFingerprint], rows: int) -> Step:
        key = str(path.relative_to(self._folder.parent))
        return Step(key, Task(partial(_write_file_task, path, write), rows, rows))


def _write_file_task(path: Path, write: Callable[[], FileFingerprint]) -> TaskResult:
    return TaskResult({path: write()})


def _select_spans(files: Sequence[FileRows], *, training: bool) -> list[FileRows]:
    """Keeps only the training spans, or only the others, and drops files that then have none."""
    selected = []
    for file in files:
        spans = [span for span in file.spans if (span.split_index == _TRAIN_INDEX) == training]
        if spans:
            selected.append(replace(file, spans=spans))
    return selected
