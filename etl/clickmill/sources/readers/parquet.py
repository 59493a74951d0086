"""Reads raw rows from Parquet, matching columns by name."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Block
from clickmill.backends import host
from clickmill.backends.steps import Backend, Position, RowGroups, Rows, UnsupportedEncodingError
from clickmill.errors import DataError
from clickmill.schema import LABEL_ROLE, Schema
from clickmill.sources.discovery.partitions import Partitions
from clickmill.sources.parquet import columns, float_columns, long_cells
from clickmill.sources.parquet.fast_path import is_ordinary
from clickmill.sources.parquet.files import open_parquet, read_footer
from clickmill.sources.parquet.names import match_parquet_names
from clickmill.sources.parquet.partition_columns import Constants, constants_of
from clickmill.sources.parquet.prepared_ids import refuse_ids
from clickmill.sources.problems import Rejection, as_text
from clickmill.storage.remote.urls import Location

__all__ = ["BATCH_ROWS", "open_parquet"]

BATCH_ROWS = 1 << 16
SAMPLE_ROWS = 4096
MIN_LABELS = 8
"""Of real I1 values, so many in a row are all 0 or 1 about once in 5,000 times."""
DICTIONARY_BYTES_PER_ROW = 3
"""A column chunk this small is mostly dictionary codes, and fastest to read as such."""
MAX_REJECTED_CELL_CHARACTERS = 1000


class ParquetForm(NamedTuple):
    names: columns.Names
    """This is empty for a file without rows, whose columns do not matter."""
    group_rows: list[int]
    constants: Constants = ()


def describe_parquet(
    path: Location, schema: Schema, partitions: Partitions = (), *, may_be_prepared: bool = False
) -> ParquetForm:
    """Finds the column of each role, in the file or in the partitions above it."""
    footer, where = read_footer(path), str(path)
    if not may_be_prepared and b"clickmill.transform" in (footer.metadata or {}):
        raise DataError(
            f"{path} is prepared already: clickmill wrote it.\nGive the raw logs. To cluster "
            "these rows, give their workspace as --base-dir."
        )
    with open_parquet(path, metadata=footer, pre_buffer=False) as file:
        group_rows = [footer.row_group(group).num_rows for group in range(footer.num_row_groups)]
        if not any(group_rows):
            return ParquetForm({}, group_rows)
        arrow_schema = file.schema_arrow
        match = match_parquet_names(arrow_schema, partitions, where, schema)
        names = columns.typed_columns(
            arrow_schema, match.roles, where, schema, partial(_is_empty, file)
        )
        if not may_be_prepared:
            refuse_ids(arrow_schema, names, partial(_read_column, file), where, schema)
    if match.is_numbered and LABEL_ROLE not in {*names, *match.partition_values}:
        _refuse_hidden_label(path, names, schema)
    categories = (name for role, name in names.items() if schema.is_categorical(role))
    has_hex = any(columns.is_text(arrow_schema.field(name).type) for name in categories)
    constants = constants_of(match.partition_values, where, schema, has_decimal_hashes=not has_hex)
    return ParquetForm(names, group_rows, constants)


def is_synthetic(path: Location) -> bool:
    return bool((read_footer(path).metadata or {}).get(b"clickmill.synthetic") == b"true")


def is_normalized(path: Location, names: columns.Names, schema: Schema) -> bool:
    """Tells whether any row has a fraction. Normalized rows, as a rule, show one at once."""
    with open_parquet(path) as file:
        floats = {
            role: name
            for role, name in names.items()
            if schema.is_dense(role) and pa.types.is_floating(file.schema_arrow.field(name).type)
        }
        if not floats:
            return False
        batches = file.iter_batches(BATCH_ROWS, columns=list(floats.values()), use_threads=False)
        return any(float_columns.has_fractions(batch, floats, schema) for batch in batches)


def read_row_groups(
    backend: Backend,
    path: Location,
    names: columns.Names,
    groups: range,
    part_rows: int,
    position: Position,
    schema: Schema,
    *,
    skip_bad_rows: bool,
    fractional: bool = False,
) -> Generator[Rows | Rejection, None, None]:
    """The rows of some row groups, as blocks of nearly equal size."""
    metadata = read_footer(path)
    stored = RowGroups(path, metadata, groups, names)
    block_rows = -(-stored.rows // -(-stored.rows // part_rows))
    if not fractional and is_ordinary(stored, part_rows, schema):
        with suppress(UnsupportedEncodingError):
            for part in backend.read_parquet(stored, schema, block_rows, part_rows):
                position.lines += len(part)
                yield part
            return
    block, row = host().scratch_block(schema, block_rows, labelled=LABEL_ROLE in names), 0
    # This is decided from the file's first rows, whichever of its stretches asks.
    short_hashes = cache(
        lambda: columns.has_short_hashes(_first_rows(path, names, schema), names, str(path), schema)
    )
    batch_rows = long_cells.safe_batch_rows(stored, min(BATCH_ROWS, block_rows), schema)
    with open_parquet(path, metadata=metadata, read_dictionary=_coded(metadata, groups)) as file:
        batches = file.iter_batches(
            batch_rows, list(groups), list(names.values()), use_threads=False
        )
        batches = (long_cells.checked(batch, stored, schema) for batch in batches)
        if fractional:
            batches = (
                float_columns.as_integers(batch, names, str(path), schema) for batch in batches
            )
        for rest in _after(batches, position.lines):
            while rest.num_rows:
                batch, rest = rest.slice(0, block_rows - row), rest.slice(block_rows - row)
                faults = columns.fill_rows(block, row, batch, names, schema)
                if faults and short_hashes():
                    faults = columns.fill_rows(block, row, batch, names, schema, short_hashes=True)
                bad = np.flatnonzero(np.any(list(faults.values()), axis=0))
                for index in map(int, bad):
                    line = position.lines + index + 1
                    problem = columns.row_problem(batch, names, faults, index, schema)
                    if not skip_bad_rows:
                        rows_before = RowGroups(path, metadata, range(groups.start), names).rows
                        raise problem.at(f"{path}, row {rows_before + line:,}")
                    yield Rejection(line, problem.column, problem.reason, _as_line(batch, index))
                if faults:
                    _close_gaps(block, row, np.delete(np.arange(batch.num_rows), bad))
                position.lines += batch.num_rows
                position.rejected += len(bad)
                row += batch.num_rows - len(bad)
                if row == block_rows:
                    yield backend.from_host(block)
                    row = 0
    if row:
        yield backend.from_host(block.head(row))


def _after(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch.slice(min(rows, batch.num_rows))
        rows = max(0, rows - batch.num_rows)


def _read_column(file: pq.ParquetFile, name: str) -> Iterator[pa.Array]:
    batches = file.iter_batches(SAMPLE_ROWS, columns=[name], use_threads=False)
    return (batch.column(name) for batch in batches)


def _is_empty(file: pq.ParquetFile, name: str) -> bool:
    """Writers give any type to a column that has no value in one part."""
    return all(map(columns.is_all_missing, _read_column(file, name)))


def _first_rows(path: Location, names: columns.Names, schema: Schema) -> pa.RecordBatch:
    footer, groups, rows = read_footer(path), 0, 0
    while rows < SAMPLE_ROWS and groups < footer.num_row_groups:
        groups, rows = groups + 1, rows + footer.row_group(groups).num_rows
    size = long_cells.safe_batch_rows(
        RowGroups(path, footer, range(groups), names), SAMPLE_ROWS, schema
    )
    with open_parquet(path, metadata=footer) as file:
        return next(
            file.iter_batches(size, list(range(groups)), list(names.values()), use_threads=False)
        )


def _refuse_hidden_label(path: Location, names: columns.Names, schema: Schema) -> None:
    first = min(names)
    cells = columns.cells_of(_first_rows(path, {first: names[first]}, schema).column(0))
    if len(cells) >= MIN_LABELS and all(cell in (0, 1, b"0", b"1") for cell in cells):
        raise DataError(
            f"{path} has the {len(schema.features)} numbered columns of a log without labels, but "
            "the first is always 0 or 1, so it may have labels and lack a column.\nRestore the "
            "column, or give the columns their names."
        )


def _coded(metadata: pq.FileMetaData, groups: range) -> list[str]:
    """Returns the text columns that are best read as dictionaries."""
    chosen = list(map(metadata.row_group, groups))
    largest = max(chosen, key=lambda each: int(each.num_rows))
    return [
        chunk.path_in_schema
        for index, chunk in enumerate(map(largest.column, range(largest.num_columns)))
        if chunk.physical_type == "BYTE_ARRAY"
        and chunk.total_uncompressed_size < DICTIONARY_BYTES_PER_ROW * largest.num_rows
        and not any(long_cells.is_delta_encoded(group.column(index)) for group in chosen)
    ]


def _as_line(batch: pa.RecordBatch, index: int) -> str:
    cells = (columns.cells_of(column)[0] for column in batch.slice(index, 1).columns)
    texts = (
        as_text(cell) if isinstance(cell, bytes) else "" if cell is None else str(cell)
        for cell in cells
    )
    return "\t".join(text[:MAX_REJECTED_CELL_CHARACTERS] for text in texts)


def _close_gaps(block: Block, row: int, kept: np.ndarray) -> None:
    for array in block.labels, block.keys, block.missing:
        array[..., row : row + len(kept)] = array[..., row + kept]
