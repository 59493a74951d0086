"""Holds prepared rows as a matrix of 32-bit words, so that any schema is shuffled the same way.

A row has one word for each column. If any column is nullable, a null bitmap follows, with one bit
for each column.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.schema import Column
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.arrow import arrow_null_mask, arrow_values

WORD_BITS = 32
BLOCK_ROWS = 2048
"""Transposing this many rows at a time keeps the source and the target in the CPU cache."""


def count_row_words(columns: Sequence[Column]) -> int:
    """Returns the number of words in a row, including those of its null bitmap."""
    if any(column.is_optional for column in columns):
        return len(columns) + math.ceil(len(columns) / WORD_BITS)
    return len(columns)


def read_rows(path: Path, columns: Sequence[Column]) -> Array:
    """Reads a prepared Parquet file into a column-major row matrix. A null's word is zero."""
    with open_parquet(path) as file:
        words = np.zeros((count_row_words(columns), file.metadata.num_rows), np.uint32)
        for index, column in enumerate(columns):
            chunks = file.read([column.name], use_threads=False)[0].chunks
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


def take_rows(rows: Array, indices: Array) -> Array:
    """Returns the rows at these indices, as a column-major matrix."""
    return np.asarray(rows.T.take(indices, axis=1).T)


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
