"""This module writes and reads staged parts.

A staged part is one scratch file with a part's counts. For `prepare` it also has the rows as codes,
unless a GPU caches those. Staging saves the second pass from decompressing, parsing and hashing
again: that pass only has to transform each column's distinct values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Codes, SeenCounts
from clickmill.backends.code_compression import compress, decompress
from clickmill.backends.steps import CodedColumn, CodesHandle, CountedPart
from clickmill.counts import cross_products
from clickmill.counts.runs import StoredRun, run_groups
from clickmill.schema import CROSS_PRODUCTS_GROUP, Schema
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint

MIN_SHARE_TO_COMPRESS = 0.4
"""A column's codes are compressed if this share of its rows has the same one.

Such columns shrink by about half. The others would shrink too little to be worth the time.
"""


@dataclass(frozen=True)
class PartSummary:
    """The totals of a staged part. The field names are a stored format, in task journals."""

    rows: int
    clicks: int
    nulls: list[int]
    """The number of missing cells in each feature."""
    distinct: list[int]
    """The number of distinct keys in each feature."""
    first_nulls: list[int] = field(default_factory=list)
    """The index of each feature's first missing cell, or `rows` if it has none.

    The list is empty unless the counts record first rows.
    """


@dataclass(frozen=True)
class StagedColumn:
    """A column of a staged part, as its distinct keys and each row's index among them."""

    keys: Array
    codes: CodesHandle
    key_rows: Callable[[], Array]
    """A function that returns the number of rows that have each key."""
    null_count: int
    """The number of missing cells. They have the code `len(keys)`."""

    def code_rows(self) -> Array:
        """Returns the number of rows that have each key, and then the number of missing cells."""
        return np.append(self.key_rows(), np.uint32(self.null_count))


StagedPart = dict[str, StagedColumn]
"""The columns of a part by name. The label is absent if the rows have none."""


def stage_part(
    counted: CountedPart,
    rows: int,
    path: Path,
    pack: Callable[[CodesHandle], Array] | None,
    schema: Schema,
) -> tuple[FileFingerprint, PartSummary]:
    """Writes a staged part, one column at a time as the backend counts them.

    The file always has the cross-products and the features' counts. `pack` is given if the part
    will be written as Parquet later. It returns a column's codes as packed bytes, or no bytes if
    the codes stay in memory. The file then also has those bytes, and the counts of the label.
    """
    summary = PartSummary(rows, counted.clicks, nulls=[], distinct=[])
    names = _counting_order(schema) if pack else schema.features

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        products = cross_products.CrossProducts(counted.products, counted.missing_together)
        yield CROSS_PRODUCTS_GROUP, products.arrays()
        for name, column in zip(names, counted.columns, strict=False):
            null_count = _count_nulls(column, rows)
            if name != schema.label:
                summary.nulls.append(null_count)
                summary.distinct.append(len(column.counts))
            if isinstance(column.counts, SeenCounts):
                summary.first_nulls.append(column.first_null)
            yield from run_groups(name, column.counts)
            if pack:
                yield _codes_name(name), _code_arrays(column, pack(column.codes), rows, null_count)

    return write_arrays(path, groups()), summary


def as_staged(columns: Iterable[CodedColumn], rows: int, schema: Schema) -> StagedPart:
    """Returns freshly counted columns as a `StagedPart`, without writing a file."""
    return {
        name: StagedColumn(
            column.counts.keys, column.codes, column.counts.rows.copy, _count_nulls(column, rows)
        )
        for name, column in zip(_counting_order(schema), columns, strict=False)
    }


def read_part(path: Path, schema: Schema) -> StagedPart:
    """Memory-maps a staged part, and returns its columns, starting with the label if it has one.

    The part must have been written by `stage_part` with a `pack` function.
    """
    names = schema.fields(labelled=True)
    groups = map_arrays(path, [*names, *map(_codes_name, names)])
    columns = {}
    for name in names:
        code_groups = groups[_codes_name(name)]
        if not code_groups:  # The rows have no label.
            continue
        [(packed, header)] = code_groups
        width, rows, null_count, *is_compressed = header.tolist()
        if is_compressed:
            packed = np.frombuffer(decompress(packed), np.uint8)
        run = StoredRun(*groups[name][0])
        columns[name] = StagedColumn(run.keys, Codes(packed, width, rows), run.rows, null_count)
    return columns


def with_codes(part: StagedPart, codes: Sequence[CodesHandle], schema: Schema) -> StagedPart:
    """Returns the part with its empty codes replaced by codes that were kept in memory."""
    return {
        name: replace(part[name], codes=column_codes)
        for name, column_codes in zip(_counting_order(schema), codes, strict=False)
    }


def _code_arrays(column: CodedColumn, packed: Array, rows: int, null_count: int) -> list[Array]:
    """Returns a column's codes as they are stored, and their header.

    The header has the width, the rows and the nulls. It ends in a 1 if the codes are compressed.
    """
    code_count = len(column.counts) + 1 if null_count else len(column.counts)
    header = [Codes.width_for(code_count), rows, null_count]
    top_rows = column.counts.rows.max(initial=null_count)
    if len(packed) and top_rows >= MIN_SHARE_TO_COMPRESS * rows:
        packed = np.frombuffer(compress(packed), np.uint8)
        header.append(1)
    return [packed, np.array(header, np.int64)]


def _count_nulls(column: CodedColumn, rows: int) -> int:
    return rows - int(column.counts.rows.sum())


def _counting_order(schema: Schema) -> tuple[str, ...]:
    """Returns the columns in the order in which a backend counts them."""
    return (*schema.features, schema.label)


def _codes_name(column: str) -> str:
    """Returns the name under which a file stores a column's codes."""
    return f"{column} codes"
