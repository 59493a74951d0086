"""Reads the rows to cluster from Parquet files, and writes their labels as Parquet."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.steps import UnsupportedEncodingError
from clickmill.prepared.columns import stored_names
from clickmill.prepared.table import TableFile
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.arrow import (
    arrow_null_mask,
    arrow_to_float32,
    arrow_values,
    numbers_to_arrow,
)
from clickmill.storage.files import atomic_write_path

CHUNK_ROWS = 1 << 18
"""A file's rows are loaded in chunks of at most this many."""
TAKE_BATCH_ROWS = 1 << 16
"""pyarrow decodes this many rows at a time when only some of them are wanted."""
STACK_ROWS = 1 << 13
"""Columns are joined into rows this many at a time, so that the rows stay in the cache."""
_LABEL_SCHEMA = pa.schema([pa.field("cluster", pa.int32(), nullable=False)])


def read_columns(
    file: TableFile, columns: Sequence[str]
) -> Generator[tuple[int, list[Array]], None, None]:
    """Yields, for each chunk, the index of its first row in the table and its columns as float32.

    A missing value becomes 0.
    """
    first_row = file.first_row
    with open_parquet(file.path) as parquet:
        names = stored_names(file, parquet.schema_arrow, columns)
        for batch in parquet.iter_batches(CHUNK_ROWS, columns=names, use_threads=False):
            values = [arrow_to_float32(batch.column(name)) for name in names]
            if file.is_external or any(column.null_count for column in batch.columns):
                values = [np.where(np.isnan(column), np.float32(0), column) for column in values]
            yield first_row, values
            first_row += batch.num_rows


def read_rows(file: TableFile, columns: Sequence[str]) -> Iterator[tuple[int, Array]]:
    """Yields the same chunks as `read_columns`, each as one row-major array."""
    rows = _read_own_rows(file, columns, np.float32)
    if rows is not None:
        for start in range(0, len(rows), CHUNK_ROWS):
            yield file.first_row + start, rows[start : start + CHUNK_ROWS]
        return
    for first_row, values in read_columns(file, columns):
        rows = np.empty((len(values[0]), len(values)), np.float32)
        for start in range(0, len(rows), STACK_ROWS):
            span = slice(start, start + STACK_ROWS)
            np.stack([column[span] for column in values], axis=1, out=rows[span])
        yield first_row, rows


def read_clicks(file: TableFile) -> Array | None:
    """Returns a mask of the clicked rows, or None if the file has no rows or no numeric label."""
    if not file.rows or not file.schema.label:
        return None
    labels = _read_own_rows(file, [file.schema.label], np.int32)
    if labels is not None:
        return np.asarray(labels[:, 0] == 1)
    with open_parquet(file.path) as parquet:
        if file.schema.label not in parquet.schema_arrow.names:
            return None
        column = parquet.read([file.schema.label], use_threads=False)[0].combine_chunks()
        try:
            return np.asarray(arrow_to_float32(column) == 1)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            return None


def take_cells(file: TableFile, columns: Sequence[str], indices: Array, dtype: DTypeLike) -> Array:
    """Returns the file's rows at these ascending indices of the table, with 0 for missing cells."""
    if not file.is_external:
        # The kernel reads only clickmill's own files. If it fails, pyarrow reports what is wrong.
        with suppress(UnsupportedEncodingError, KeyError, OSError, pa.ArrowException):
            values = host().take_cells(file.path, columns, indices - file.first_row)
            return np.array(values, dtype).T
    return _take_cells_with_pyarrow(file, columns, indices, dtype)


@contextmanager
def label_writer(path: Path) -> Iterator[Callable[[Array], None]]:
    """Yields a function that appends labels to a Parquet file, which is written atomically."""
    with (
        atomic_write_path(path) as temporary_path,
        pq.ParquetWriter(temporary_path, _LABEL_SCHEMA, compression="zstd") as writer,
    ):
        yield lambda labels: writer.write_table(
            pa.Table.from_arrays([numbers_to_arrow(labels)], schema=_LABEL_SCHEMA)
        )


def _read_own_rows(file: TableFile, columns: Sequence[str], dtype: DTypeLike) -> Array | None:
    """Returns all rows of a file that clickmill wrote, or None if pyarrow has to read them."""
    if not file.is_external:
        with suppress(UnsupportedEncodingError, OSError):
            return host().read_rows(file.path, columns, dtype)
    return None


def _take_cells_with_pyarrow(
    file: TableFile, columns: Sequence[str], indices: Array, dtype: DTypeLike
) -> Array:
    cells = np.zeros((len(columns), len(indices)), dtype)
    first_row = file.first_row
    start = 0
    with open_parquet(file.path) as parquet:
        names = stored_names(file, parquet.schema_arrow, columns)
        for batch in parquet.iter_batches(TAKE_BATCH_ROWS, columns=names, use_threads=False):
            stop = indices.searchsorted(first_row + batch.num_rows)
            positions = indices[start:stop] - first_row
            for output, name in zip(cells, names, strict=True):
                column = batch.column(name)
                if column.null_count < len(column):
                    values = arrow_values(column, column.type.to_pandas_dtype())[positions]
                    is_missing = arrow_null_mask(column)[positions] | np.isnan(values)
                    output[start:stop] = np.where(is_missing, 0, values)
            if stop == len(indices):
                break
            first_row += batch.num_rows
            start = stop
    return cells.T
