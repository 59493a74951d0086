"""Checks that an output file may be written, and assembles it from chunks, as Parquet or CSV."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.errors import DataError, UsageError, WorkspaceError
from clickmill.jobs.destination import check_outside_results
from clickmill.jobs.row_output.chunks import chunk_folder_for
from clickmill.jobs.row_output.kept_columns import UNALIGNED_ROWS
from clickmill.sources import file_format
from clickmill.sources.discovery.day import Day
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.files import atomic_write_path, flush_to_disk
from clickmill.storage.remote.urls import Location
from clickmill.units import format_count
from clickmill.workspace.store import Workspace

COLUMNS_KEY = b"clickmill.ids"
"""The key in the Parquet metadata whose value lists, as JSON, the columns before the result."""
OUTPUT_FORMAT = "1"
"""The version of the output's format."""
COPY_ROWS = 1 << 20
"""The number of rows that are copied from a chunk to the output at a time."""
MAX_HEADER_BYTES = 1 << 20
_SEPARATORS = {".csv": ",", ".tsv": "\t"}


@dataclass(frozen=True, kw_only=True)
class OutputFile:
    """A file with one row for each input row. Its extension chooses between Parquet and text."""

    path: Path
    columns: Sequence[str]
    """The ids and the kept columns, in order. An id is left out if no input has it."""
    result: pa.Field
    """The last column."""
    key: bytes
    """The key in the Parquet metadata that marks the file as this command's output."""
    identity: str
    """The value of that key, which identifies the model."""

    def check(self, workspace: Workspace, days: Sequence[Day], model_path: Path) -> None:
        """Raises if writing would destroy anything other than an earlier file of such results."""
        if self.result.name in self.columns:
            raise UsageError(
                f"The output has a column {self.result.name} of its own, so it cannot carry the "
                "input's.\nLeave that out of --keep, or rename it in the schema."
            )
        self._check_inputs_survive(days, model_path)
        check_outside_results(workspace, self.path)
        if self.path.exists() and not self._holds_only_results():
            raise WorkspaceError(
                f"{self.path} is there already, and it holds something other than clickmill's "
                f"{self.result.name}s, or columns that would be lost.\nDelete it, or name another "
                "file with --out."
            )

    def join_chunks(self, chunks: Sequence[Path], kept_chunks: Sequence[Path] = ()) -> None:
        """Concatenates the chunks into the file, which is replaced atomically.

        `kept_chunks` hold further columns of the same rows, and may be cut at other rows.
        """
        schema = self._schema([*chunks, *kept_chunks])
        tables = _read_tables(chunks)
        if kept_chunks:
            tables = _side_by_side(tables, _read_tables(kept_chunks))
        tables = (_conform(table, schema) for table in tables)
        with atomic_write_path(self.path) as temporary_path:
            if self._separator:
                _write_text(temporary_path, schema, tables, self._separator)
            else:
                with pq.ParquetWriter(temporary_path, schema, use_dictionary=False) as writer:
                    for table in tables:
                        writer.write_table(table)
            flush_to_disk(temporary_path)

    def warn_of_nulls(self, bad_row_count: int, warn: Callable[[str], None]) -> None:
        """Says how many rows have a null result, if any do."""
        if bad_row_count:
            rows = format_count(bad_row_count, "bad row")
            warn(f"{self.path} has a null {self.result.name} for {rows}.")

    @property
    def _separator(self) -> str | None:
        return _SEPARATORS.get(self.path.suffix.lower())

    def _schema(self, chunks: Sequence[Path]) -> pa.Schema:
        """Returns the columns that any chunk has. One whose type varies becomes text."""
        types: dict[str, set[pa.DataType]] = {}
        for path in chunks if self.columns else ():
            with open_parquet(path) as chunk:
                for field in chunk.schema_arrow:
                    types.setdefault(field.name, set()).add(field.type)
        fields = []
        for name in filter(types.__contains__, dict.fromkeys(self.columns)):
            data_type, *others = types[name] - {pa.null()} or {pa.null()}
            fields.append(pa.field(name, pa.string() if others else data_type))
        metadata = {self.key: self.identity, "clickmill.format": OUTPUT_FORMAT}
        if fields:
            metadata[COLUMNS_KEY] = json.dumps([field.name for field in fields])
        return pa.schema([*fields, self.result], metadata)

    def _check_inputs_survive(self, days: Sequence[Day], model_path: Path) -> None:
        """Raises if an input is this file, or is in the folder of chunks, which gets deleted."""
        replaced_file = self.path.resolve()
        deleted_folder = chunk_folder_for(self.path).resolve()
        input_files = [path for day in days for path in (*day.files, *day.compressed_copies)]
        for path in [model_path, *input_files]:
            if not isinstance(path, Path):
                continue  # This is a URL.
            real_path = path.resolve()
            if real_path == replaced_file or real_path.is_relative_to(deleted_folder):
                raise WorkspaceError(
                    f"Will not write {self.path}: that would replace the input {path}.\n"
                    "Name another file with --out."
                )

    def _holds_only_results(self) -> bool:
        if not self.path.is_file():
            return False
        if self._separator:  # Text has no metadata, so it must have no column that would be lost.
            with self.path.open(encoding="utf-8", errors="replace") as file:
                header = next(
                    csv.reader([file.readline(MAX_HEADER_BYTES)], delimiter=self._separator)
                )
            return header[-1:] == [self.result.name] and set(header[:-1]) <= set(self.columns)
        metadata = parquet_metadata(self.path)
        if self.key not in metadata:
            return False
        # The metadata alone does not tell, because pyarrow keeps it when a user adds columns.
        with open_parquet(self.path) as parquet:
            names = [*json.loads(metadata.get(COLUMNS_KEY, b"[]")), self.result.name]
            return bool(parquet.schema_arrow.names == names)


