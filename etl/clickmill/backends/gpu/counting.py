"""Counts a part on the device. The counts come back, and the rows stay there as packed codes.

Each part has a hash table of its own. A table that several parts shared would count a part twice
whenever its task is repeated, and would lose all of their counts with its worker.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Codes, Counts, SeenCounts
from clickmill.backends.gpu.cross_products import pair_sums
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.packing import UNCHANGED, Packer
from clickmill.backends.gpu.rows import WORD_BITS, DeviceCodes, DeviceRows
from clickmill.backends.gpu.source import prepare_source
from clickmill.backends.steps import CodedColumn, CountedPart
from clickmill.schema import Schema

ENTRIES_PER_ROW = 3
"""The table has at least this many. A full part has about 1.5 distinct values for each row."""
MIN_ENTRIES = 1 << 16
MAX_PROBES = 256
"""A longer search means that the table is nearly full."""


@dataclass(frozen=True)
class _Column:
    counts: Counts
    codes: int
    """The number of codes: one for each key, and a last one for missing cells if there are any."""
    clicks: int
    first_null: int


def count_part(
    device: Device, rows: DeviceRows, schema: Schema, *, first_rows: bool
) -> CountedPart:
    size, features = len(rows), len(schema.features)
    codes = device.part_array((features, size), np.uint32)
    columns = list(_count_columns(device, rows, codes, range(features), first_rows))
    clicks = columns[0].clicks
    sums = pair_sums(device, rows, codes, [each.counts for each in columns[: len(schema.dense)]])

    packer, layout = Packer(device), []
    for index, column in enumerate(columns):
        width = Codes.width_for(column.codes)
        start = packer.add(device.address(codes), WORD_BITS, index * size, size, UNCHANGED, width)
        packer.pad_to(start, Codes.bytes_for(size, width))
        layout.append((column.counts, start, width, column.first_null))
    if rows.labelled:
        labels = _label_counts(size, clicks)
        [table] = packer.upload_tables([np.array([0, len(labels) - 1], np.uint32)])
        start = packer.add(device.address(rows.labels), 8, 0, size, table, 1)
        packer.pad_to(start, Codes.bytes_for(size, 1))
        layout.append((labels, start, 1, size))
    words = packer.run()
    coded = [
        CodedColumn(counts, DeviceCodes(words, start, width, size), first_null)
        for counts, start, width, first_null in layout
    ]
    return CountedPart(clicks, *sums, iter(coded))


def _count_columns(
    device: Device, rows: DeviceRows, codes: DeviceArray, columns: range, first_rows: bool
) -> Iterator[_Column]:
    """Columns whose values overflow the table are counted again, half of them at a time."""
    if found := _try_to_count(device, rows, codes, columns, first_rows):
        yield from found
        return
    for half in columns[: len(columns) // 2], columns[len(columns) // 2 :]:
        yield from _count_columns(device, rows, codes, half, first_rows)


def _try_to_count(
    device: Device, rows: DeviceRows, codes: DeviceArray, columns: range, first_rows: bool
) -> list[_Column] | None:
    """Fills in the columns' codes. It returns None if the table overflows."""
    xp, size, count = device.xp, len(rows), len(columns)
    capacity = max(MIN_ENTRIES, 1 << (ENTRIES_PER_ROW * size - 1).bit_length())
    # A single column always fits, so its searches may take as long as they need.
    max_probes = capacity if count == 1 else MAX_PROBES
    table, failures = xp.zeros((capacity, 2), np.uint64), xp.zeros(1, np.uint32)
    some = slice(columns.start, columns.stop)
    slots, cells = codes[some], (rows.keys[some], rows.missing[some], rows.labels, rows.stride)
    counting = *cells, size, count, table, capacity - 1, max_probes, slots, failures
    device.launch(prepare_source(), "count_cells", size, *counting)
    if device.download(failures)[0]:
        return None

    used = xp.flatnonzero(table[:, 0] > 0)
    used = used[xp.argsort(table[:, 0][used])]
    entries, layout = len(used), xp.zeros((2, count), np.int64)
    figures, code_of_slot = xp.empty((3, entries), np.uint32), xp.empty(capacity, np.uint32)
    listing = table, used, entries, layout[0]
    device.launch(prepare_source(), "find_columns", entries, *listing, layout[1])
    device.launch(prepare_source(), "list_entries", entries, *listing, figures, code_of_slot)
    renumbering = slots, slots.size, code_of_slot
    device.launch(prepare_source(), "replace_slots_with_codes", slots.size, *renumbering)
    firsts = None
    if first_rows:
        on_device = xp.full(entries, size, np.uint32)
        searching = slots, size, count, layout[0], on_device
        device.launch(prepare_source(), "find_first_rows", size, *searching)
        firsts = device.download(on_device).astype(np.int64)

    starts, has_missing = device.download(layout).tolist()
    counts = Counts(*device.download(figures))
    ends, found = [*starts[1:], entries], []
    clicks = int(counts.clicks[: ends[0]].sum())  # Each column has all of them.
    for start, end, lacks in zip(starts, ends, has_missing, strict=True):
        own, first_null = counts[start : end - lacks], size
        if firsts is not None:
            own = SeenCounts(**vars(own), firsts=firsts[start : end - lacks])
            first_null = int(firsts[end - 1]) if lacks else size
        found.append(_Column(own, end - start, clicks, first_null))
    return found


def _label_counts(rows: int, clicks: int) -> Counts:
    counts = Counts(*np.array([[0, 1], [rows - clicks, clicks], [0, clicks]], np.uint32))
    return counts[counts.rows > 0]
