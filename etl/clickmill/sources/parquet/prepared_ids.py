"""Tells the ids of prepared rows from hashes, where categories are stored as integers.

Tools that copy Parquet drop the metadata that marks it as prepared. But hashes are spread evenly
over 32 bits, so k different ones are all below m only with a chance of (m / 2^32)^k.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from clickmill.arrays import KEY_SPACE
from clickmill.errors import DataError
from clickmill.schema import Schema
from clickmill.sources.parquet.columns import Names, is_number, is_text
from clickmill.sources.text.cells import HASH_DIGITS
from clickmill.storage.arrow import arrow_to_float32

MAX_ID = 1 << 29
"""The largest vocabulary of the Terabyte logs has 293 million values."""
MAX_ID_AMONG_HASHES = 1 << 20
"""For one column alone the bound is lower, since the file may be the first of rows sorted by it."""
MIN_CELLS = 3
"""Fewer small cells do not outweigh the hashes in the other columns of their rows."""
MISSING_CODE = -1
"""pandas gives this id to a missing cell, in `factorize` and in a category's codes."""
MAX_CHANCE = 1e-7
BATCH_ROWS = 4096
ENOUGH_VALUES = 16
"""So many values below `MAX_ID` are far less likely than `MAX_CHANCE`."""


@dataclass
class _Column:
    """What the batches so far tell about a column."""

    role: int
    batches: Iterator[pa.Array]
    values: set[float] = field(default_factory=set)
    """Some of its different values."""
    greatest: float = 0
    filled_cells: int = 0

    def stays_below(self, bound: int) -> bool:
        """Reads on until a value is negative or too large, or the column ends."""
        while self.greatest < bound and (batch := next(self.batches, None)) is not None:
            numbers = arrow_to_float32(batch)
            if len(numbers := numbers[~np.isnan(numbers) & (numbers != MISSING_CODE)]):
                self.filled_cells += len(numbers)
                self.greatest = max(self.greatest, numbers.max() if numbers.min() >= 0 else np.inf)
                if self.greatest < MAX_ID and len(self.values) < ENOUGH_VALUES:
                    self.values.update(np.unique(numbers)[:ENOUGH_VALUES].tolist())
        return bool(self.greatest < bound)

    @property
    def chance(self) -> float:
        """The chance that hashes would be as small. Zero proves nothing, as it fills in gaps."""
        return float((float(self.greatest + 1) / KEY_SPACE) ** len(self.values - {0}))


def refuse_ids(
    arrow_schema: pa.Schema,
    names: Names,
    read: Callable[[str], Iterable[pa.Array]],
    where: str,
    schema: Schema,
) -> None:
    """Raises a DataError if the categories hold ids, or hex digits that were read as decimal.

    `read` gives a column in small batches. Of a column of hashes, only the first is taken.
    """
    types = {
        role: arrow_schema.field(name).type
        for role, name in names.items()
        if schema.is_categorical(role)
    }
    is_mostly_text = 2 * sum(map(is_text, types.values())) > len(types)
    columns = []
    for role in (role for role, kind in types.items() if is_number(kind)):
        column = _Column(role, iter(read(names[role])))
        is_small = column.stays_below(MAX_ID_AMONG_HASHES)
        if is_small and column.filled_cells >= MIN_CELLS and column.chance < MAX_CHANCE:
            raise _ids_error(column, where, schema)
        if is_mostly_text and column.stays_below(10**HASH_DIGITS) and column.values - {0}:
            raise _decimal_error(column, where, schema)
        columns.append(column)
    if len(columns) < 2 or any(column.greatest >= MAX_ID for column in columns):
        return
    if all(column.stays_below(MAX_ID) for column in columns):
        # Under some recipes, the first row's id is 0 in every column.
        is_all_zero = all(column.values == {0} for column in columns)
        if is_all_zero or np.prod([column.chance for column in columns]) < MAX_CHANCE:
            raise _ids_error(min(columns, key=lambda column: column.chance), where, schema)


def refuse_ids_in_table(table: pa.Table, names: Names, where: str, schema: Schema) -> None:
    def read(name: str) -> Iterator[pa.Array]:
        for chunk in table.column(name).iterchunks():
            yield from (chunk.slice(at, BATCH_ROWS) for at in range(0, len(chunk), BATCH_ROWS))

    refuse_ids(table.schema, names, read, where, schema)


def _ids_error(column: _Column, where: str, schema: Schema) -> DataError:
    return DataError(
        f"{where}, column {schema.role_name(column.role)}: it seems to be prepared already, with "
        f"small ids such as {min(column.values - {0}, default=0):.0f} where 32-bit hashes belong."
        "\nGive the raw logs. If these are raw values, store them as strings of eight hex digits."
    )


def _decimal_error(column: _Column, where: str, schema: Schema) -> DataError:
    """A tool that infers types makes numbers of a part's hashes if none of them has a letter."""
    return DataError(
        f"{where}, column {schema.role_name(column.role)}: it holds numbers of at most eight "
        "digits among columns of strings. They may be ids, or hex hashes that a tool read as "
        "decimal.\nWrite the file again, with strings in every category column."
    )
