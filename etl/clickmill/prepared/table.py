"""Lists the Parquet files of crit_parquet/ as one table, for the jobs that read its rows."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.prepared.days import (
    DAY_RESULT,
    days_in_parquet,
    dense_rows_key,
    external_parquet,
    residuals_name,
)
from clickmill.schema import Column, Schema
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.documents import digest
from clickmill.storage.files import stat_times
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.details import DayDetails
from clickmill.workspace.layout import PARQUET
from clickmill.workspace.manifest import Result, schema_key
from clickmill.workspace.store import Workspace

MAX_GROUP_ROWS = 1 << 24
"""A group of files has about this many rows at most, so that no task runs for long."""


@dataclass(frozen=True)
class TableFile:
    """One Parquet file of a table."""

    path: Path
    name: str
    """The path relative to the table's folder."""
    first_row: int
    """The number of the file's first row, counted from 0 through the whole table."""
    rows: int
    is_external: bool
    """Whether another tool wrote the file. It may then have missing values, which count as 0."""
    schema: Schema
    residuals: Path | None = None
    """The file with the raw numbers that the recipe has lost, if there is an intact one."""


@dataclass(frozen=True)
class ParquetTable:
    """A list of Parquet files, whose rows are numbered through all of them in order."""

    files: list[TableFile]
    key: str
    """A digest that changes with the dense values of the rows, but not with a new vocabulary."""
    scales: str | None
    """A digest of how the dense columns were normalized, or None if another tool wrote them."""
    synthetic: bool
    """Whether the rows came from `synth`."""
    file_days: list[str]
    """The day of each file, in file order. Another tool's files count as a single day."""
    schema: Schema

    @property
    def is_external(self) -> bool:
        """Whether another tool wrote the files."""
        return self.scales is None

    @property
    def rows(self) -> int:
        """The number of rows in all files together."""
        return sum(file.rows for file in self.files)

    @property
    def rows_by_day(self) -> dict[str, int]:
        """The number of rows in each day, in file order."""
        rows = dict.fromkeys(self.file_days, 0)
        for day, file in zip(self.file_days, self.files, strict=True):
            rows[day] += file.rows
        return rows

    def group_files(self, slots: int) -> list[list[TableFile]]:
        """Divides the files into consecutive groups with about equal numbers of rows.

        The number of groups is a multiple of `slots`, the number of tasks that can run at once,
        unless there are too few files for that.
        """
        total_rows = self.rows
        group_count = slots * math.ceil(total_rows / (slots * MAX_GROUP_ROWS))

        def group_of_middle_row(file: TableFile) -> int:
            # Both sides of the division are doubled, so that the middle is a whole number.
            return (2 * file.first_row + file.rows) * group_count // (2 * total_rows)

        return [list(files) for _, files in itertools.groupby(self.files, group_of_middle_row)]


@dataclass(frozen=True)
class PreparedRows:
    """A table that clickmill prepared, together with the transform that it was prepared with."""

    table: ParquetTable
    fit: TransformMetadata
    columns: list[Column]
    """The columns of the files: the transform's, and any labels, ids, weights and times."""
    day_keys: dict[str, str]
    """The cache key of each day's files, by the day's name. It changes when the transform grows."""
    earlier_generations: dict[str, str] = field(default_factory=dict)
    """For each day that was prepared before `fit` last grew, the fingerprint that it had then."""

    def fit_of(self, day: str) -> TransformMetadata:
        """Returns the generation of the transform that prepared a day."""
        return self.fit.generation(self.earlier_generations.get(day, self.fit.fingerprint))

    @property
    def has_labels(self) -> bool:
        """Whether the rows have the label column."""
        return self.fit.schema.label_column in self.columns


def find_table(workspace: Workspace) -> ParquetTable:
    """Returns the table in crit_parquet/, whether clickmill or another tool wrote it.

    It raises an error if there are no rows, or if one of clickmill's files is missing or changed.
    """
    if paths := external_parquet(workspace):
        return _external_table(workspace, paths)
    return _own_table(workspace)


def prepared_with(
    workspace: Workspace, table: ParquetTable, day: str, fit: TransformMetadata
) -> str:
    """Returns the fingerprint that the workspace's transform had when it prepared a day."""
    if len(fit.lineage) == 1:
        return fit.fingerprint
    if fingerprint := DayDetails.from_result(
        workspace.manifest.results[DAY_RESULT + day]
    ).transform:
        return fingerprint
    # The manifest's record is older than --grow, but the files say it too.
    with open_parquet(table.files[table.file_days.index(day)].path) as file:
        return str(file.metadata.metadata[b"clickmill.transform"].decode())


def table_files(
    folder: Path, rows_by_path: Mapping[Path, int], schema: Schema, *, is_external: bool = False
) -> list[TableFile]:
    """Returns these files of `folder` in the same order, with their rows numbered from 0."""
    files = []
    first_row = 0
    for path, rows in rows_by_path.items():
        name = str(path.relative_to(folder))
        files.append(TableFile(path, name, first_row, rows, is_external, schema))
        first_row += rows
    return files


def _external_table(workspace: Workspace, paths: Sequence[Path]) -> ParquetTable:
    schema = workspace.manifest.schema
    # A tool can restore a file's modification time, so the key includes its change time too.
    file_stats = [(path.name, path.stat().st_size, *stat_times(path.stat())) for path in paths]
    rows_by_path = {path: _count_rows(path) for path in paths}
    return ParquetTable(
        files=table_files(workspace.root / PARQUET, rows_by_path, schema, is_external=True),
        key=digest(file_stats),
        scales=None,
        synthetic=False,
        file_days=[PARQUET] * len(paths),
        schema=schema,
    )


def _own_table(workspace: Workspace) -> ParquetTable:
    folder = workspace.root / PARQUET
    results = workspace.manifest.results
    days = days_in_parquet(results)
    if not days:
        raise WorkspaceError(
            f"There are no prepared rows in {folder}.\nRun `clickmill prepare` first."
        )
    if DayDetails.from_result(days[0]).schema != schema_key(workspace.manifest.schema):
        raise WorkspaceError(
            f"The rows in {folder} were prepared with an earlier schema.\n"
            "Run `clickmill prepare` first."
        )
    rows_by_name: dict[str, int] = {}
    intact: set[str] = set()
    for day in days:
        assert isinstance(day, Result)
        intact.update(workspace.intact_files(day.files))
        rows_by_name |= DayDetails.from_result(day).rows
    if damaged := rows_by_name.keys() - intact:
        raise WorkspaceError(
            f"{workspace.root / min(damaged)} is missing or changed.\n`clickmill run` rebuilds it."
        )

    names = sorted(rows_by_name)
    rows_by_path = {workspace.root / name: rows_by_name[name] for name in names}
    day_by_file_name = {
        file_name: result_name.removeprefix(DAY_RESULT)
        for result_name, result in results.items()
        for file_name in result.files
    }
    first_day = DayDetails.from_result(days[0])
    files = table_files(folder, rows_by_path, workspace.manifest.schema)
    return ParquetTable(
        files=[
            replace(file, residuals=workspace.root / name) if name in intact else file
            for file, name in zip(files, map(residuals_name, names), strict=True)
        ],
        key=dense_rows_key(results),
        scales=first_day.scales,
        synthetic=first_day.synthetic,
        file_days=[day_by_file_name[name] for name in names],
        schema=workspace.manifest.schema,
    )


def _count_rows(path: Path) -> int:
    with open_parquet(path) as file:
        return int(file.metadata.num_rows)
