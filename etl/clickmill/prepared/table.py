"""The rows of crit_parquet/, as later jobs take them."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from clickmill.errors import WorkspaceError
from clickmill.prepared.days import DAY_RESULT, days_in_parquet, dense_rows_key, foreign_parquet
from clickmill.schema import Column, Schema
from clickmill.sources.readers.parquet import open_parquet
from clickmill.storage.documents import digest
from clickmill.storage.files import stat_times
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.layout import PARQUET
from clickmill.workspace.manifest import Result
from clickmill.workspace.store import Workspace

SHARD_ROWS = 1 << 24
"""At most, so that no task runs for long."""


@dataclass(frozen=True)
class RowFile:
    path: Path
    name: str
    """Relative to its Parquet folder."""
    first_row: int
    rows: int
    is_foreign: bool
    """Another tool wrote it, so it may have missing values. They count as 0."""
    schema: Schema


@dataclass(frozen=True)
class Table:
    files: list[RowFile]
    key: str
    scales: str | None
    """None where another tool wrote the rows."""
    synthetic: bool
    days: list[str]
    """Of each file."""
    schema: Schema

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def rows_by_day(self) -> dict[str, int]:
        rows = dict.fromkeys(self.days, 0)
        for day, file in zip(self.days, self.files, strict=True):
            rows[day] += file.rows
        return rows

    def split(self, slots: int) -> list[list[RowFile]]:
        """Consecutive files, in a multiple of `slots` groups of about equal rows."""
        rows = self.rows
        count = slots * -(-rows // (slots * SHARD_ROWS))
        groups = itertools.groupby(
            self.files, lambda file: (2 * file.first_row + file.rows) * count // (2 * rows)
        )
        return [list(group) for _, group in groups]


@dataclass(frozen=True)
class Prepared:
    """Rows together with the Transform that made them."""

    table: Table
    fit: TransformMetadata
    columns: list[Column]
    day_keys: dict[str, str]
    """Each stands for a day's files."""

    @property
    def has_labels(self) -> bool:
        """Returns whether the rows have the label column."""
        return self.fit.schema.label_column in self.columns


def find_table(workspace: Workspace) -> Table:
    folder = workspace.root / PARQUET
    schema = workspace.manifest.schema
    if paths := foreign_parquet(workspace):
        # A tool can restore a file's modification time, but not its change time.
        file_fingerprints = [
            (path.name, path.stat().st_size, *stat_times(path.stat())) for path in paths
        ]
        files = _row_files(
            folder, {path: _count_rows(path) for path in paths}, schema, is_foreign=True
        )
        return Table(files, digest(file_fingerprints), None, False, [PARQUET] * len(files), schema)
    days = days_in_parquet(workspace.manifest.results)
    if not days:
        raise WorkspaceError(
            f"There are no prepared rows in {folder}.\nRun `clickmill prepare` first."
        )
    for day in days:
        assert isinstance(day, Result)
        for name in day.files.keys() - workspace.intact_files(day.files).keys():
            raise WorkspaceError(
                f"{workspace.root / name} is missing or changed.\n`clickmill run` rebuilds it."
            )
    sizes = dict(sorted(item for day in days for item in day.details["rows"].items()))
    files = _row_files(
        folder, {workspace.root / name: rows for name, rows in sizes.items()}, schema
    )
    day_of = {
        file: name.removeprefix(DAY_RESULT)
        for name, result in workspace.manifest.results.items()
        for file in result.files
    }
    key = dense_rows_key(workspace.manifest.results)
    return Table(
        files,
        key,
        days[0].details["scales"],
        days[0].details["synthetic"],
        [day_of[name] for name in sizes],
        schema,
    )


def _count_rows(path: Path) -> int:
    with open_parquet(path) as file:
        return int(file.metadata.num_rows)


def _row_files(
    folder: Path, sizes: dict[Path, int], schema: Schema, *, is_foreign: bool = False
) -> list[RowFile]:
    firsts = itertools.accumulate(sizes.values(), initial=0)
    return [
        RowFile(path, str(path.relative_to(folder)), first, rows, is_foreign, schema)
        for (path, rows), first in zip(sizes.items(), firsts, strict=False)
    ]
