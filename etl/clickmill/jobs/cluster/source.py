"""Gathers what leads from prepared rows back to raw values: the transform, counts and residuals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.counts.parts import read_part
from clickmill.counts.runs import map_runs
from clickmill.errors import WorkspaceError
from clickmill.jobs.cluster.vocabularies import CategoryIds
from clickmill.jobs.prepare.cache_keys import day_dense_rows_key
from clickmill.jobs.session import Session, Step
from clickmill.prepared.days import DAY_RESULT, residuals_name
from clickmill.prepared.table import ParquetTable, find_table, prepared_with
from clickmill.runtime.tasks import Task
from clickmill.storage.documents import digest
from clickmill.transform.encoder import column_encoder
from clickmill.transform.metadata import FILE_NAME, TransformMetadata, read_metadata
from clickmill.transform.residuals import NumberDecoder, write_residuals
from clickmill.workspace.details import DayDetails
from clickmill.workspace.journal import TaskResult
from clickmill.workspace.layout import TRANSFORM
from clickmill.workspace.manifest import CountedDay
from clickmill.workspace.store import StagedOutput
from clickmill.workspace.work_directory import WorkDirectory


@dataclass(frozen=True)
class RowSource:
    """The prepared rows, and the ways back to their raw values."""

    table: ParquetTable
    transform: TransformMetadata | None
    """This is None if another tool prepared the rows."""
    transform_folder: Path
    days: dict[str, CountedDay]
    """The records of the prepared days, as far as the workspace still has them."""
    count_files: list[Path] | None
    """The files with the counts of all the rows, or None if any is missing or damaged."""
    earlier_counts: Sequence[tuple[str, list[Path] | None]] = ()
    """For each day that was prepared before the transform last grew, the fingerprint that it had
    then, and the day's counts if they are intact."""

    @property
    def days_without_raw_numbers(self) -> list[str]:
        """Returns the days that have no residuals, so that their missing cells are unknown."""
        table = self.table
        if table.is_external or not table.schema.dense:
            return []
        pairs = zip(table.file_days, table.files, strict=True)
        return list(dict.fromkeys(day for day, file in pairs if not file.residuals))

    def decoder(self, column: str) -> NumberDecoder | None:
        """Returns a numeric column's decoder, or None if its values are taken as they are."""
        return NumberDecoder.of_column(self.transform, column) if self.transform else None

    def inexact_ids(self, column: str, ids: Array) -> Array:
        """Returns those of the ids whose values some day has, but under the rare id.

        That is so if the vocabulary grew by a value only after a day that had it was prepared.
        """
        assert self.transform
        is_inexact = np.zeros(len(ids), np.bool_)
        first_id = self.transform.rules.categorical[column].first_value_id
        for fingerprint, count_files in self.earlier_counts:
            is_newer = ids >= first_id + self.transform.generation(fingerprint).usable_values(
                column
            )
            if count_files is None:
                is_inexact |= is_newer
            elif is_newer.any():
                encode = column_encoder(self.transform, self.transform_folder, column)
                for run in map_runs(count_files, [column])[column]:
                    is_inexact |= is_newer & np.isin(ids, encode(run.keys, run.texts))
        return np.asarray(ids[is_inexact])

    def category_ids(self, column: str) -> CategoryIds:
        """Returns what the ids of a category column stand for."""
        assert self.transform
        return CategoryIds(self.transform, self.transform_folder, column)


def open_source(session: Session, work_dir: WorkDirectory, table: ParquetTable) -> RowSource:
    """Returns the source of the table's rows, after rebuilding any residuals that it can."""
    source = _find_source(session, table)
    days = [source.days[day] for day in source.days_without_raw_numbers if day in source.days]
    if days and source.transform and _rebuild_residuals(session, work_dir, source.transform, days):
        return _find_source(session, find_table(session.workspace))
    return source


def table_transform(session: Session, table: ParquetTable) -> TransformMetadata | None:
    """Returns the metadata of the transform that prepared the rows, or None if another tool did.

    It raises a WorkspaceError if a file that the profiles need is missing.
    """
    if not table.scales:
        return None
    folder = session.layout.root / TRANSFORM

    def require(file_name: str) -> None:
        if not (folder / file_name).is_file():
            raise WorkspaceError(f"{folder / file_name} is missing.\n`clickmill run` rebuilds it.")

    require(FILE_NAME)
    transform = read_metadata(folder)
    for column in transform.categorical:
        require(transform.vocabulary_files(column).table)
    return transform


def _find_source(session: Session, table: ParquetTable) -> RowSource:
    workspace = session.workspace
    transform = table_transform(session, table)
    days = {}
    day_names = set(table.file_days)
    for day in workspace.manifest.counted:
        if transform and day.name in day_names:
            details = DayDetails.from_result(workspace.manifest.results[DAY_RESULT + day.name])
            if details.dense_rows == day_dense_rows_key(day, transform):
                days[day.name] = day
    count_files = None
    if days.keys() == day_names and all(
        len(workspace.intact_files(day.files)) == len(day.files) for day in days.values()
    ):
        count_files = [workspace.root / name for day in days.values() for name in day.files]
    earlier_counts = []
    if transform and transform.growths:
        for name in table.rows_by_day:
            fingerprint = prepared_with(workspace, table, name, transform)
            if fingerprint != transform.fingerprint:
                files = days[name].files if name in days else None
                is_intact = files and len(workspace.intact_files(files)) == len(files)
                paths = [workspace.root / file for file in files or ()]
                earlier_counts.append((fingerprint, paths if is_intact else None))
    folder = workspace.root / TRANSFORM
    return RowSource(table, transform, folder, days, count_files, earlier_counts)


def _rebuild_residuals(
    session: Session, work_dir: WorkDirectory, transform: TransformMetadata, days: list[CountedDay]
) -> bool:
    """Writes the residuals of the days whose raw files remain, and returns whether there were any.

    Days lack them if NVTabular or an earlier release wrote their rows.
    """
    from clickmill.jobs.holdout.refit_parts import days_with_raw_files, stage_raw_parts

    workspace = session.workspace
    states = days_with_raw_files(session, days)
    if not states:
        return False
    results = {DAY_RESULT + day: workspace.manifest.results[DAY_RESULT + day] for day in states}
    outputs = {
        name: StagedOutput(result.key, result.details, workspace.intact_files(result.files))
        for name, result in results.items()
    }
    files = [
        (name, residuals_name(file))
        for name, result in results.items()
        for file in sorted(DayDetails.from_result(result).rows)
    ]
    parts = stage_raw_parts(session, work_dir, list(states.values()))
    steps = []
    for (name, file), part in zip(files, parts, strict=True):
        key = digest("residuals", results[name].key, file)
        call = partial(_write_residuals, transform, part.path, work_dir.staging_dir / key)
        steps.append(Step(key, Task(call, part.rows, part.rows)))
    task_results = session.perform(work_dir.journal, "write", steps)
    for (name, file), task_result in zip(files, task_results, strict=True):
        [outputs[name].new_files[file]] = task_result.files.items()
    workspace.commit(outputs)
    return True


def _write_residuals(transform: TransformMetadata, staged_path: Path, path: Path) -> TaskResult:
    part = read_part(staged_path, transform.schema)
    return TaskResult({path: write_residuals(host(), transform, part, path)})
