"""A staged part: one file with a part's counts and, for `prepare`, its rows as codes.

Staging spares the second pass from inflating, parsing and hashing again. That pass transforms only
each column's distinct values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from clickmill.backends import backend, host
from clickmill.counts import pairs
from clickmill.counts.runs import StoredRun, run_groups
from clickmill.schema import CRITEO, Array, Block, Codes, SeenCounts
from clickmill.storage.arrays import map_arrays, write_arrays
from clickmill.storage.files import Stamp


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
    codes: Codes
    has_missing: bool
    """If so, missing cells have the code after the last key's."""


def stage_part(
    block: Block, path: Path, *, keep_rows: bool, keep_firsts: bool
) -> tuple[Stamp, PartSummary]:
    summary = PartSummary(len(block), int((block.labels != 0).sum()), [], [])

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        yield pairs.GROUP, tuple(pairs.Pairs(*backend().pair_sums(block)).arrays())
        columns = backend().code_columns(block.keys, block.missing, block.labels)
        for name, column in zip(CRITEO.features, columns, strict=True):
            nulls = len(block) - int(column.counts.rows.sum())
            summary.nulls.append(nulls)
            summary.distinct.append(len(column.counts))
            counts = column.counts
            if keep_firsts:
                firsts = host().first_rows(column.codes, len(counts) + 1)
                counts = SeenCounts(**vars(counts), firsts=firsts[:-1])
                summary.first_nulls.append(int(firsts[-1]))
            yield from run_groups(name, counts)
            if keep_rows:
                yield _codes_group(name, column.codes, nulls)
        if keep_rows and block.labelled:
            keys = block.labels.astype(np.uint32)[None]
            [labels] = backend().code_columns(keys, keys > 1, block.labels)  # None is missing.
            yield CRITEO.label, StoredRun.of(labels.counts)
            yield _codes_group(CRITEO.label, labels.codes, 0)

    return write_arrays(path, groups()), summary


def read_part(path: Path) -> dict[str, StagedColumn]:
    """The part's columns, in the order of the output."""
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


def _codes_group(column: str, codes: Codes, nulls: int) -> tuple[str, tuple[Array, ...]]:
    return _codes_name(column), (codes.packed, np.array([codes.width, codes.rows, nulls], np.int64))
