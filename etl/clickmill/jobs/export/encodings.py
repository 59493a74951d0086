"""The kinds of file. Each is a head, pieces that tasks encode on their own, and a tail."""

import io
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.parquet_chunks import PARQUET_MAGIC, ChunkFacts
from clickmill.prepared.row_matrix import extract_column, with_memory_order
from clickmill.schema import Column
from clickmill.storage.arrow import keys_to_arrow_hex, numbers_to_arrow
from clickmill.storage.files import FileFingerprint, write_file

BATCH_ROWS = 1 << 13


@dataclass(frozen=True)
class Matrix:
    """Some of the columns, row by row, as they lie in memory."""

    first: int
    count: int
    npy_dtype: str | None = None
    """For a .npy file. Without one, there is no header."""

    @property
    def row_bytes(self) -> int:
        return 4 * self.count

    def head(self, rows: int) -> bytes:
        file = io.BytesIO()
        if self.npy_dtype:
            about = {"descr": np.dtype(self.npy_dtype).str, "fortran_order": False}
            np.lib.format.write_array_header_1_0(file, about | {"shape": (rows, self.count)})
        return file.getvalue()

    def encode(self, rows: Array, facts: list[ChunkFacts]) -> Iterator[Any]:
        for first in range(0, len(rows), BATCH_ROWS):
            some = rows[first : first + BATCH_ROWS, self.first : self.first + self.count]
            yield np.ascontiguousarray(some).data.cast("B")

    def tail(self, groups: Sequence[Sequence[ChunkFacts]]) -> bytes:
        return b""


@dataclass(frozen=True)
class Parquet:
    """A row group for each piece."""

    columns: Sequence[Column]
    stored: Sequence[Column]
    """The same, with the types that the file has."""
    metadata: Mapping[str, str]
    row_bytes = None

    def head(self, rows: int) -> bytes:
        return PARQUET_MAGIC

    def encode(self, rows: Array, facts: list[ChunkFacts]) -> Iterator[Any]:
        rows = with_memory_order(rows, by_column=True)
        for index, column in enumerate(self.stored):
            values, nulls = extract_column(rows, self.columns, index)
            present = None if nulls is None else ~nulls
            buffers, found = host().encode_column(values, present, column.dtype)
            facts.append(found)
            yield from buffers

    def tail(self, groups: Sequence[Sequence[ChunkFacts]]) -> bytes:
        return host().parquet_footer(self.stored, groups, self.metadata)

    def write(self, path: Path, rows: Array) -> FileFingerprint:
        """Writes a whole file of one row group."""

        def buffers() -> Iterator[Any]:
            facts: list[ChunkFacts] = []
            yield self.head(len(rows))
            yield from self.encode(rows, facts)
            yield self.tail([facts])

        return write_file(path, buffers())


@dataclass(frozen=True)
class Csv:
    columns: Sequence[Column]
    row_bytes = None

    def head(self, rows: int) -> bytes:
        return ",".join(column.name for column in self.columns).encode() + b"\n"

    def encode(self, rows: Array, facts: list[ChunkFacts]) -> Iterator[Any]:
        from pyarrow import csv

        names = [column.name for column in self.columns]
        options = csv.WriteOptions(
            include_header=False, batch_size=BATCH_ROWS, quoting_style="none"
        )
        for first in range(0, len(rows), BATCH_ROWS):
            some, text = rows[first : first + BATCH_ROWS], pa.BufferOutputStream()
            arrays = [_as_text(*extract_column(some, self.columns, at)) for at in range(len(names))]
            batch = pa.RecordBatch.from_arrays(arrays, names)
            csv.write_csv(batch, text, options)
            yield text.getvalue()

    def tail(self, groups: Sequence[Sequence[ChunkFacts]]) -> bytes:
        return b""


def _as_text(values: Array, nulls: Array | None) -> pa.Array:
    is_hash = values.dtype == np.uint32
    return (keys_to_arrow_hex if is_hash else numbers_to_arrow)(np.ascontiguousarray(values), nulls)


Encoding = Matrix | Parquet | Csv
