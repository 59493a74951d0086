"""This module counts a part of a user's own log, whose reader has found the distinct values."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from clickmill.arrays import Array, Counts, DistinctColumn, IndexedColumn, LogRows
from clickmill.backends import host
from clickmill.backends.steps import Backend, CodedColumn, CountedPart, ListTotals
from clickmill.schema import Schema
from clickmill.storage.arrow import numbers_to_arrow, take_texts

GROUP_COLUMNS = 32
"""The backend counts this many columns at a time, which bounds the memory of a GPU's task."""
LOG_STEP_BITS = 19
"""Logarithms are summed as whole multiples of 2^-19."""
LOG_OFFSET = 89
"""Adding this makes every signed logarithm positive, and changes no correlation."""


def count_log_rows(backend: Backend, rows: LogRows, schema: Schema) -> CountedPart:
    """Counts the features and the label. Each is counted as the caller iterates to it."""
    features = rows.features
    logs = [_logarithms(features[name]) for name in schema.paired_dense]
    missing = [_missing_rows(features[name]) for name in schema.paired_features]
    products, missing_together = host().sum_pairs(logs, missing, len(rows))

    columns = [features[name] for name in schema.features]
    if rows.labelled:
        indices = np.add(rows.labels, 1, dtype=np.uint32)
        columns.append(DistinctColumn(np.array([0, 1], np.uint32), None, indices))
    lengths = {
        name: column.lengths for name, column in features.items() if column.lengths is not None
    }
    return CountedPart(
        clicks=int(np.count_nonzero(rows.labels)),
        products=products,
        missing_together=missing_together,
        columns=_count_columns(backend, columns, rows.labels),
        carried=rows.carried | {name: numbers_to_arrow(each) for name, each in lengths.items()},
        lists={name: list_totals(each, rows.labels) for name, each in lengths.items()},
    )


def list_totals(lengths: Array, labels: Array) -> ListTotals:
    """Returns the totals of the lists that have these lengths, in rows with these labels."""
    cells = np.maximum(lengths, 1)
    return ListTotals(
        cells=int(cells.sum()),
        clicks=int(cells.sum(where=labels.astype(np.bool_))),
        empty=len(lengths) - int(np.count_nonzero(lengths)),
        longest=int(lengths.max(initial=0)),
    )


def _count_columns(
    backend: Backend, columns: Sequence[DistinctColumn], labels: Array
) -> Iterator[CodedColumn]:
    for is_scalar, adjacent in itertools.groupby(columns, lambda column: column.lengths is None):
        group_size = GROUP_COLUMNS if is_scalar else 1
        while group := list(itertools.islice(adjacent, group_size)):
            lengths = group[0].lengths
            cell_labels = labels if lengths is None else np.repeat(labels, lengths)
            indexed = [
                IndexedColumn(np.arange(len(column.keys) + 1, dtype=np.uint32), column.indices)
                for column in group
            ]
            counter = backend if len(cell_labels) else host()  # A GPU cannot launch no threads.
            yield from map(_with_values, counter.count_distinct(indexed, cell_labels), group)


def _with_values(counted: CodedColumn, column: DistinctColumn) -> CodedColumn:
    """Replaces the indices that the backend has counted with the values that they stand for."""
    keys, texts = column.keys, column.texts
    if len(counted.counts) < len(keys):
        used = counted.counts.keys - 1
        keys, texts = keys[used], None if texts is None else take_texts(texts, used)
    counts = Counts(keys, counted.counts.rows, counted.counts.clicks, texts=texts)
    return replace(counted, counts=counts)


def _logarithms(column: DistinctColumn) -> IndexedColumn:
    """Returns sign(x) * ln(1 + |x|) in fixed point. A missing cell counts as 0."""
    numbers = np.append(0, column.keys)
    logs = np.sign(numbers) * np.log1p(np.abs(numbers)) + LOG_OFFSET
    return IndexedColumn(np.rint(np.ldexp(logs, LOG_STEP_BITS)).astype(np.uint32), column.indices)


def _missing_rows(column: DistinctColumn) -> Array | None:
    cells = column.indices if column.lengths is None else column.lengths
    return None if cells.min(initial=1) else cells == 0
