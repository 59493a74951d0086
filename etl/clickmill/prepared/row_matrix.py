"""Holds prepared rows as a matrix of 32-bit words, so that any schema is shuffled the same way.

A row has one word for each column. If any column is nullable, a null bitmap follows, with one bit
for each column.

The rows of a user's log that has ids, times or lists do not fit in words. They are held as an Arrow
table instead, which the functions here take as well.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.schema import Column
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.arrow import arrow_null_mask, arrow_values

WORD_BITS = 32
BLOCK_ROWS = 2048
"""Transposing this many rows at a time keeps the source and the target in the CPU cache."""
CARRIED_WORDS = 6
"""The estimated size of a cell of a column that is carried through, such as an id."""

Rows = Any
"""A matrix of words, or a `pyarrow.Table`. Both have a length, and can be sliced."""


def count_row_words(columns: Sequence[Column]) -> int:
    """Returns the words in a row, including its null bitmap. For a table, it is an estimate."""
    if not all(column.is_word for column in columns):
        return sum(
            CARRIED_WORDS if each.is_carried else 1 + each.max_items // 2 for each in columns
        )
    if any(column.is_optional for column in columns):
        return len(columns) + math.ceil(len(columns) / WORD_BITS)
    return len(columns)


def read_rows(path: Path, columns: Sequence[Column]) -> Rows:
    """Reads a prepared Parquet file into a column-major row matrix. A null's word is zero."""
    with open_parquet(path) as file:
        if not all(column.is_word for column in columns):
            names = [column.name for column in columns]
            return file.read(names, use_threads=False).select(names).replace_schema_metadata()
        words = np.zeros((count_row_words(columns), file.metadata.num_rows), np.uint32)
        for index, column in enumerate(columns):
            chunks = file.read([column.name], use_threads=False)[column.name].chunks
            np.concatenate([arrow_values(chunk, np.uint32) for chunk in chunks], out=words[index])
            if column.is_optional:
                nulls = np.concatenate(list(map(arrow_null_mask, chunks)))
                words[index, nulls] = 0
                word, bit = divmod(index, WORD_BITS)
                words[len(columns) + word] |= nulls.astype(np.uint32) << np.uint32(bit)
    return words.T


def with_memory_order(rows: Array, *, by_column: bool) -> Array:
    """Returns the matrix in column-major or row-major order, and copies it only if necessary."""
    contiguous_axis = 0 if by_column else 1
    if rows.strides[contiguous_axis] == rows.itemsize:
        return rows
    reordered = np.empty(rows.shape, rows.dtype, "F" if by_column else "C")
    for first in range(0, len(rows), BLOCK_ROWS):
        reordered[first : first + BLOCK_ROWS] = rows[first : first + BLOCK_ROWS]
    return reordered


def take_rows(rows: Rows, indices: Array) -> Rows:
    """Returns the rows at these indices. A matrix of them is column-major."""
    if isinstance(rows, pa.Table):
        return rows.take(indices)
    return np.asarray(rows.T.take(indices, axis=1).T)


def concatenate_rows(chunks: Sequence[Rows]) -> Rows:
    """Returns the rows of all chunks, in order."""
    return pa.concat_tables(chunks) if isinstance(chunks[0], pa.Table) else np.concatenate(chunks)


def extract_column(
    rows: Array, columns: Sequence[Column], index: int
) -> tuple[Array, Array | None]:
    """Returns a column's values in their own dtype, and its null mask if it is nullable."""
    values = rows[:, index].view(columns[index].dtype)
    if not columns[index].is_optional:
        return values, None
    word, bit = divmod(index, WORD_BITS)
    nulls = (rows[:, len(columns) + word] & np.uint32(1 << bit)) != 0
    return values, nulls
