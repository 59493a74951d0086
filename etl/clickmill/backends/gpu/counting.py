"""This module counts a part on the device. The counts come back, and the rows stay as codes.

Each part has a hash table of its own. A table that several parts shared would count a part twice
whenever its task is retried, and would lose all of their counts if its worker died.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array, Block, Codes, Counts, IndexedColumn, SeenCounts
from clickmill.backends.gpu.cross_products import sum_cross_products
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.packing import NO_TABLE, Packer
from clickmill.backends.gpu.rows import BYTE_BITS, WORD_BITS, DeviceCodes, DeviceRows
from clickmill.backends.gpu.source import prepare_source
from clickmill.backends.steps import CodedColumn, CountedPart
from clickmill.schema import Schema

ENTRIES_PER_ROW = 3
"""The table has at least this many entries for each row of the part.

A full part of Criteo's logs has about 1.5 distinct values for each row, over all of its columns.
"""
MIN_ENTRIES = 1 << 16
MAX_PROBES = 256
"""A search that takes more probes than this means that the table is nearly full."""


@dataclass(frozen=True)
class _CountedColumn:
    counts: Counts
    code_count: int
    """There is one code for each key, and a last one for missing cells if there are any."""
    clicks: int
    first_null: int
    """This has the meaning of `CodedColumn.first_null`."""


def count_part(
    device: Device, rows: DeviceRows, schema: Schema, *, first_rows: bool
) -> CountedPart:
    """Counts every column of a part, and packs all of their codes into one device array."""
    feature_count = len(schema.features)
    codes = device.part_array((feature_count, len(rows)), np.uint32)
    columns = list(_count_columns(device, rows, codes, range(feature_count), first_rows))
    dense_counts = [column.counts for column in columns[: len(schema.dense)]]
    products, missing_together = sum_cross_products(device, rows, codes, dense_counts)
    coded_columns = _pack_columns(device, rows, codes, columns)
    return CountedPart(columns[0].clicks, products, missing_together, iter(coded_columns))


def count_distinct(
    device: Device, columns: Sequence[IndexedColumn], labels: Array
) -> list[CodedColumn]:
    """Uploads columns whose indices are their keys, counts them, and packs their codes."""
    indices = np.stack([column.indices for column in columns])
    rows = DeviceRows.uploaded(device, Block(labels, indices, indices == 0, labelled=False))
    codes = device.part_array(indices.shape, np.uint32)
    counted = list(_count_columns(device, rows, codes, range(len(columns)), False))
    return _pack_columns(device, rows, codes, counted)


def _pack_columns(
    device: Device, rows: DeviceRows, codes: DeviceArray, columns: list[_CountedColumn]
) -> list[CodedColumn]:
    """Packs the features' codes, and the labels if there are any, with one launch."""
    row_count = len(rows)
    packer = Packer(device)
    layout = []
    for index, column in enumerate(columns):
        width = Codes.width_for(column.code_count)
        first = index * row_count
        first_word = packer.add(device.address(codes), WORD_BITS, first, row_count, NO_TABLE, width)
        packer.pad_to(first_word, Codes.bytes_for(row_count, width))
        layout.append((column.counts, first_word, width, column.first_null))
    if rows.labelled:
        label_counts = _label_counts(row_count, columns[0].clicks)
        # If every row is a click, 1 is the only key, and so its code is 0.
        [table] = packer.upload_tables([np.array([0, len(label_counts) - 1], np.uint32)])
        first_word = packer.add(device.address(rows.labels), BYTE_BITS, 0, row_count, table, 1)
        packer.pad_to(first_word, Codes.bytes_for(row_count, 1))
        layout.append((label_counts, first_word, 1, row_count))
    words = packer.run()
    return [
        CodedColumn(counts, DeviceCodes(words, first_word, width, row_count), first_null)
        for counts, first_word, width, first_null in layout
    ]


def _count_columns(
    device: Device, rows: DeviceRows, codes: DeviceArray, columns: range, with_first_rows: bool
) -> Iterator[_CountedColumn]:
    """Counts the columns in one table. If it overflows, each half of them is counted by itself."""
    if counted := _try_to_count(device, rows, codes, columns, with_first_rows):
        yield from counted
        return
    middle = len(columns) // 2
    yield from _count_columns(device, rows, codes, columns[:middle], with_first_rows)
    yield from _count_columns(device, rows, codes, columns[middle:], with_first_rows)


