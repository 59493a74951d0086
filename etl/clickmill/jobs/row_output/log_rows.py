"""Computes a result for the raw rows of a user's own log, and carries their ids through."""

from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.errors import DataError
from clickmill.jobs.row_output.computation import RowFunction
from clickmill.log_schema import ID, LogSchema
from clickmill.runtime.tasks import report_progress
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.cells import Cells, is_text, plain_array
from clickmill.sources.logs.formats.base import RawBatch
from clickmill.sources.logs.rows import FEATURE_ROLES, SideTables, convert_rows, side_tables_in
from clickmill.sources.readers.base import InputSplit, ReadState
from clickmill.sources.readers.logs import LogDetails, read_batches, reject_bad_rows
from clickmill.storage.arrow import numbers_to_arrow
from clickmill.units import format_names


def log_results(
    function: RowFunction, keep: Sequence[str], split: InputSplit, state: ReadState
) -> Generator[pa.Table, None, None]:
    """Yields the ids, the kept columns and the result of every row, whatever the schema's filter.

    A bad row that is skipped has a null result. Labels and weights are read only to be kept.
    """
    log: LogSchema = split.info.details.schema_for_file(split.schema.log)
    side_tables = side_tables_in(function.side_tables)
    names = [*log.feature_inputs, *log.inputs_of(ID), *keep]
    row_count = 0
    with closing(read_batches(with_columns(split, keep), state, names)) as batches:
        for batch in batches:
            columns = _ids(batch, log, side_tables)
            columns |= {name: kept_column(batch, name) for name in keep if name not in columns}
            rows, kept = convert_rows(
                batch.table, log, side_tables, batch.bad_rows, roles=FEATURE_ROLES, use_filter=False
            )
            reject_bad_rows(batch, state)
            numbers = numbers_to_arrow(function.of_log_rows(rows))
            yield pa.table(columns | {function.column: _in_place(numbers, kept, batch)})
            row_count += len(batch.bad_rows.is_bad)
            report_progress(row_count, min(1, row_count / split.expected_rows))


def with_columns(split: InputSplit, names: Sequence[str], who: str = "--keep names") -> InputSplit:
    """Returns a split that can also read these columns. `who` starts the error if it cannot."""
    details: LogDetails = split.info.details
    extra = LogDetails.of(details.file, details.absent(names))
    details = replace(
        details,
        names={**details.names, **extra.names},
        constants={**details.constants, **extra.constants},
    )
    if absent := details.absent(names) if split.expected_rows else ():
        raise DataError(
            f"{who} {format_names(absent)}, and {split.file} has the columns "
            f"{format_names(details.file.columns)}.\nEvery input must have such a column."
        )
    return replace(split, info=replace(split.info, details=details))


def kept_column(batch: RawBatch, name: str) -> pa.Array:
    """Returns a raw column in its own type. Text is trimmed, and an empty cell is a null."""
    column = plain_array(batch.table[name])
    if not is_text(column.type):
        return column
    indices = np.arange(1, len(column) + 1, dtype=np.uint32)
    return Cells(name, column, indices, batch.bad_rows).texts(()).cast(pa.string())


def _ids(batch: RawBatch, log: LogSchema, side_tables: SideTables) -> dict[str, pa.Array]:
    """Returns the id columns that the batch has. A row whose features are bad keeps its ids."""
    if not log.with_role(ID):
        return {}
    bad_rows = BadRows(len(batch.bad_rows.is_bad))
    names = [name for name in log.inputs_of(ID) if name in batch.table.column_names]
    rows, kept = convert_rows(
        batch.table.select(names), log, side_tables, bad_rows, roles=[ID], use_filter=False
    )
    batch.bad_rows.absorb(bad_rows, np.arange(len(bad_rows.is_bad)))
    return {name: _in_place(column, kept, batch) for name, column in rows.carried.items()}


def _in_place(values: pa.Array, rows: Array, batch: RawBatch) -> pa.Array:
    """Returns a column with these values in these rows of the batch, and nulls in the others."""
    positions = np.full(len(batch.bad_rows.is_bad), -1)
    if len(rows) == len(positions):
        return values
    positions[rows] = np.arange(len(rows))
    return values.take(pa.array(positions, mask=positions < 0))
