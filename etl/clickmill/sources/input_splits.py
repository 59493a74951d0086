"""Cuts a day into input splits, the pieces of its files that can be read independently.

An input split is a byte range of plain text, some Parquet row groups, or a whole file that can only
be read from its start. Reading it gives one block for each of its parts.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources.discovery.day import Day
from clickmill.sources.file_format import FileProbe, RawFile
from clickmill.sources.parquet.partition_columns import refuse_unknown_label
from clickmill.sources.readers.base import FileInfo, InputSplit, Reader
from clickmill.sources.readers.selection import select_reader
from clickmill.storage.files import stat_times

REQUEST_THREADS = 16
"""The number of remote files that are inspected at the same time."""


def cut_day(
    day: Day, part_rows: int, schema: Schema, side_tables: Path | None = None
) -> list[InputSplit]:
    """Returns the input splits of all of a day's files, in row order.

    It raises a DataError if the day has no rows, or if its files do not fit the schema or each
    other. `side_tables` is the folder with the copies of the tables that the schema joins.
    """
    cut_file = partial(_cut_file, day=day, part_rows=part_rows, schema=schema)
    if isinstance(day.location, Path) or day.members:
        splits_by_file = list(map(cut_file, day.raw_files))
    else:
        with ThreadPoolExecutor(REQUEST_THREADS) as threads:
            splits_by_file = list(threads.map(cut_file, day.raw_files))
    splits = [split for file_splits in splits_by_file for split in file_splits]
    nonempty_splits = [split for split in splits if split.expected_rows]
    if not nonempty_splits:
        raise no_rows_error(day)
    for reader in dict.fromkeys(split.reader for split in nonempty_splits):
        reader.check_day(nonempty_splits, schema)
    _check_labels(day, nonempty_splits, schema)
    if day.is_external and _is_any_normalized(nonempty_splits, schema):
        return [replace(split, fractional=True) for split in splits]
    if side_tables:
        return [replace(split, side_tables=side_tables) for split in splits]
    return splits


def has_rows(file: RawFile, schema: Schema) -> bool:
    """Returns whether the file has rows. It raises a DataError if it is not a valid click log."""
    _, info = _inspect(file, schema)
    return info.expected_rows > 0


def no_rows_error(day: Day) -> DataError:
    """Returns the error to raise for a day without rows."""
    return DataError(f"{day} is empty: it holds no rows.\nRemove it, or get it again.")


def _inspect(
    file: RawFile, schema: Schema, *, may_be_prepared: bool = False
) -> tuple[Reader, FileInfo]:
    probe = FileProbe(file, may_be_prepared)
    reader = select_reader(probe, schema)
    return reader, reader.inspect(probe, schema)


def _cut_file(file: RawFile, *, day: Day, part_rows: int, schema: Schema) -> list[InputSplit]:
    status = file.path.stat()
    inspect = partial(_inspect, schema=schema, may_be_prepared=day.is_external)
    reader, info = day.member_formats.get(file, inspect) if day.member_formats else inspect(file)
    return [
        InputSplit(
            reader=reader,
            schema=schema,
            file=file,
            info=info,
            start=span.start,
            stop=span.stop,
            expected_rows=span.expected_rows,
            part_rows=part_rows,
            file_size=status.st_size,
            file_times=stat_times(status),
        )
        for span in reader.split(info, status.st_size, part_rows, schema)
    ]


def _check_labels(day: Day, splits: Sequence[InputSplit], schema: Schema) -> None:
    """Raises a DataError if only some splits have labels, or if a partition may be the label."""
    first = splits[0]
    for split in splits:
        if split.labelled != first.labelled:
            raise DataError(
                f"Only one of {first.file} and {split.file} has labels.\n"
                "Move the part files without labels to a folder of their own."
            )
    if not first.labelled and not schema.log:
        refuse_unknown_label([file.partitions for file in day.raw_files], str(day), schema)


def _is_any_normalized(splits: Sequence[InputSplit], schema: Schema) -> bool:
    one_per_file = {split.file: split for split in splits}.values()
    return any(split.reader.is_normalized(split.file, split.info, schema) for split in one_per_file)
