"""Prepared rows as a matrix of 32-bit words, which is all that moving them about needs.

A row has a word for each column. If some may be null, words with a bit for each column follow.
"""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clickmill.arrays import Array
from clickmill.schema import Column
from clickmill.sources.readers.parquet import open_parquet
from clickmill.storage.arrow import nulls_of, values_of

WORD_BITS = 32
BLOCK_ROWS = 2048
"""Turning a matrix block by block keeps both sides in the cache."""


def width_of(columns: Sequence[Column]) -> int:
    has_nulls = any(column.is_optional for column in columns)
    return len(columns) + has_nulls * -(-len(columns) // WORD_BITS)


def read_rows(path: Path, columns: Sequence[Column]) -> Array:
    with open_parquet(path) as file:
        words = np.zeros((width_of(columns), file.metadata.num_rows), np.uint32)
        for index, column in enumerate(columns):
            chunks = file.read([column.name], use_threads=False)[0].chunks
            np.concatenate([values_of(chunk, np.uint32) for chunk in chunks], out=words[index])
            if column.is_optional:
                nulls = np.concatenate(list(map(nulls_of, chunks)))
                words[index, nulls] = 0
                word, bit = divmod(index, WORD_BITS)
                words[len(columns) + word] |= nulls.astype(np.uint32) << np.uint32(bit)
    return words.T


def laid_out(rows: Array, *, by_column: bool) -> Array:
    if rows.strides[not by_column] == rows.itemsize:
        return rows
    turned = np.empty(rows.shape, rows.dtype, "F" if by_column else "C")
    for first in range(0, len(rows), BLOCK_ROWS):
        turned[first : first + BLOCK_ROWS] = rows[first : first + BLOCK_ROWS]
    return turned


def picked(rows: Array, which: Array) -> Array:
    return np.asarray(rows.T.take(which, axis=1).T)


def column_of(rows: Array, columns: Sequence[Column], index: int) -> tuple[Array, Array | None]:
    """Its values, and which are null if any may be."""
    values = rows[:, index].view(columns[index].dtype)
    if not columns[index].is_optional:
        return values, None
    word, bit = divmod(index, WORD_BITS)
    return values, (rows[:, len(columns) + word] & np.uint32(1 << bit)) != 0
