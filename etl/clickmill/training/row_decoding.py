"""This module decodes the selected rows of one prepared Parquet file into 32-bit words."""

import itertools
from collections.abc import Generator
from pathlib import Path

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.errors import DataError
from clickmill.models.shape import ModelInputs
from clickmill.sources.parquet.files import open_parquet
from clickmill.storage.arrow import arrow_values
from clickmill.training.row_selection import FileSelection, RowSample, RowSelection, size_and_mtime


def decode_rows(
    file: FileSelection,
    selection: RowSelection,
    inputs: ModelInputs,
    chunk_rows: int,
    *,
    use_threads: bool,
) -> Generator[Array, None, None]:
    """Yields the rows that `selection` takes from one of its files, as matrices of int32 words.

    A row holds the label, the dense values and any weight as float32 bits, and then the ids. The
    matrices are column-major, like Parquet. Each comes from `chunk_rows` rows of the file, and may
    be empty.
    """
    path = Path(file.path)
    float_count = count_floats(inputs)
    names = [inputs.schema.label, *(column.name for column in inputs.stored_columns)]
    if inputs.schema.weight:
        names.append(inputs.schema.weight)
    sampler = _Sampler(file.sample) if file.sample else None
    rows_to_skip = file.skip
    rows_left = file.rows
    with open_parquet(path) as parquet:
        if file.identity is not None and file.identity != size_and_mtime(path):
            raise DataError(f"{path} was prepared anew while it was in use.\nStart again.")
        chunks = parquet.iter_batches(chunk_rows, columns=names, use_threads=use_threads)
        first_rows = itertools.count(file.first_row, chunk_rows)
        for chunk, first_row in zip(chunks, first_rows, strict=False):
            columns = _to_words(chunk, inputs)
            if invalid_id := inputs.find_invalid_id(columns[float_count:].T):
                _, problem = invalid_id
                raise DataError(f"{path}, {problem}.\nRun `clickmill prepare` to rebuild it.")
            is_kept = selection.keeps(first_row, columns[0])
            if is_kept is not None:
                columns = columns.compress(is_kept, axis=1)
            if sampler:
                columns = sampler.apply(columns)
            selected = columns[:, rows_to_skip : rows_to_skip + rows_left]
            rows_to_skip = max(0, rows_to_skip - columns.shape[1])
            rows_left -= selected.shape[1]
            yield selected.T


def count_floats(inputs: ModelInputs) -> int:
    """Returns the number of words in a row that come before its ids."""
    return 1 + len(inputs.dense) + (1 if inputs.schema.weight else 0)


def _to_words(chunk: pa.RecordBatch, inputs: ModelInputs) -> Array:
    """Returns the chunk as a (words, rows) matrix."""
    float_count = count_floats(inputs)
    words = np.empty((float_count + len(inputs.slot_columns), len(chunk)), np.int32)
    floats = words[:float_count].view(np.float32)
    columns = dict(zip(chunk.schema.names, chunk.columns, strict=True))
    floats[0] = arrow_values(columns[inputs.schema.label], np.int32)
    inputs.fill(columns, floats[1 : 1 + len(inputs.dense)], words[float_count:])
    if inputs.schema.weight:
        floats[-1] = arrow_values(columns[inputs.schema.weight], np.float32) * inputs.weight_scale
    return words


class _Sampler:
    """A filter that applies a `RowSample` to the consecutive chunks of a file."""

    def __init__(self, sample: RowSample) -> None:
        self._is_inverted = sample.is_left_out
        self._upcoming = sample.indices()
        """The sampled rows that are still to come, counted from the start of the next chunk."""

    def apply(self, columns: Array) -> Array:
        """Returns the selected rows of the next chunk, which is a (columns, rows) matrix."""
        row_count = columns.shape[1]
        in_chunk, later = np.split(self._upcoming, [self._upcoming.searchsorted(row_count)])
        self._upcoming = later - row_count
        if self._is_inverted:
            return _drop_rows(columns, in_chunk)
        return columns.take(in_chunk, axis=1)


def _drop_rows(columns: Array, indices: Array) -> Array:
    """Drops the rows with these ascending indices from a (columns, rows) matrix, in place.

    The last rows move into the gaps, so the cost depends only on how many rows are dropped.
    """
    kept_count = columns.shape[1] - len(indices)
    gaps, dropped_from_tail = np.split(indices, [indices.searchsorted(kept_count)])
    is_kept_in_tail = np.ones(len(indices), np.bool_)
    is_kept_in_tail[dropped_from_tail - kept_count] = False
    moved_rows = kept_count + np.flatnonzero(is_kept_in_tail)
    for column in columns:
        column[gaps] = column[moved_rows]
    return columns[:, :kept_count]
