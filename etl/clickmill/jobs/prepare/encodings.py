"""Fits the count and target encodings that a recipe adds. Unlike other fits, this reads rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.counts.parts import read_part
from clickmill.counts.runs import run_groups
from clickmill.jobs.session import Session, Step
from clickmill.prepared.splits import RandomSplit
from clickmill.runtime.tasks import Task
from clickmill.schema import Schema
from clickmill.storage.array_file import write_arrays
from clickmill.storage.documents import digest
from clickmill.storage.files import FileFingerprint
from clickmill.transform import encodings
from clickmill.transform.encodings import FoldTotals
from clickmill.transform.rules import Rules
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.work_directory import WorkDirectory

Totals = dict[str, list[FoldTotals]]
"""The totals of each fold, by column."""


@dataclass(frozen=True)
class FitPart:
    """A staged part of a day that the transform is fitted on."""

    path: Path
    rows: int
    first_row: int
    """The number of the part's first row within its day, which decides the rows' folds."""
    random_split: RandomSplit | None = None
    """If this is set, only the rows of its first split are fitted on."""
    split_row: int = 0
    """The number of the part's first row among the rows that `random_split` divides."""


def fit_encodings(
    session: Session,
    work_dir: WorkDirectory,
    parts: Sequence[FitPart],
    rules: Rules,
    schema: Schema,
    folder: Path,
    key: str,
) -> tuple[Totals, dict[str, FileFingerprint]]:
    """Writes the tables to `folder`. Returns their totals, and their files by name within it."""
    folds = {name: encodings.fold_count(additions) for name, additions in rules.additions.items()}
    steps = []
    for index, part in enumerate(parts):
        part_key = digest(key, "folds", index, part.first_row, part.rows)
        call = partial(count_folds, part, folds, schema, work_dir.scratch / f"{part_key}.counts")
        steps.append(Step(part_key, Task(call, part.rows, part.rows)))
    results = session.perform(work_dir.journal, "count folds", steps)

    totals = {name: [FoldTotals()] * count for name, count in folds.items()}
    for result in results:
        for name, part_totals in msgspec.convert(result.details, Totals).items():
            totals[name] = [old + new for old, new in zip(totals[name], part_totals, strict=True)]
    paths = [path for result in results for path in result.files]
    calls = {
        name: partial(merge_folds, name, count, paths, folder / encodings.table_file(name))
        for name, count in folds.items()
    }
    row_count = sum(part.rows for part in parts)
    merged = session.perform_by_column(work_dir, "encode", row_count, calls, digest(key, "tables"))
    return totals, {name: merged.files[folder / name] for name in map(encodings.table_file, folds)}


def count_folds(part: FitPart, folds: dict[str, int], schema: Schema, path: Path) -> TaskResult:
    """Writes the counts of each column in each of its folds, and returns their `Totals`."""
    columns = read_part(part.path, schema)
    is_click = columns.clicks(schema, part.rows)
    is_fitted = np.ones(part.rows, np.bool_)
    if part.random_split:
        is_fitted = part.random_split.assign(part.split_row, part.rows) == 0
    row_folds = encodings.folds_of(part.first_row, part.rows)
    totals: Totals = {name: [] for name in folds}

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        for name, count in folds.items():
            for fold in range(count):
                is_selected = is_fitted & (row_folds == fold) if count > 1 else is_fitted
                counts, missing = columns[name].count_rows(is_selected, is_click)
                rows, clicks = (
                    np.count_nonzero(is_selected),
                    np.count_nonzero(is_click & is_selected),
                )
                totals[name].append(FoldTotals(int(rows), int(clicks), *missing))
                yield from run_groups(encodings.fold_name(name, fold), counts)

    fingerprint = write_arrays(path, groups())
    return TaskResult({path: fingerprint}, msgspec.to_builtins(totals))


def merge_folds(column: str, folds: int, paths: Sequence[Path], path: Path) -> TaskResult:
    """Writes a column's table from the files of `count_folds`."""
    return TaskResult({path: encodings.write_table(column, folds, paths, path)})
