"""Tells which files a table consists of, where its writer keeps a log of that.

Such a table's folder also holds files that were replaced, or that a failed write left behind.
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
from clickmill.storage.remote.urls import Location, Url

SPARK_LOG, HUDI_LOG, ICEBERG_LOG, SUMMARY = "_spark_metadata", ".hoodie", "metadata", "_metadata"
LOG_NAMES = delta.LOG, SPARK_LOG, HUDI_LOG

_SPARK_BATCH = re.compile(r"([0-9]+)(\.compact)?")
_ICEBERG_VERSION = re.compile(r"(v[0-9]+|[0-9]{5}-.*)(\.gz)?\.metadata\.json")
_HIVE_TRANSACTION = re.compile(r"base_[0-9]{7}(_v[0-9]+)?|(delete_)?delta_[0-9]{7}_[0-9]{7}.*")


@dataclass(frozen=True)
class LiveFiles:
    """The files that a table's log lists."""

    table: Location
    names: frozenset[str]
    """Paths relative to the table."""
    has_folders: bool = True
    """If not, `names` are the files' own names."""

    def __contains__(self, path: Location) -> bool:
        return self.name_of(path) in self.names

    def name_of(self, path: Location) -> str:
        return str(path).removeprefix(f"{self.table}/") if self.has_folders else path.name


class _SparkEntry(msgspec.Struct):
    path: str


def live_files(table: Location, entries: Collection[str]) -> LiveFiles | None:
    """Reads the log of a folder that has these entries. It returns None if there is no log."""
    if delta.LOG in entries:
        return LiveFiles(table, delta.live_paths(table))
    if HUDI_LOG in entries:
        raise _unreadable(table, "a Hudi table")
    if ICEBERG_LOG in entries and _is_iceberg_log(table / ICEBERG_LOG):
        raise _unreadable(table, "an Iceberg table")
    if any(map(_HIVE_TRANSACTION.fullmatch, entries)):
        raise _unreadable(table, "a transactional Hive table")
    if SPARK_LOG in entries:
        return LiveFiles(table, frozenset(_streamed_names(table / SPARK_LOG)), has_folders=False)
    return None


def live_files_above(table: Location) -> LiveFiles | None:
    """Does the same for a folder of which the user named only a part, and which is not listed."""
    if isinstance(table, Url) and str(table).startswith("http"):  # Web servers have no folders.
        return None
    if table.name == "data" and _is_iceberg_log(table.parent / ICEBERG_LOG):
        raise _unreadable(table.parent, "an Iceberg table")
    return live_files(table, [name for name in LOG_NAMES if (table / name).is_dir()])


def check_summary(table: Location, parts: Collection[Location]) -> None:
    """Refuses parts that the `_metadata` file leaves out. Dask would skip them, and others not."""
    try:
        with (table / SUMMARY).open("rb") as file:
            summary = pq.read_metadata(file)
    except (pa.ArrowException, OSError):  # The parts can be read without it.
        return
    groups = map(summary.row_group, range(summary.num_row_groups))
    listed = {group.column(0).file_path for group in groups if group.num_columns} - {""}
    unlisted = [path for path in parts if str(path).removeprefix(f"{table}/") not in listed]
    # A summary that lists none of the parts is about other files, or holds only the schema.
    for path in unlisted if len(unlisted) < len(parts) else []:
        with open_parquet(path) as part:
            if part.metadata.num_rows:
                raise DataError(
                    f"{table / SUMMARY} does not list {path}, which an earlier write may have left "
                    f"behind.\nRemove the parts that it does not list, or remove {SUMMARY} if they "
                    "belong to the table."
                )


def _is_iceberg_log(folder: Location) -> bool:
    if not folder.is_dir():
        return False
    try:
        return any(_ICEBERG_VERSION.match(entry.name) for entry in folder.iterdir())
    except PermissionError:
        return False


def _streamed_names(log: Location) -> Iterator[str]:
    """A batch's file has a version line, and then a line of JSON for each file that it wrote."""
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
        if batch.name.endswith(".compact"):  # It repeats all earlier batches.
            return


def _unreadable(table: Location, kind: str) -> DataError:
    return DataError(
        f"{table} is {kind}, and clickmill cannot tell which of its files are current.\n"
        "Export the table as plain Parquet, and name that."
    )
