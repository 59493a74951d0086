"""Reads the Parquet files of a user's log with pyarrow."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from clickmill.errors import DataError
from clickmill.sources.file_format import RawFile
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.cells import show_cell
from clickmill.sources.logs.formats.base import Batches, LogFile, RawBatch, part_bytes
from clickmill.sources.parquet.files import open_parquet, read_footer
from clickmill.sources.readers.base import InputSplit, ReadState, Span
from clickmill.sources.readers.parquet import group_spans, parquet_fingerprints

MIN_VALUE_BYTES = 4
"""Each value counts as at least this large, since the file's dictionaries hide their true size."""


@dataclass(frozen=True, kw_only=True)
class ParquetLogFile(LogFile):
    """A Parquet file. Its input splits are ranges of row groups."""

    group_rows: Sequence[int]
    row_bytes: float
    """The estimated size of a decoded row."""

    @classmethod
    def inspect(cls, file: RawFile) -> "ParquetLogFile":
        """Reads the file's footer. A struct's fields become columns with dots in their names."""
        footer = read_footer(file.path)
        if b"clickmill.transform" in (footer.metadata or {}):
            raise DataError(f"{file} is prepared already: clickmill wrote it.\nUse the raw logs.")
        with open_parquet(file.path, metadata=footer, pre_buffer=False) as parquet:
            arrow_schema = parquet.schema_arrow
        groups = [footer.row_group(index) for index in range(footer.num_row_groups)]
        row_bytes = 1.0
        if first := next((group for group in groups if group.num_rows), None):
            chunks = map(first.column, range(first.num_columns))
            sizes = (max(c.total_uncompressed_size, MIN_VALUE_BYTES * c.num_values) for c in chunks)
            row_bytes = sum(sizes) / first.num_rows
        return cls(
            file=file,
            columns=tuple(flatten(arrow_schema.empty_table()).column_names),
            description="Parquet",
            expected_rows=footer.num_rows,
            is_sequential=False,
            group_rows=[group.num_rows for group in groups],
            row_bytes=row_bytes,
        )

    def spans(self, file_size: int, part_rows: int) -> list[Span]:
        return group_spans(self.group_rows, self._batch_rows(part_rows))

    def read(self, split: InputSplit, state: ReadState, names: Mapping[str, str]) -> Batches:
        if state.needs_fingerprints:
            state.stored, state.content = parquet_fingerprints(split)
        if not split.expected_rows:
            return
        batch_count = math.ceil(split.expected_rows / self._batch_rows(split.part_rows))
        batch_rows = math.ceil(split.expected_rows / batch_count)
        columns = list(dict.fromkeys(names.values()))
        path = self.file.path
        with open_parquet(path, metadata=read_footer(path)) as parquet:
            groups = range(split.start, split.stop)
            for batch in parquet.iter_batches(batch_rows, groups, columns, use_threads=False):
                table = flatten(pa.Table.from_batches([batch]))
                table = pa.table({name: table[actual] for name, actual in names.items()})
                rows_before = state.position.lines
                state.position.lines += len(batch)
                yield self._batch(split, table, len(batch), rows_before)

    def _batch(self, split: InputSplit, table: pa.Table, row_count: int, before: int) -> RawBatch:
        first_row = sum(self.group_rows[: split.start])
        return RawBatch(
            table,
            BadRows(row_count),
            line_of=lambda row: before + row + 1,
            text_of=lambda row: "\t".join(show_cell(column[row]) for column in table.columns),
            locate=lambda number: f"{self.file}, row {first_row + number:,}",
        )

    def _batch_rows(self, part_rows: int) -> int:
        return max(1, min(part_rows, int(part_bytes(part_rows) / self.row_bytes)))


def flatten(table: pa.Table) -> pa.Table:
    """Replaces each struct with its fields, at any depth."""
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table
