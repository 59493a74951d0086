"""Merges the counts of a day's parts, in independent shares."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from clickmill.arrays import KEY_SPACE, Array
from clickmill.counts import cross_products
from clickmill.counts.parts import PartSummary
from clickmill.counts.runs import map_runs, map_seen_runs, merge_runs, run_groups
from clickmill.schema import PAIRS_GROUP, Schema
from clickmill.storage.array_file import write_arrays
from clickmill.storage.files import FileFingerprint

SHARE_ENTRIES = 1 << 22
"""The least that is worth a task and a file."""


class KeyRange(NamedTuple):
    column: str
    low: int
    high: int


def plan_merge(parts: Sequence[PartSummary], schema: Schema) -> list[list[KeyRange]]:
    """Large columns are cut into key ranges, and small ones are put together."""
    # Each share opens every part, so with many parts there are fewer, larger shares.
    target = max(SHARE_ENTRIES, len(parts) << 15)
    shares: list[list[KeyRange]] = [[]]
    filled = 0.0
    for index, column in enumerate(schema.features):
        entries = sum(part.distinct[index] for part in parts)
        # Hashes spread over all keys. Integers sit together, so cutting would gain nothing.
        pieces = max(1, -(-entries // target)) if column in schema.categorical else 1
        for piece in range(pieces):
            if shares[-1] and filled + entries / pieces > target:
                shares.append([])
                filled = 0
            low, high = (KEY_SPACE * edge // pieces for edge in (piece, piece + 1))
            shares[-1].append(KeyRange(column, low, high))
            filled += entries / pieces
    return shares


def merge_share(
    parts: Sequence[Path],
    share: Sequence[KeyRange],
    path: Path,
    schema: Schema,
    starts: Sequence[int] = (),
) -> FileFingerprint:
    """With `starts`, the row of the day at which each part starts, first rows are kept too."""
    columns = sorted({each.column for each in share})
    runs = map_seen_runs(parts, starts, columns) if starts else map_runs(parts, columns)

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        if share[0].column == schema.features[0]:  # Of a day's shares, just one starts with it.
            yield PAIRS_GROUP, cross_products.read_pairs(parts, schema).arrays()
        for column, low, high in share:
            for counts in merge_runs(runs[column], low, high):
                yield from run_groups(column, counts)

    return write_arrays(path, groups())
