"""A staged part: one file with a part's counts and, unless they wait elsewhere, its rows as codes.

Staging spares the second pass from inflating, parsing and hashing again. That pass transforms only
each column's distinct values.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Codes, SeenCounts
from clickmill.backends.steps import CodedColumn, CodesHandle, CountedPart
from clickmill.counts import cross_products
from clickmill.counts.runs import StoredRun, run_groups
from clickmill.schema import PAIRS_GROUP, Schema
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.files import FileFingerprint


@dataclass(frozen=True)
class PartSummary:
    rows: int
    clicks: int
    nulls: list[int]
    distinct: list[int]
    """Like `nulls`, by column."""
    first_nulls: list[int] = field(default_factory=list)
    """Where first rows are kept, that of each column's missing cells, if it has any."""


@dataclass(frozen=True)
class StagedColumn:
    keys: Array
    codes: CodesHandle
    has_missing: bool
    """If so, missing cells have the code after the last key's."""


StagedPart = dict[str, StagedColumn]


def stage_part(
    counted: CountedPart,
    rows: int,
    path: Path,
    pack: Callable[[CodesHandle], Array] | None,
    schema: Schema,
) -> tuple[FileFingerprint, PartSummary]:
    """Writes the counts, column by column as they come.

    With `pack`, the file is for writing Parquet too, and gets the bytes that `pack` makes of each
    column's codes. Where a GPU holds the codes, there are none.
    """
    summary = PartSummary(rows, counted.clicks, [], [])

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        yield (
            PAIRS_GROUP,
            cross_products.Pairs(counted.products, counted.missing_together).arrays(),
        )
        for name, column in zip(
            _counting_order(schema) if pack else schema.features, counted.columns, strict=False
        ):
            nulls = rows - int(column.counts.rows.sum())
            if name != schema.label:
                summary.nulls.append(nulls)
                summary.distinct.append(len(column.counts))
            if isinstance(column.counts, SeenCounts):
                summary.first_nulls.append(column.first_null)
            yield from run_groups(name, column.counts)
            if pack:
                width = Codes.width_for(len(column.counts) + (nulls > 0))
                shape = np.array([width, rows, nulls], np.int64)
                yield _codes_name(name), (pack(column.codes), shape)

    return write_arrays(path, groups()), summary


def as_staged(columns: Iterable[CodedColumn], rows: int, schema: Schema) -> StagedPart:
    """Returns what `read_part` would, for columns that were just counted."""
    return {
        name: StagedColumn(each.counts.keys, each.codes, int(each.counts.rows.sum()) < rows)
        for name, each in zip(_counting_order(schema), columns, strict=False)
    }


def read_part(path: Path, schema: Schema) -> StagedPart:
    """Returns the columns of a file that is for writing Parquet, in the order of the output."""
    names = schema.fields(labelled=True)
    groups = map_arrays(path, [*names, *map(_codes_name, names)])
    columns = {}
    for name in names:
        for packed, shape in groups[_codes_name(name)]:
            width, rows, nulls = shape.tolist()
            keys = StoredRun(*groups[name][0]).keys
            columns[name] = StagedColumn(keys, Codes(packed, width, rows), nulls > 0)
    return columns


def with_codes(part: StagedPart, codes: Sequence[CodesHandle], schema: Schema) -> StagedPart:
    """Joins the columns of a file that has no codes with those that a GPU has held."""
    return {
        name: replace(part[name], codes=own)
        for name, own in zip(_counting_order(schema), codes, strict=False)
    }


def _counting_order(schema: Schema) -> tuple[str, ...]:
    """Returns the columns in the order in which a backend counts them."""
    return (*schema.features, schema.label)


def _codes_name(column: str) -> str:
    return f"{column} codes"
