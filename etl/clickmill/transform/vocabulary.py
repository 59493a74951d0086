"""Chooses the values of a column that get ids, and numbers them.

A cap keeps the commonest, ties by rising value. That is a counting sort, so no step holds the
vocabulary in memory. The first pass learns how many values have each count, and thus each count's
first rank. The second hands out the ranks.
"""

import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Array, Counts, SeenCounts, dense_values
from clickmill.storage.array_file import create_mapped
from clickmill.storage.arrow import keys_to_arrow_hex, numbers_to_arrow
from clickmill.storage.files import atomic_write_path
from clickmill.transform.first_seen import first_seen_ranks
from clickmill.transform.keys import KeyMapper
from clickmill.transform.look_up import LookUp

BATCH_ENTRIES = 1 << 18

_TABLE = pa.schema([("id", pa.int32()), ("value", pa.string()), ("count", pa.int64())])


@dataclass(frozen=True)
class Vocabulary:
    ids: int
    """One more than the greatest id: the rows that an embedding table needs."""
    values: int
    missing_rows: int
    rare_rows: int
    """With `missing_rows` and the counts of the kept values, these add up to the fitted rows."""


class _Kept(NamedTuple):
    """Of one range of rising keys."""

    keys: Array
    rows: Array
    firsts: Array


def vocabulary_files(column: str) -> tuple[str, str]:
    return f"vocab/{column}.parquet", f"lookup/{column}.npy"


def build_vocabulary(
    ranges: Iterable[Counts],
    nulls: int,
    key_mapper: KeyMapper,
    paths: tuple[Path, Path],
    scratch: Path,
) -> Vocabulary:
    """Write the readable table and the look-up file. `nulls` are the rows that count as no key."""
    rules, (table_path, look_up_path) = key_mapper.rules, paths
    scratch.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=scratch) as name,
        Path(name, "frequent").open("w+b") as frequent,
        atomic_write_path(look_up_path) as temporary,
    ):
        histogram, filled_rows = _store_frequent(ranges, rules.min_count, frequent)
        size, folder = histogram.total(), Path(name)
        size = min(size, rules.max_vocab - rules.reserved) if rules.max_vocab else size
        look_up = LookUp.create(temporary, size)
        by_id = _ById(folder, look_up, rules.start)
        kept = _commonest(_stored_ranges(frequent), histogram, size)
        if rules.order == "first-seen":
            _number_by_first_row(kept, look_up, by_id, folder)
        else:
            for some, each, ranks in kept:
                look_up.keys[some] = each.keys
                by_value = np.arange(some.start, some.stop)
                by_id.number(some, ranks if rules.order == "frequency" else by_value, each.rows)
        look_up.fill_directory()
        by_id.write_table(table_path, as_hashes=key_mapper.dense is None)
        return Vocabulary(rules.ids(size), size, nulls, filled_rows - int(by_id.rows.sum()))


class _ById:
    """Hands out the ids, and collects the values in their order."""

    def __init__(self, folder: Path, look_up: LookUp, start: int) -> None:
        self._look_up, self._start = look_up, start
        self._keys = create_mapped(folder / "keys.npy", len(look_up.keys), np.uint32)
        self.rows = create_mapped(folder / "rows.npy", len(look_up.keys), np.int64)

    def number(self, some: slice, ranks: Array, rows: Array) -> None:
        self._look_up.ids[some] = ranks + self._start
        self._keys[ranks], self.rows[ranks] = self._look_up.keys[some], rows

    def write_table(self, path: Path, *, as_hashes: bool) -> None:
        options = {
            "compression": "zstd",
            "use_dictionary": ["count"],
            "column_encoding": {"id": "DELTA_BINARY_PACKED"},
            "write_statistics": ["id", "count"],
        }
        with (
            atomic_write_path(path) as temporary,
            pq.ParquetWriter(temporary, _TABLE, **options) as writer,
        ):
            for first in range(0, len(self._keys), BATCH_ENTRIES):
                keys = self._keys[first : first + BATCH_ENTRIES]
                ids = np.arange(len(keys), dtype=np.int32) + np.int32(first + self._start)
                values = (
                    keys_to_arrow_hex(keys) if as_hashes else numbers_to_arrow(dense_values(keys))
                )
                columns = [
                    numbers_to_arrow(ids),
                    values if as_hashes else values.cast(pa.string()),
                    numbers_to_arrow(self.rows[first : first + BATCH_ENTRIES]),
                ]
                writer.write_table(pa.Table.from_arrays(columns, schema=_TABLE))


def _store_frequent(
    ranges: Iterable[Counts], min_count: int, file: IO[bytes]
) -> tuple[Counter[int], int]:
    histogram: Counter[int] = Counter()
    filled_rows = 0
    for counts in ranges:
        filled_rows += int(counts.rows.sum())
        frequent = np.flatnonzero(counts.rows >= min_count)
        rows = counts.rows[frequent]
        distinct, repeats = np.unique(rows, return_counts=True)
        histogram.update(dict(zip(distinct.tolist(), repeats.tolist(), strict=True)))
        places = distinct.searchsorted(rows).astype(np.min_scalar_type(len(distinct)))
        firsts = counts.firsts[frequent] if isinstance(counts, SeenCounts) else rows[:0]
        for array in counts.keys[frequent], distinct, places, firsts:
            file.write(len(array).to_bytes(4, "little") + bytes([array.itemsize]))
            file.write(array.data)
    return histogram, filled_rows


def _stored_ranges(file: IO[bytes]) -> Iterator[tuple[Array, Array, Array, Array]]:
    """Rising keys, the distinct counts among them, each key's place in those, and first rows."""

    def read() -> Array:
        length, itemsize = int.from_bytes(file.read(4), "little"), file.read(1)[0]
        return np.frombuffer(file.read(length * itemsize), f"<u{itemsize}")

    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield read(), read().view(np.int64), read(), read().view(np.int64)


def _commonest(
    ranges: Iterable[tuple[Array, Array, Array, Array]], histogram: Counter[int], size: int
) -> Iterator[tuple[slice, _Kept, Array]]:
    """The `size` commonest values: where they stand among those, and their ranks by frequency."""
    counts = np.array(sorted(histogram, reverse=True), np.int64)
    next_ranks, filled = np.cumsum([0, *map(histogram.__getitem__, counts.tolist())]), 0
    for keys, distinct, places, firsts in ranges:
        classes = (-counts).searchsorted(-distinct)
        sizes = np.bincount(places, minlength=len(distinct))
        # Sorted by count, each count's keys are together and still rising.
        offsets = np.repeat(next_ranks[classes] - (np.cumsum(sizes) - sizes), sizes)
        ranks = np.empty(len(keys), np.int64)
        ranks[np.argsort(places, kind="stable")] = offsets + np.arange(len(keys))
        next_ranks[classes] += sizes
        chosen = np.flatnonzero(ranks < size)
        kept = _Kept(keys[chosen], distinct[places[chosen]], firsts[chosen[: len(firsts)]])
        yield slice(filled, filled + len(chosen)), kept, ranks[chosen]
        filled += len(chosen)


def _number_by_first_row(
    kept: Iterable[tuple[slice, _Kept, Array]], look_up: LookUp, by_id: _ById, folder: Path
) -> None:
    rows = create_mapped(folder / "rows by key.npy", len(look_up.keys), np.int64)
    firsts = create_mapped(folder / "firsts.npy", len(look_up.keys), np.int64)
    for some, each, _ in kept:
        look_up.keys[some], rows[some], firsts[some] = each
    for some, ranks in first_seen_ranks(firsts, folder):
        by_id.number(some, ranks, rows[some])
