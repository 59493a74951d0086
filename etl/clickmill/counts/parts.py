"""This module writes and reads staged parts.

A staged part is one scratch file with a part's counts. For `prepare` it also has the rows as codes,
unless a GPU caches those. Staging saves the second pass from decompressing, parsing and hashing
again: that pass only has to transform each column's distinct values.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array, ArrowArray, Codes, Counts, SeenCounts
from clickmill.backends import host
from clickmill.backends.code_compression import compress, decompress
from clickmill.backends.steps import CodedColumn, CodesHandle, CountedPart, ListTotals
from clickmill.counts import cross_products
from clickmill.counts.runs import StoredRun, group_name, run_groups
from clickmill.schema import CROSS_PRODUCTS_GROUP, Schema
from clickmill.storage.array_file import map_arrays, write_arrays
from clickmill.storage.arrow import arrow_values, bytes_to_table, column_file, table_to_bytes
from clickmill.storage.files import FileFingerprint

CARRIED_GROUP = "carried columns"
"""A staged part holds the lengths of its lists under this name, as an Arrow IPC stream."""
ENCODED_GROUP = "encoded columns"
"""Each group of this name is the name of an uncounted column, and that column as a Parquet file."""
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
    lists: dict[str, ListTotals] = field(default_factory=dict)
    """The totals of each column of lists. Its entry in `nulls` includes the empty lists."""


@dataclass(frozen=True)
class StagedColumn:
    """A column of a staged part, as its distinct keys and each row's index among them."""

    keys: Array
    codes: CodesHandle
    key_rows: Callable[[], Array]
    """A function that returns the number of rows that have each key."""
    null_count: int
    """The number of missing cells. They have the code `len(keys)`."""
    texts: ArrowArray | None = None
    """The text of each key, in a category of a user's log."""
    lengths: Array | None = None
    """The number of items in each row, if the codes are those of the items of lists."""

    def unpacked_codes(self) -> Array:
        """Returns the codes, which must be in host memory, as an array of their own."""
        return host().unpack_codes(self.codes).copy()

    def count_rows(self, is_selected: Array, is_click: Array) -> tuple[Counts, tuple[int, int]]:
        """Returns the selected rows' counts, and the rows and clicks of their missing cells."""
        if self.lengths is not None:
            is_selected = np.repeat(is_selected, self.lengths)
            is_click = np.repeat(is_click, self.lengths)
        codes = self.unpacked_codes()
        rows = np.bincount(codes[is_selected], minlength=len(self.keys) + 1)
        clicks = np.bincount(codes[is_selected & is_click], minlength=len(self.keys) + 1)
        counts = Counts(self.keys, rows[:-1], clicks[:-1], texts=self.texts)
        return counts[counts.rows > 0], (int(rows[-1]), int(clicks[-1]))

    def code_rows(self) -> Array:
        """Returns the number of rows that have each key, and then the number of missing cells."""
        return np.append(self.key_rows(), np.uint32(self.null_count))


class StagedPart(dict[str, StagedColumn]):
    """The counted columns of a part by name. The label is absent if the rows have none."""

    def __init__(
        self, columns: Mapping[str, StagedColumn], carried: Mapping[str, Any] | None = None
    ) -> None:
        super().__init__(columns)
        self.carried = carried or {}
        """The columns of a user's log that are not counted, such as ids, each as a Parquet file."""

    def clicks(self, schema: Schema, row_count: int) -> Array:
        """Returns whether each row's label is 1. Rows without labels have no clicks."""
        if label := self.get(schema.label):
            return np.asarray((label.keys == 1)[label.unpacked_codes()])
        return np.zeros(row_count, np.bool_)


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
    summary = PartSummary(rows, counted.clicks, nulls=[], distinct=[], lists={**counted.lists})
    names = _counting_order(schema) if pack else schema.features

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        products = cross_products.CrossProducts(counted.products, counted.missing_together)
        yield CROSS_PRODUCTS_GROUP, products.arrays()
        for name, column in zip(names, counted.columns, strict=False):
            null_count = _count_nulls(column)
            if name != schema.label:
                empty_lists = counted.lists[name].empty if name in counted.lists else 0
                summary.nulls.append(null_count + empty_lists)
                summary.distinct.append(len(column.counts))
            if isinstance(column.counts, SeenCounts):
                summary.first_nulls.append(column.first_null)
            yield from run_groups(name, column.counts)
            if pack:
                yield _codes_name(name), _code_arrays(column, pack(column.codes), null_count)
        if pack:
            yield from _carried_groups(counted.carried, schema)

    return write_arrays(path, groups()), summary


