"""Finds the current files of a table whose writer keeps a log of them.

The folder of such a table may also contain replaced files, and leftovers of failed writes. The logs
of Delta Lake and of Spark's streaming writer are read. Hudi, Iceberg and transactional Hive tables
are refused.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.errors import DataError
from clickmill.sources.discovery import delta
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.remote.base import Url
from clickmill.storage.remote.urls import Location

SPARK_LOG = "_spark_metadata"
HUDI_LOG = ".hoodie"
ICEBERG_LOG = "metadata"
ICEBERG_DATA = "data"
"""An Iceberg table keeps its files in this folder, beside its log."""
SUMMARY = "_metadata"
"""This Parquet file repeats the footers of all of a table's files. Dask can write one."""
LOG_NAMES = delta.LOG, SPARK_LOG, HUDI_LOG
"""A folder with one of these names is a log, whatever it contains."""

_SPARK_BATCH = re.compile(r"([0-9]+)(\.compact)?")
_ICEBERG_VERSION = re.compile(r"(v[0-9]+|[0-9]{5}-.*)(\.gz)?\.metadata\.json")
_HIVE_TRANSACTION = re.compile(r"base_[0-9]{7}(_v[0-9]+)?|(delete_)?delta_[0-9]{7}_[0-9]{7}.*")


@dataclass(frozen=True)
class LiveFiles:
    """The set of files that a table's log lists as current."""

    table: Location
    names: frozenset[str]
    names_are_paths: bool = True
    """Whether `names` are paths relative to the table. Otherwise, they are bare file names."""

    def __contains__(self, path: Location) -> bool:
        return self.name_in_log(path) in self.names

    def name_in_log(self, path: Location) -> str:
        """Returns the name that the file would have in `names`."""
        return str(path).removeprefix(f"{self.table}/") if self.names_are_paths else path.name


class _SparkEntry(msgspec.Struct):
    path: str


def read_live_files(table: Location, entry_names: Collection[str]) -> LiveFiles | None:
    """Reads the log of a folder that has these entries, or returns None if it has no log.

    It raises a DataError for a table whose log clickmill cannot read.
    """
    if delta.LOG in entry_names:
        return LiveFiles(table, delta.live_paths(table))
    if HUDI_LOG in entry_names:
        raise _unsupported_error(table, "a Hudi table")
    if ICEBERG_LOG in entry_names and _is_iceberg_log(table / ICEBERG_LOG):
        raise _unsupported_error(table, "an Iceberg table")
    if any(map(_HIVE_TRANSACTION.fullmatch, entry_names)):
        raise _unsupported_error(table, "a transactional Hive table")
    if SPARK_LOG in entry_names:
        names = frozenset(_spark_file_names(table / SPARK_LOG))
        return LiveFiles(table, names, names_are_paths=False)
    return None


def probe_live_files(table: Location) -> LiveFiles | None:
    """Works like `read_live_files`, but checks for each log by name instead of listing the folder.

    It is for a table of which the user has named only some files or partitions.
    """
    if isinstance(table, Url) and str(table).startswith("http"):  # Web servers have no folders.
        return None
    if table.name == ICEBERG_DATA and _is_iceberg_log(table.parent / ICEBERG_LOG):
        raise _unsupported_error(table.parent, "an Iceberg table")
    return read_live_files(table, [name for name in LOG_NAMES if (table / name).is_dir()])


def check_summary(table: Location, part_files: Collection[Location]) -> None:
    """Raises a DataError if a part file has rows but is missing from the table's `_metadata`.

    Dask would skip such a file and other tools would read it, so the table's rows are ambiguous.
    """
    try:
        with (table / SUMMARY).open("rb") as file:
            summary = pq.read_metadata(file)
    except (pa.ArrowException, OSError):  # The part files can be read without it.
        return
    row_groups = map(summary.row_group, range(summary.num_row_groups))
    listed = {group.column(0).file_path for group in row_groups if group.num_columns} - {""}
    unlisted = [path for path in part_files if str(path).removeprefix(f"{table}/") not in listed]
    if len(unlisted) == len(part_files):
        return  # The summary describes other files, or holds only the schema.
    for path in unlisted:
        with open_parquet(path) as part_file:
            if part_file.metadata.num_rows:
                raise DataError(
                    f"{table / SUMMARY} does not list {path}, which an earlier write may have left "
                    f"behind.\nRemove the files that it does not list, or remove {SUMMARY} if they "
                    "belong to the table."
                )


def _is_iceberg_log(folder: Location) -> bool:
    if not folder.is_dir():
        return False
    try:
        return any(_ICEBERG_VERSION.match(entry.name) for entry in folder.iterdir())
    except PermissionError:
        return False


def _spark_file_names(log: Location) -> Iterator[str]:
    """Yields the name of each file that Spark's streaming writer has committed.

    The log has a file for each batch, with a version line and then a line of JSON for each file.
    """
    batches = [entry for entry in log.iterdir() if _SPARK_BATCH.fullmatch(entry.name)]
    batches.sort(key=lambda entry: int(entry.name.partition(".")[0]), reverse=True)
    for batch in batches:
        with batch.open("rb") as file:
            lines = file.read().splitlines()[1:]
        try:
            paths = [msgspec.json.decode(line, type=_SparkEntry).path for line in lines]
        except (msgspec.DecodeError, UnicodeError) as error:
            raise DataError(f"{batch} is damaged ({error}).\nGet the table again.") from None
        yield from (Path(path).name for path in paths)
        if batch.name.endswith(".compact"):  # A compacted batch includes all earlier ones.
            return


def _unsupported_error(table: Location, table_type: str) -> DataError:
    return DataError(
        f"{table} is {table_type}, and clickmill cannot tell which of its files are current.\n"
        "Export the table as plain Parquet, and use that as the input."
    )
