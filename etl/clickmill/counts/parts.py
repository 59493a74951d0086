"""A staged part: one file with a part's counts and, unless they wait elsewhere, its rows as codes.

Staging spares the second pass from inflating, parsing and hashing again. That pass transforms only
each column's distinct values.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from clickmill.backends.steps import Backend, CodedColumn, CodesHandle, CountedPart
from clickmill.counts import pairs
from clickmill.counts.runs import StoredRun, run_groups
from clickmill.schema import CRITEO, Array, Codes, SeenCounts
from clickmill.storage.arrays import map_arrays, write_arrays
from clickmill.storage.files import Stamp

_NAMES = (*CRITEO.features, CRITEO.label)
"""The columns, in the order in which a backend counts them."""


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
    backend: Backend, counted: CountedPart, rows: int, path: Path, *, with_codes: bool
) -> tuple[Stamp, PartSummary]:
    """Writes the counts, column by column as they come."""
    summary = PartSummary(rows, counted.clicks, [], [])

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        yield pairs.GROUP, pairs.Pairs(counted.products, counted.missing_together).arrays()
        wanted = _NAMES if with_codes else CRITEO.features
        for name, column in zip(wanted, counted.columns, strict=False):
            nulls = rows - int(column.counts.rows.sum())
            if name != CRITEO.label:
                summary.nulls.append(nulls)
                summary.distinct.append(len(column.counts))
            if isinstance(column.counts, SeenCounts):
                summary.first_nulls.append(column.first_null)
            yield from run_groups(name, column.counts)
            if with_codes:
                codes = backend.codes_to_host(column.codes)
                shape = np.array([codes.width, codes.rows, nulls], np.int64)
                yield _codes_name(name), (codes.packed, shape)

    return write_arrays(path, groups()), summary


def as_staged(columns: Iterable[CodedColumn], rows: int) -> StagedPart:
    """Returns what `read_part` would, for columns that were just counted."""
    return {
        name: StagedColumn(each.counts.keys, each.codes, int(each.counts.rows.sum()) < rows)
        for name, each in zip(_NAMES, columns, strict=False)
    }


def read_part(path: Path) -> StagedPart:
    """Returns the columns of a file that has codes, in the order of the output."""
    names = CRITEO.fields(labelled=True)
    groups = map_arrays(path, [*names, *map(_codes_name, names)])
    columns = {}
    for name in names:
        for packed, shape in groups[_codes_name(name)]:
            width, rows, nulls = shape.tolist()
            keys = StoredRun(*groups[name][0]).keys
            columns[name] = StagedColumn(keys, Codes(packed, width, rows), nulls > 0)
    return columns


def _codes_name(column: str) -> str:
    return f"{column} codes"
