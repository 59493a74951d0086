"""Reads the first rows of a log's files, from which a schema is inferred and bound."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import pyarrow as pa

from clickmill.backends import host
from clickmill.backends.steps import Position
from clickmill.errors import DataError
from clickmill.log_schema import FileSettings
from clickmill.schema import Schema
from clickmill.sources.file_format import FileProbe, RawFile
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.categories import is_list
from clickmill.sources.logs.cells import TEXT, Cells, plain_array
from clickmill.sources.logs.formats.base import Batches, LogFile, fold
from clickmill.sources.logs.formats.parquet import ParquetLogFile
from clickmill.sources.logs.formats.selection import recognize
from clickmill.sources.readers.base import InputSplit, ReadState
from clickmill.sources.readers.logs import LogDetails, LogReader, read_batches
from clickmill.storage.arrow import flags_to_arrow
from clickmill.storage.files import stat_times

MAX_FILES = 4
"""A sample takes this many files, spread from the first to the last."""
MAX_EMPTY_FILES = 1000
TEXT_LISTS = pa.large_list(TEXT)


@dataclass(frozen=True)
class Sample:
    """The first rows of some files together, with every value as text or as a list of texts."""

    columns: dict[str, pa.Array]
    types: dict[str, pa.DataType]
    """The type that each column has in the first file that has it. Text files give strings."""
    row_count: int
    files: list[LogFile]

    @property
    def source(self) -> str:
        """Returns the first file's name, for messages."""
        return str(self.files[0].file)

    def cells(self, name: str) -> Cells:
        """Returns a column's distinct cells. Its bad rows are collected apart from any other's."""
        return Cells.of(name, self.columns[name], BadRows(self.row_count))


def read_sample(
    files: Sequence[RawFile],
    settings: FileSettings,
    wanted: Collection[str] | None,
    labels: Collection[str],
    max_rows: int,
) -> Sample:
    """Returns about `max_rows` rows. `wanted` and `labels` are as `recognize` takes them.

    The sample has the wanted columns that the files have, or all of them if `wanted` is None.
    """
    log_files = list(_spread_files(files, settings, wanted, labels))
    if not log_files:
        raise DataError(f"{files[0]} is empty: it holds no rows.\nRemove it, or get it again.")
    if wanted is None:
        names = (name for file in log_files for name in _all_names(file))
        by_folded: dict[str, str] = {}
        for name in names:
            by_folded.setdefault(fold(name), name)
        wanted = list(dict.fromkeys([*log_files[0].columns, *by_folded.values()]))
    types: dict[str, pa.DataType] = {}
    tables = []
    for file in log_files:
        with closing(read_whole_file(file, wanted, max_rows // len(log_files))) as batches:
            if (batch := next(batches, None)) is None:
                continue
            columns = {}
            for name in batch.table.column_names:
                column = plain_array(batch.table[name])
                if not pa.types.is_null(column.type):
                    types.setdefault(name, _value_type(column.type))
                if name not in types or is_list(column.type) == is_list(types[name]):
                    columns[name] = _as_texts(name, column)
            is_good = flags_to_arrow(~batch.bad_rows.is_bad)
            tables.append(pa.table(columns).filter(is_good) if columns else pa.table({}))
    table = pa.concat_tables(tables, promote_options="default") if tables else pa.table({})
    found = dict(zip(table.column_names, table.columns, strict=True))
    columns = {name: plain_array(found[name]) for name in wanted if name in found}
    return Sample(columns, {name: types.get(name, TEXT) for name in columns}, len(table), log_files)


def read_whole_file(file: LogFile, names: Iterable[str], part_rows: int) -> Batches:
    """Yields a file's rows in this process, with those of the named columns that it has."""
    names = list(names)
    details = LogDetails.of(file, names)
    status = file.file.path.stat()
    stop = len(file.group_rows) if isinstance(file, ParquetLogFile) else status.st_size
    split = InputSplit(
        reader=LogReader(),
        schema=Schema("", (), ()),
        file=file.file,
        info=details.file_info(labelled=False, description=file.description),
        start=0,
        stop=stop,
        expected_rows=file.expected_rows,
        part_rows=part_rows,
        file_size=status.st_size,
        file_times=stat_times(status),
    )
    state = ReadState(
        backend=host(),
        position=Position(),
        skip_bad_rows=False,
        pad_short_rows=False,
        spare_core=False,
        needs_fingerprints=False,
    )
    return read_batches(split, state, names)


def _spread_files(
    files: Sequence[RawFile],
    settings: FileSettings,
    wanted: Collection[str] | None,
    labels: Collection[str],
) -> Iterator[LogFile]:
    """Yields up to MAX_FILES files that have rows. An empty one gives way to the next."""
    starts = sorted({index * (len(files) - 1) // (MAX_FILES - 1) for index in range(MAX_FILES)})
    for start, stop in zip(starts, [*starts[1:], len(files)], strict=True):
        for file in files[start:stop][:MAX_EMPTY_FILES]:
            log_file = recognize(FileProbe(file), settings, wanted, labels)
            if log_file.expected_rows:
                yield log_file
                break


def _all_names(file: LogFile) -> list[str]:
    return [*file.columns, *(key for key, _ in file.file.partitions)]


def _value_type(data_type: pa.DataType) -> pa.DataType:
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def _as_texts(name: str, column: pa.Array) -> pa.Array:
    """Returns a column as text. Whatever cannot be text, such as a map, becomes null."""
    if pa.types.is_null(column.type):
        return column
    if is_list(column.type):
        try:
            return column.cast(TEXT_LISTS)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return pa.nulls(len(column), TEXT_LISTS)
    cells = Cells.of(name, column, BadRows(len(column)))
    return cells.expand(cells.texts(()))
