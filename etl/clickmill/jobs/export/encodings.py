"""Turns rows into the bytes of a binary, Parquet or CSV file.

A file is a header, segments that tasks encode independently, and a footer. The rows arrive as a
row matrix (see prepared/row_matrix.py).
"""

import csv
import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa

from clickmill.backends import host
from clickmill.backends.parquet_chunks import PARQUET_MAGIC, ChunkMetadata
from clickmill.prepared.row_matrix import Rows, extract_column, with_memory_order
from clickmill.schema import Column
from clickmill.storage.arrow import keys_to_arrow_hex, numbers_to_arrow, parquet_bytes
from clickmill.storage.files import FileFingerprint, write_file

WORD_BYTES = 4
"""The size of one cell of a row matrix."""
BATCH_ROWS = 1 << 13
"""Binary and CSV segments are encoded this many rows at a time, which keeps the buffers small."""

RowGroupMetadata = list[ChunkMetadata | bytes]
"""The metadata of each column of a row group, or else the footer that pyarrow wrote for it."""


@dataclass(frozen=True)
class BinaryEncoding:
    """Stores a range of columns as a row-major matrix of 32-bit values."""

    first_column: int
    column_count: int
    npy_dtype: str | None = None
    """The dtype to declare in a .npy header. If it is None, the file has no header."""

    @property
    def row_bytes(self) -> int:
        """The size of every row in the file."""
        return WORD_BYTES * self.column_count

    def header(self, row_count: int) -> bytes:
        """Returns the .npy header for this many rows, or no bytes for a plain binary file."""
        if not self.npy_dtype:
            return b""
        fields = {
            "descr": np.dtype(self.npy_dtype).str,
            "fortran_order": False,
            "shape": (row_count, self.column_count),
        }
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(header, fields)
        return header.getvalue()

    def encode(self, rows: Rows, column_chunks: RowGroupMetadata) -> Iterator[Any]:
        """Yields the bytes of the rows. `column_chunks` is only for Parquet."""
        columns = slice(self.first_column, self.first_column + self.column_count)
        for first in range(0, len(rows), BATCH_ROWS):
            batch = rows[first : first + BATCH_ROWS, columns]
            yield np.ascontiguousarray(batch).data.cast("B")

    def footer(self, row_groups: Sequence[RowGroupMetadata]) -> bytes:
        """Returns no bytes, because a binary file has no footer."""
        return b""


@dataclass(frozen=True)
class ParquetEncoding:
    """Stores each segment as one row group of a Parquet file."""

    columns: Sequence[Column]
    """The columns of the row matrix."""
    file_columns: Sequence[Column]
    """The same columns, with the types that they get in the file."""
    metadata: Mapping[str, str]
    """The key-value metadata of the footer."""
    row_bytes = None
    """Rows have no fixed size."""

    def header(self, row_count: int) -> bytes:
        """Returns the magic bytes that start every Parquet file."""
        return PARQUET_MAGIC

    def encode(self, rows: Rows, column_chunks: RowGroupMetadata) -> Iterator[Any]:
        """Yields the bytes of a row group, and adds each column's metadata to `column_chunks`."""
        if isinstance(rows, pa.Table):
            pages, footer = host().split_file(parquet_bytes(rows.combine_chunks(), self.metadata))
            column_chunks.append(footer)
            yield pages
            return
        rows = with_memory_order(rows, by_column=True)
        for index, column in enumerate(self.file_columns):
            values, nulls = extract_column(rows, self.columns, index)
            is_present = None if nulls is None else ~nulls
            buffers, column_chunk = host().encode_column(values, is_present, column.dtype)
            column_chunks.append(column_chunk)
            yield from buffers

    def footer(self, row_groups: Sequence[RowGroupMetadata]) -> bytes:
        """Returns the footer, given the column metadata that `encode` gave for each row group."""
        entries = [entry for group in row_groups for entry in group]
        if footers := [entry for entry in entries if isinstance(entry, bytes)]:
            return host().join_footers(footers)
        groups = cast(Sequence[Sequence[ChunkMetadata]], row_groups)
        return host().parquet_footer(self.file_columns, groups, self.metadata)

    def write(self, path: Path, rows: Rows) -> FileFingerprint:
        """Writes the rows as a whole file with one row group."""

        def buffers() -> Iterator[Any]:
            column_chunks: RowGroupMetadata = []
            yield self.header(len(rows))
            yield from self.encode(rows, column_chunks)
            yield self.footer([column_chunks])

        return write_file(path, buffers())


@dataclass(frozen=True)
class CsvEncoding:
    """Stores rows as comma-separated text, with raw hashes in hex."""

    columns: Sequence[Column]
    row_bytes = None
    """Rows have no fixed size."""

    def header(self, row_count: int) -> bytes:
        """Returns the line of column names."""
        names = [column.name for column in self.columns]
        if not all(map(str.isidentifier, names)):
            from clickmill.storage.text_cells import as_csv_column

            names = as_csv_column(pa.array(names)).to_pylist()
        line = io.StringIO()
        csv.writer(line).writerow(names)
        return line.getvalue().removesuffix("\r\n").encode() + b"\n"

    def encode(self, rows: Rows, column_chunks: RowGroupMetadata) -> Iterator[Any]:
        """Yields the lines of the rows. `column_chunks` is only for Parquet."""
        from pyarrow.csv import WriteOptions, write_csv

        names = [column.name for column in self.columns]
        options = WriteOptions(
            include_header=False,
            batch_size=BATCH_ROWS,
            quoting_style="needed" if isinstance(rows, pa.Table) else "none",
        )
        for first in range(0, len(rows), BATCH_ROWS):
            batch = rows[first : first + BATCH_ROWS]
            arrays = [self._arrow_column(batch, index) for index in range(len(names))]
            text = pa.BufferOutputStream()
            write_csv(pa.RecordBatch.from_arrays(arrays, names), text, options)
            yield text.getvalue()

    def footer(self, row_groups: Sequence[RowGroupMetadata]) -> bytes:
        """Returns no bytes, because a CSV file has no footer."""
        return b""

    def _arrow_column(self, rows: Rows, index: int) -> pa.Array:
        if isinstance(rows, pa.Table):
            from clickmill.storage.text_cells import as_csv_column

            return as_csv_column(rows.column(index).combine_chunks())
        values, nulls = extract_column(rows, self.columns, index)
        values = np.ascontiguousarray(values)
        if values.dtype == np.uint32:  # Only raw hashes have this type.
            return keys_to_arrow_hex(values, nulls)
        return numbers_to_arrow(values, nulls)


Encoding = BinaryEncoding | ParquetEncoding | CsvEncoding