def _try_to_count(
    device: Device, rows: DeviceRows, codes: DeviceArray, columns: range, with_first_rows: bool
) -> list[_CountedColumn] | None:
    """Counts the columns and fills in their codes, or returns None if the table overflows."""
    xp = device.xp
    source = prepare_source()
    row_count = len(rows)
    column_count = len(columns)
    column_slice = slice(columns.start, columns.stop)

    # Count the cells. Each cell's code is at first its slot in the table.
    capacity = max(MIN_ENTRIES, 1 << (ENTRIES_PER_ROW * row_count - 1).bit_length())
    # A single column always fits, so its searches may take as long as they need.
    max_probes = capacity if column_count == 1 else MAX_PROBES
    table = xp.zeros((capacity, 2), np.uint64)  # Each row is an `Entry` of counting.cu.
    failures = xp.zeros(1, np.uint32)
    cell_codes = codes[column_slice]
    device.launch(
        source, "count_cells", row_count,
        rows.keys[column_slice], rows.missing[column_slice], rows.labels, rows.stride,
        row_count, column_count, table, capacity - 1, max_probes, cell_codes, failures,
    )  # fmt: skip
    if device.download(failures)[0]:
        return None

    # Sort the entries by column and key, and replace each slot with its rank in its column.
    used_slots = xp.flatnonzero(table[:, 0] > 0)
    used_slots = used_slots[xp.argsort(table[:, 0][used_slots])]
    entry_count = len(used_slots)
    layout = xp.zeros((2, column_count), np.int64)  # One download fetches both of its rows.
    starts = layout[0]
    has_missing = layout[1]
    entry_counts = xp.empty((3, entry_count), np.uint32)  # The rows are keys, rows and clicks.
    code_of_slot = xp.empty(capacity, np.uint32)
    entries = table, used_slots, entry_count
    device.launch(source, "find_columns", entry_count, *entries, starts, has_missing)
    device.launch(source, "list_entries", entry_count, *entries, starts, entry_counts, code_of_slot)
    cell_count = cell_codes.size
    device.launch(
        source, "replace_slots_with_codes", cell_count, cell_codes, cell_count, code_of_slot
    )

    first_indices = None
    if with_first_rows:
        on_device = xp.full(entry_count, row_count, np.uint32)
        arguments = cell_codes, row_count, column_count, starts, on_device
        device.launch(source, "find_first_rows", row_count, *arguments)
        first_indices = device.download(on_device).astype(np.int64)

    host_starts, host_has_missing = device.download(layout).tolist()
    counts = Counts(*device.download(entry_counts))
    return _split_columns(counts, host_starts, host_has_missing, first_indices, row_count)


def _split_columns(
    counts: Counts,
    starts: list[int],
    has_missing: list[int],
    first_indices: Array | None,
    row_count: int,
) -> list[_CountedColumn]:
    """Splits the table's sorted entries into columns, leaving out the entries of missing cells."""
    ends = [*starts[1:], len(counts)]
    clicks = int(counts.clicks[: ends[0]].sum())  # Every column's entries add up to all clicks.
    columns = []
    for start, end, ends_in_missing in zip(starts, ends, has_missing, strict=True):
        keys_end = end - 1 if ends_in_missing else end
        column_counts = counts[start:keys_end]
        first_null = row_count
        if first_indices is not None:
            column_counts = SeenCounts(
                **vars(column_counts), first_rows=first_indices[start:keys_end]
            )
            if ends_in_missing:
                first_null = int(first_indices[keys_end])
        columns.append(_CountedColumn(column_counts, end - start, clicks, first_null))
    return columns


def _label_counts(row_count: int, clicks: int) -> Counts:
    """Returns the label column's counts, leaving out a label that no row has."""
    counts = Counts(
        keys=np.array([0, 1], np.uint32),
        rows=np.array([row_count - clicks, clicks], np.uint32),
        clicks=np.array([0, clicks], np.uint32),
    )
    return counts[counts.rows > 0]
