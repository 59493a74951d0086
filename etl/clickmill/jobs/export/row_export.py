"""Describes one export of rows before any is written: its rows, its files and its cache key."""

from dataclasses import dataclass
from functools import cached_property

from clickmill.jobs.destination import Destination
from clickmill.jobs.export.formats import FORMATS, ExportContents, ExportFiles, ExportFormat
from clickmill.jobs.export.options import ExportSettings
from clickmill.jobs.export.splitting import ExportSplit
from clickmill.jobs.holdout.refit import Refit
from clickmill.jobs.holdout.split import PreparedDayCounts, days_for_testing, table_of_days
from clickmill.prepared.splits import SPLIT_NAMES, RandomSplit
from clickmill.prepared.table import ParquetTable, PreparedRows
from clickmill.storage.documents import digest
from clickmill.transform.metadata import FILE_NAME, TransformMetadata

JOB_NAME = "export"
FORMAT = 1
"""The version of the exported files. It is in the cache key and in their Parquet metadata."""
RANDOM_SPLIT_VERSION = 2
"""The version of the rule by which a random split tells validation rows from test rows."""
TRANSFORM_FOLDER = "_transform"
"""The folder for a transform that was fitted for the export. Parquet readers skip this name."""


@dataclass(frozen=True)
class RowExport:
    """An export of the prepared rows, with everything that was decided before writing it."""

    settings: ExportSettings
    destination: Destination
    prepared: PreparedRows
    """The rows in crit_parquet/. If `refit` is needed, its copy of them is exported instead."""
    workspace_rows: PreparedRows
    """The same rows, with the workspace's own transform and without the column of --segments."""
    split: ExportSplit
    day_counts: PreparedDayCounts
    refit: Refit

    @property
    def format(self) -> ExportFormat:
        """The output format."""
        return FORMATS[self.settings.format]

    @cached_property
    def table(self) -> ParquetTable:
        """The prepared files, with the days in the order in which they are exported."""
        return table_of_days(self.prepared.table, self.split.holdout.days)

    @cached_property
    def file_names(self) -> list[str]:
        """The names of all exported files. They do not depend on the fit, so no refit runs."""
        files = self.files(self.prepared)
        names = [file.name for file in files.data_files]
        names += [*files.metadata_files, *files.aliases]
        names += [f"{TRANSFORM_FOLDER}/{name}" for name in self.transform_files(self.prepared.fit)]
        return names

    def files(self, prepared: PreparedRows) -> ExportFiles:
        """Returns the format's files for these rows, which are the workspace's or a refit's."""
        parquet_metadata = {
            "clickmill.export": str(FORMAT),
            "clickmill.synthetic": str(self.table.synthetic).lower(),
        }
        if not prepared.fit.keeps_raw_values:
            parquet_metadata["clickmill.transform"] = _transform_stamp(prepared)
        contents = ExportContents(
            schema=prepared.fit.schema,
            columns=prepared.columns,
            rows_by_day=self.table.rows_by_day,
            rows_by_split=self.split.sizes,
            split_name=self.split.name,
            shards=self.settings.shards,
            folder=self.destination.folder,
            parquet_metadata=parquet_metadata,
        )
        return self.format.list_files(contents)

    def transform_files(self, fit: TransformMetadata) -> list[str]:
        """Returns the names of the files to copy to TRANSFORM_FOLDER. Only a refit has any."""
        if not self.refit.is_needed:
            return []
        return [FILE_NAME, *fit.files]

    def cache_key(self) -> str:
        """Returns a digest of everything that the exported files depend on.

        An optional input is included only where it applies, so that it leaves the keys of all
        other exports unchanged.
        """
        optional: list[object] = []
        if self.refit.is_needed:
            optional.append(self.refit.key)
        row_split = self.split.row_split
        if isinstance(row_split, RandomSplit) and len(row_split.sizes) == len(SPLIT_NAMES):
            optional.append(RANDOM_SPLIT_VERSION)
        if test_days := days_for_testing(list(self.table.rows_by_day)):
            optional.append(test_days)
        if aliases := self.files(self.prepared).aliases:
            optional.append(aliases)

        rows_by_file = [file.rows for file in self.table.files]
        folder = self.destination.folder
        return digest(
            FORMAT, self.prepared.day_keys, rows_by_file, self.settings, folder, *optional
        )


def _transform_stamp(prepared: PreparedRows) -> str:
    """Returns the transform's fingerprint, or a digest that no model has if the rows are older.

    `predict` trusts a file with a model's fingerprint to hold exactly what that model would see.
    """
    fingerprint = prepared.fit.fingerprint
    earlier = prepared.earlier_generations
    return digest(fingerprint, earlier) if earlier else fingerprint