def parquet_metadata(path: Location) -> dict[bytes, bytes]:
    """Returns a file's key-value metadata, which is empty if the file is not Parquet."""
    if not file_format.is_parquet(file_format.RawFile(path)):
        return {}
    with open_parquet(path) as file:
        return dict(file.metadata.metadata or {})


def _read_tables(chunks: Sequence[Path]) -> Iterator[pa.Table]:
    for path in chunks:
        with open_parquet(path) as chunk:
            if chunk.metadata.num_rows:
                yield from (pa.Table.from_batches([each]) for each in chunk.iter_batches(COPY_ROWS))


def _side_by_side(left: Iterator[pa.Table], right: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """Yields tables with the columns of both streams, whose tables must not be empty."""
    mine, theirs = next(left, None), next(right, None)
    while mine is not None and theirs is not None:
        count = min(len(mine), len(theirs))
        columns = [*mine[:count].columns, *theirs[:count].columns]
        yield pa.Table.from_arrays(columns, mine.column_names + theirs.column_names)
        mine = mine[count:] if len(mine) > count else next(left, None)
        theirs = theirs[count:] if len(theirs) > count else next(right, None)
    if mine is not None or theirs is not None:
        raise DataError(UNALIGNED_ROWS)


def _conform(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns the table in the schema's types, with nulls for the ids that its input lacks."""
    columns = []
    for field in schema:
        if field.name not in table.column_names:
            columns.append(pa.nulls(len(table), field.type))
        elif table[field.name].type == field.type:
            columns.append(table[field.name])
        else:
            columns.append(table[field.name].cast(field.type))
    return pa.Table.from_arrays(columns, schema=schema)


def _write_text(path: Path, schema: pa.Schema, tables: Iterable[pa.Table], separator: str) -> None:
    from pyarrow import csv as arrow_csv

    from clickmill.storage.text_cells import as_csv_column

    header = io.StringIO()
    names = as_csv_column(pa.array(schema.names)).to_pylist()
    csv.writer(header, delimiter=separator, lineterminator="\n").writerow(names)
    options = arrow_csv.WriteOptions(include_header=False, delimiter=separator)
    with path.open("wb") as file:
        file.write(header.getvalue().encode())
        for table in tables:
            text = io.BytesIO()
            try:
                columns = [as_csv_column(column.combine_chunks()) for column in table.columns]
                arrow_csv.write_csv(pa.Table.from_arrays(columns, schema.names), text, options)
            except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
                raise UsageError(
                    "A column of --keep holds values that a text file cannot.\n"
                    "Leave it out, or write a .parquet file."
                ) from None
            lines = text.getvalue()
            if len(schema) == 1 and table[0].null_count:  # Readers would skip an empty line.
                lines = re.sub(rb"(?m)^\n", b'""\n', lines)
            file.write(lines)
