"""This module counts all columns of a part, whether they come from a block or from a decoder."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from clickmill.arrays import Array, Block, Counts, IndexedColumn, SeenCounts
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.counting.columns import Labels, count_column
from clickmill.backends.cpu.counting.cross_products import DenseLogs, MissingCells
from clickmill.backends.cpu.counting.hash_table import index_column
from clickmill.backends.steps import CodedColumn, CountedPart
from clickmill.schema import Schema

_LABEL_KEYS = np.array([0, 0, 1], np.uint32)
"""With these as the keys of an `IndexedColumn`, a row's index is its label plus one."""


@dataclass(frozen=True)
class CountedRows:
    """A handle to rows that were counted as they were decoded, so that they needed no block."""

    row_count: int
    part: CountedPart

    def __len__(self) -> int:
        return self.row_count


def count(rows: Block | CountedRows, schema: Schema, *, first_rows: bool) -> CountedPart:
    """Counts a part. A block's categorical columns are counted as the caller iterates to them."""
    part = rows.part if isinstance(rows, CountedRows) else _count_block(rows, schema)
    if not first_rows:
        return part
    features = map(_with_first_rows, itertools.islice(part.columns, len(schema.features)))
    return replace(part, columns=itertools.chain(features, part.columns))


def count_distinct(columns: Sequence[IndexedColumn], labels: Array) -> list[CodedColumn]:
    """Counts columns whose distinct values a reader has already found."""
    counted_labels = Labels(labels)
    return [
        _compact(CodedColumn(*count_column(column, counted_labels), first_null=len(labels)))
        for column in columns
    ]


def count_while_decoding(
    decode: Callable[[int], IndexedColumn],
    roles: Sequence[int],
    label_values: Array,
    schema: Schema,
    *,
    labelled: bool,
) -> CountedRows:
    """Counts each feature as soon as `decode` returns it, while it is still in the CPU's cache.

    `roles` lists all features, in the order in which to decode them.
    """
    labels = Labels(label_values)
    logs = DenseLogs(len(schema.dense), len(labels))
    missing = MissingCells(len(schema.features), len(labels))
    columns = {}
    for role in roles:
        column = decode(role)
        columns[role] = _compact(_count_feature(role, column, labels, schema, logs))
        if columns[role].counts.rows.sum() < len(labels):
            missing.add(role, column.indices == 0)
    features = (columns.pop(role) for role in sorted(roles))
    return CountedRows(len(labels), _part(features, labels, logs, missing, labelled=labelled))


def _count_block(block: Block, schema: Schema) -> CountedPart:
    labels = Labels(block.labels)
    logs = DenseLogs(len(schema.dense), len(block))
    missing = MissingCells(len(schema.features), len(block))
    for role, flags in enumerate(block.missing):
        missing.add(role, flags)
    features = (
        _count_feature(role, index_column(keys, flags), labels, schema, logs)
        for role, (keys, flags) in enumerate(zip(block.keys, block.missing, strict=True))
    )
    dense = list(itertools.islice(features, len(schema.dense)))  # The cross-products need these.
    return _part(itertools.chain(dense, features), labels, logs, missing, labelled=block.labelled)


def _count_feature(
    role: int, column: IndexedColumn, labels: Labels, schema: Schema, logs: DenseLogs
) -> CodedColumn:
    if schema.is_dense(role):
        logs.add(role, column)
    return CodedColumn(*count_column(column, labels), first_null=len(labels))


def _compact(column: CodedColumn) -> CodedColumn:
    """Narrows the counts of a column whose keys are mostly distinct, to keep many in memory."""
    counts = column.counts
    if 2 * len(counts) < column.codes.rows or not len(counts):
        return column
    dtype = np.min_scalar_type(counts.rows.max())
    narrow = Counts(counts.keys.copy(), counts.rows.astype(dtype), counts.clicks.astype(dtype))
    return replace(column, counts=narrow)


def _part(
    features: Iterator[CodedColumn],
    labels: Labels,
    logs: DenseLogs,
    missing: MissingCells,
    *,
    labelled: bool,
) -> CountedPart:
    def columns() -> Iterator[CodedColumn]:
        yield from features
        if labelled:
            column = IndexedColumn(_LABEL_KEYS, np.add(labels.values, 1, dtype=np.uint32))
            yield CodedColumn(*count_column(column, labels), first_null=len(labels))

    clicks = len(labels.clicked_rows)
    return CountedPart(clicks, logs.products(), missing.together(), columns())


def _with_first_rows(column: CodedColumn) -> CodedColumn:
    # The extra code at the end stands for missing cells.
    first_rows = bit_packing.first_rows(column.codes, len(column.counts) + 1)
    counts = SeenCounts(**vars(column.counts), first_rows=first_rows[:-1])
    return CodedColumn(counts, column.codes, int(first_rows[-1]))
