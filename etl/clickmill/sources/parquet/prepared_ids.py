"""Detects integer categorical columns that hold the ids of prepared rows instead of hashes.

Tools that copy Parquet drop the metadata that marks it as prepared. But hashes are uniformly
distributed over 32 bits, so k distinct hashes are all below m only with probability (m / 2^32)^k.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from clickmill.arrays import KEY_SPACE
from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources.parquet.columns import NamesByRole, is_number, is_text
from clickmill.sources.text.cells import HASH_DIGITS
from clickmill.storage.arrow import arrow_to_float32

MAX_ID = 1 << 29
"""An upper bound on ids. The largest vocabulary of the Terabyte logs has 293 million values."""
MAX_ID_AMONG_HASHES = 1 << 20
"""The bound for a single column. It is lower, since the rows may be sorted by that column."""
MIN_CELLS = 3
"""A single column needs this many small cells to outweigh the hashes in the other columns."""
MISSING_CODE = -1
"""pandas gives this id to a missing cell, in `factorize` and in a category's codes."""
MAX_PROBABILITY = 1e-7
"""Values are taken for ids if hashes would be as small with less than this probability."""
BATCH_ROWS = 4096
ENOUGH_VALUES = 16
"""The number of distinct values to collect. So many hashes are practically never below MAX_ID."""


@dataclass
class _ColumnSummary:
    """A summary of the batches of a column that have been read so far."""

    role: int
    batches: Iterator[pa.Array]
    values: set[float] = field(default_factory=set)
    """Some of the column's distinct values."""
    maximum: float = 0
    """The largest value, or infinity after a negative one, which cannot be an id."""
    filled_cells: int = 0

    def stays_below(self, bound: int) -> bool:
        """Returns whether all values are below the bound. It reads only as far as it needs to."""
        while self.maximum < bound and (batch := next(self.batches, None)) is not None:
            numbers = arrow_to_float32(batch)
            numbers = numbers[~np.isnan(numbers) & (numbers != MISSING_CODE)]
            if not len(numbers):
                continue
            self.filled_cells += len(numbers)
            self.maximum = max(self.maximum, numbers.max() if numbers.min() >= 0 else np.inf)
            if self.maximum < MAX_ID and len(self.values) < ENOUGH_VALUES:
                self.values.update(np.unique(numbers)[:ENOUGH_VALUES].tolist())
        return bool(self.maximum < bound)

    @property
    def probability(self) -> float:
        """Returns the probability that hashes would be this small.

        The value 0 is not counted, because tools use it to fill in missing cells.
        """
        return float((float(self.maximum + 1) / KEY_SPACE) ** len(self.values - {0}))


def refuse_ids(
    arrow_schema: pa.Schema,
    names: NamesByRole,
    read_column: Callable[[str], Iterable[pa.Array]],
    location: str,
    schema: Schema,
) -> None:
    """Raises a DataError if the categories hold ids, or hex digits that were read as decimal.

    `read_column` yields the column with a given name in small batches. For a column of hashes, only
    the first batch is taken.
    """
    types = {
        role: arrow_schema.field(name).type
        for role, name in names.items()
        if schema.is_categorical(role)
    }
    is_mostly_text = 2 * sum(map(is_text, types.values())) > len(types)
    columns = []
    for role, data_type in types.items():
        if not is_number(data_type):
            continue
        column = _ColumnSummary(role, iter(read_column(names[role])))
        is_small = column.stays_below(MAX_ID_AMONG_HASHES)
        if is_small and column.filled_cells >= MIN_CELLS and column.probability < MAX_PROBABILITY:
            raise _ids_error(column, location, schema)
        if is_mostly_text and column.stays_below(10**HASH_DIGITS) and column.values - {0}:
            raise _decimal_error(column, location, schema)
        columns.append(column)
    # No column is suspicious by itself, but all of them together may be.
    if len(columns) < 2 or any(column.maximum >= MAX_ID for column in columns):
        return
    if all(column.stays_below(MAX_ID) for column in columns):
        # Under some recipes, the first row's id is 0 in every column.
        is_all_zero = all(column.values == {0} for column in columns)
        if is_all_zero or np.prod([column.probability for column in columns]) < MAX_PROBABILITY:
            raise _ids_error(min(columns, key=lambda column: column.probability), location, schema)


def refuse_ids_in_table(table: pa.Table, names: NamesByRole, location: str, schema: Schema) -> None:
    """Applies `refuse_ids` to a table in memory."""

    def read_column(name: str) -> Iterator[pa.Array]:
        for chunk in table.column(name).iterchunks():
            for start in range(0, len(chunk), BATCH_ROWS):
                yield chunk.slice(start, BATCH_ROWS)

    refuse_ids(table.schema, names, read_column, location, schema)


def _ids_error(column: _ColumnSummary, location: str, schema: Schema) -> DataError:
    example = min(column.values - {0}, default=0)
    return DataError(
        f"{location}, column {schema.role_name(column.role)}: it seems to be prepared already, "
        f"with small ids such as {example:.0f} instead of 32-bit hashes.\n"
        "Use the raw logs. If these are raw values, store them as strings of eight hex digits."
    )


def _decimal_error(column: _ColumnSummary, location: str, schema: Schema) -> DataError:
    """Explains that type inference turns a file's hashes into numbers if none has a letter."""
    return DataError(
        f"{location}, column {schema.role_name(column.role)}: it holds numbers of at most eight "
        "digits among columns of strings. They may be ids, or hex hashes that a tool read as "
        "decimal.\nWrite the file again, with strings in every categorical column."
    )
