"""Reads row groups with pyarrow, which decodes any Parquet, and reports their bad rows."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Array, Block
from clickmill.backends import host
from clickmill.backends.steps import Backend, Position, RowGroups, Rows
from clickmill.schema import LABEL_ROLE, Schema
from clickmill.sources.parquet import columns, float_columns, long_cells
from clickmill.sources.parquet.files import open_parquet, read_footer
from clickmill.sources.problems import Rejection, cell_text
from clickmill.storage.remote.urls import Location

BATCH_ROWS = 1 << 16
"""The maximum number of rows that pyarrow decodes at once."""
SAMPLE_ROWS = 4096
"""The number of rows at the start of a file from which its conventions are inferred."""
DICTIONARY_BYTES_PER_ROW = 3
"""A column chunk this small is mostly dictionary indices, and is fastest to read as such."""
MAX_REJECTED_CELL_CHARACTERS = 1000


def read_with_pyarrow(
    backend: Backend,
    row_groups: RowGroups,
    block_rows: int,
    position: Position,
    schema: Schema,
    *,
    skip_bad_rows: bool,
    fractional: bool,
) -> Generator[Rows | Rejection, None, None]:
    """Yields blocks of up to `block_rows` rows from `position` on, and keeps that up to date.

    With `fractional`, the dense columns are read as float32.
    """
    path = row_groups.path
    names = row_groups.names
    block = host().scratch_block(schema, block_rows, labelled=LABEL_ROLE in names)
    filled_rows = 0

    @cache
    def has_short_hashes() -> bool:
        # All splits of a file must agree, so each looks at the file's first rows.
        sample = read_first_rows(path, names, schema)
        return columns.has_short_hashes(sample, names, str(path), schema)

    with _open_batches(row_groups, block_rows, schema, fractional=fractional) as batches:
        for remaining in _skip_rows(batches, position.lines):
            while remaining.num_rows:
                batch = remaining.slice(0, block_rows - filled_rows)
                remaining = remaining.slice(batch.num_rows)
                bad_cells = columns.fill_rows(block, filled_rows, batch, names, schema)
                if bad_cells and has_short_hashes():
                    bad_cells = columns.fill_rows(
                        block, filled_rows, batch, names, schema, short_hashes=True
                    )
                bad_rows = np.flatnonzero(np.any(list(bad_cells.values()), axis=0))
                for index in map(int, bad_rows):
                    line = position.lines + index + 1
                    problem = columns.row_problem(batch, names, bad_cells, index, schema)
                    if not skip_bad_rows:
                        raise problem.to_error(_locate_row(row_groups, line))
                    yield Rejection(line, problem.column, problem.reason, _row_text(batch, index))
                if bad_cells:
                    good_rows = np.delete(np.arange(batch.num_rows), bad_rows)
                    _compact(block, filled_rows, good_rows)
                position.lines += batch.num_rows
                position.rejected += len(bad_rows)
                filled_rows += batch.num_rows - len(bad_rows)
                if filled_rows == block_rows:
                    yield backend.from_host(block)
                    filled_rows = 0
    if filled_rows:
        yield backend.from_host(block.head(filled_rows))


def read_first_rows(path: Location, names: columns.NamesByRole, schema: Schema) -> pa.RecordBatch:
    """Returns the named columns of up to SAMPLE_ROWS rows from the start of the file."""
    footer = read_footer(path)
    group_count = 0
    row_count = 0
    while row_count < SAMPLE_ROWS and group_count < footer.num_row_groups:
        row_count += footer.row_group(group_count).num_rows
        group_count += 1
    groups = range(group_count)
    row_groups = RowGroups(path, footer, groups, names)
    batch_rows = long_cells.safe_batch_rows(row_groups, SAMPLE_ROWS, schema)
    with open_parquet(path, metadata=footer) as file:
        batches = file.iter_batches(
            batch_rows, list(groups), list(names.values()), use_threads=False
        )
        return next(batches)


@contextmanager
def _open_batches(
    row_groups: RowGroups, block_rows: int, schema: Schema, *, fractional: bool
) -> Iterator[Iterator[pa.RecordBatch]]:
    """Yields an iterator over batches that are small enough to fit in memory.

    Some damage shows only when a batch is converted. Inside this context, that is a DataError too.
    """
    path = row_groups.path
    names = row_groups.names
    batch_rows = long_cells.safe_batch_rows(row_groups, min(BATCH_ROWS, block_rows), schema)
    as_dictionary = _dictionary_columns(row_groups.metadata, row_groups.groups)

    def check_and_convert(batch: pa.RecordBatch) -> pa.RecordBatch:
        long_cells.check_cell_lengths(batch, row_groups, schema)
        if fractional:
            return float_columns.to_ordered_integers(batch, names, str(path), schema)
        return batch

    with open_parquet(path, metadata=row_groups.metadata, read_dictionary=as_dictionary) as file:
        batches = file.iter_batches(
            batch_rows, list(row_groups.groups), list(names.values()), use_threads=False
        )
        yield map(check_and_convert, batches)


def _skip_rows(batches: Iterable[pa.RecordBatch], row_count: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch.slice(min(row_count, batch.num_rows))
        row_count = max(0, row_count - batch.num_rows)


def _dictionary_columns(footer: pq.FileMetaData, groups: range) -> list[str]:
    """Returns the string columns that are best read as dictionaries."""
    row_groups = [footer.row_group(group) for group in groups]
    largest = max(row_groups, key=lambda group: int(group.num_rows))
    return [
        chunk.path_in_schema
        for index, chunk in enumerate(map(largest.column, range(largest.num_columns)))
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.total_uncompressed_size < DICTIONARY_BYTES_PER_ROW * largest.num_rows
        and not any(long_cells.is_delta_encoded(group.column(index)) for group in row_groups)
    ]


def _locate_row(row_groups: RowGroups, row_in_split: int) -> str:
    """Names the file and its row, for an error message."""
    earlier_groups = map(row_groups.metadata.row_group, range(row_groups.groups.start))
    rows_before = sum(group.num_rows for group in earlier_groups)
    return f"{row_groups.path}, row {rows_before + row_in_split:,}"


def _row_text(batch: pa.RecordBatch, index: int) -> str:
    """Returns a row as a tab-separated line, for the file of rejected rows."""
    cells = (columns.to_cells(column)[0] for column in batch.slice(index, 1).columns)
    return "\t".join(cell_text(cell)[:MAX_REJECTED_CELL_CHARACTERS] for cell in cells)


def _compact(block: Block, start: int, kept_rows: Array) -> None:
    """Moves the kept rows, whose indices count from `start`, next to each other."""
    for array in block.labels, block.keys, block.missing:
        array[..., start : start + len(kept_rows)] = array[..., start + kept_rows]