def as_staged(columns: Iterable[CodedColumn], schema: Schema) -> StagedPart:
    """Returns freshly counted columns as a `StagedPart`, without writing a file."""
    staged = {
        name: StagedColumn(
            column.counts.keys, column.codes, column.counts.rows.copy, _count_nulls(column)
        )
        for name, column in zip(_counting_order(schema), columns, strict=False)
    }
    return StagedPart(staged)


def read_part(path: Path, schema: Schema) -> StagedPart:
    """Memory-maps a staged part, and returns its columns, starting with the label if it has one.

    The part must have been written by `stage_part` with a `pack` function.
    """
    names = schema.fields(labelled=True)
    group_names = [*map(group_name, names), *map(_codes_name, names), CARRIED_GROUP, ENCODED_GROUP]
    groups = map_arrays(path, group_names)
    carried = {}
    for [data] in groups[CARRIED_GROUP]:
        table = bytes_to_table(data)
        carried = {name: table[name].chunk(0) for name in table.column_names}
    columns = {}
    for name in names:
        code_groups = groups[_codes_name(name)]
        if not code_groups:  # The rows have no label.
            continue
        [(packed, header)] = code_groups
        width, rows, null_count, *is_compressed = header.tolist()
        if is_compressed:
            packed = np.frombuffer(decompress(packed), np.uint8)
        run = StoredRun(*groups[group_name(name)][0])
        lengths = arrow_values(carried.pop(name), np.int32) if name in schema.lists else None
        codes = Codes(packed, width, rows)
        columns[name] = StagedColumn(run.keys, codes, run.rows, null_count, run.texts, lengths)
    files = {name.tobytes().decode(): file for name, file in groups[ENCODED_GROUP]}
    # An earlier release kept all uncounted columns in the stream.
    files |= {name: column_file(name, column) for name, column in carried.items()}
    return StagedPart(columns, files)


def with_codes(part: StagedPart, codes: Sequence[CodesHandle], schema: Schema) -> StagedPart:
    """Returns the part with its empty codes replaced by codes that were kept in memory."""
    columns = {
        name: replace(part[name], codes=column_codes)
        for name, column_codes in zip(_counting_order(schema), codes, strict=False)
    }
    return StagedPart(columns, part.carried)


def _carried_groups(
    carried: Mapping[str, ArrowArray], schema: Schema
) -> Iterator[tuple[str, Sequence[Array]]]:
    """Yields the uncounted columns. No transform changes them, so they are compressed just once."""
    for name, column in carried.items():
        if name not in schema.lists:
            buffers = name.encode(), column_file(name, column)
            yield ENCODED_GROUP, [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    if schema.lists:
        lengths = pa.table({name: carried[name] for name in schema.lists})
        yield CARRIED_GROUP, [table_to_bytes(lengths)]


def _code_arrays(column: CodedColumn, packed: Array, null_count: int) -> list[Array]:
    """Returns a column's codes as they are stored, and their header.

    The header has the width, the rows and the nulls. It ends in a 1 if the codes are compressed.
    """
    rows = column.codes.rows
    code_count = len(column.counts) + 1 if null_count else len(column.counts)
    header = [Codes.width_for(code_count), rows, null_count]
    top_rows = max(null_count, int(column.counts.rows.max(initial=0)))
    if len(packed) and top_rows >= MIN_SHARE_TO_COMPRESS * rows:
        packed = np.frombuffer(compress(packed), np.uint8)
        header.append(1)
    return [packed, np.array(header, np.int64)]


def _count_nulls(column: CodedColumn) -> int:
    return int(column.codes.rows - int(column.counts.rows.sum()))


def _counting_order(schema: Schema) -> tuple[str, ...]:
    """Returns the columns in the order in which a backend counts them."""
    return (*schema.features, schema.label)


def _codes_name(column: str) -> str:
    """Returns the name under which a file stores a column's codes."""
    return f"{group_name(column)} codes"
