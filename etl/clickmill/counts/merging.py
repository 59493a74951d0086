"""This module merges the counts of a day's parts into the counts of the day.

The work is divided into partitions. Each is a list of key ranges that one task merges into one
file, independently of the others.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clickmill.arrays import KEY_SPACE, Array
from clickmill.counts import cross_products
from clickmill.counts.parts import PartSummary
from clickmill.counts.runs import map_runs, map_seen_runs, merge_runs, run_groups
from clickmill.schema import CROSS_PRODUCTS_GROUP, Schema
from clickmill.storage.array_file import write_arrays
from clickmill.storage.files import FileFingerprint

PARTITION_ENTRIES = 1 << 21
"""The number of entries that a partition aims at. Fewer are not worth a task and a file."""
PARTITION_ENTRIES_PER_PART = 1 << 15
"""Every partition opens every part, so a day with many parts gets fewer and larger partitions."""


class KeyRange(NamedTuple):
    """The keys of one column from `low` up to, but not including, `high`."""

    column: str
    low: int
    high: int


def plan_merge(parts: Sequence[PartSummary], schema: Schema) -> list[list[KeyRange]]:
    """Returns partitions of similar size that together cover every key of every feature.

    A large column is cut into several key ranges, and small columns share a partition.
    """
    target_entries = max(PARTITION_ENTRIES, len(parts) * PARTITION_ENTRIES_PER_PART)
    partitions: list[list[KeyRange]] = [[]]
    entries_in_last = 0.0
    for index, column in enumerate(schema.features):
        entries = sum(part.distinct[index] for part in parts)
        # Hashes spread evenly over all keys. Integers lie close together, so cutting a dense column
        # into equal key ranges would gain nothing.
        range_count = 1
        if not schema.is_dense(index):
            range_count = max(1, -(-entries // target_entries))
        entries_per_range = entries / range_count
        for number in range(range_count):
            if partitions[-1] and entries_in_last + entries_per_range > target_entries:
                partitions.append([])
                entries_in_last = 0
            low = KEY_SPACE * number // range_count
            high = KEY_SPACE * (number + 1) // range_count
            partitions[-1].append(KeyRange(column, low, high))
            entries_in_last += entries_per_range
    return partitions


def merge_partition(
    parts: Sequence[Path],
    partition: Sequence[KeyRange],
    path: Path,
    schema: Schema,
    starts: Sequence[int] = (),
) -> FileFingerprint:
    """Merges one partition of the staged parts' counts, and writes it to `path`.

    `starts` holds the index of each part's first row within the day. If it is given, the file also
    records the first row that has each key.
    """
    columns = sorted({key_range.column for key_range in partition})
    runs = map_seen_runs(parts, starts, columns) if starts else map_runs(parts, columns)

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        # Exactly one of a day's partitions starts with the first column. It also gets the
        # cross-products.
        if partition[0].column == schema.features[0] and partition[0].low == 0:
            yield CROSS_PRODUCTS_GROUP, cross_products.read_cross_products(parts, schema).arrays()
        for column, low, high in partition:
            for counts in merge_runs(runs[column], low, high):
                yield from run_groups(column, counts)

    return write_arrays(path, groups())
