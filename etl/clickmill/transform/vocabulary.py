"""Categorical columns: frequent values get ids by falling count, ties by rising value.

A look-up file is one uint32 array: a directory, the kept keys in rising order, then their ids. The
directory tells where each key prefix starts, so a look-up touches about three cache lines however
large the vocabulary is.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends import backend
from clickmill.schema import Array, Counts
from clickmill.storage.arrays import create_mapped, map_bytes
from clickmill.storage.arrow import hashes_array, numbers_array
from clickmill.storage.files import replacing

MISSING_ID, RARE_ID, FIRST_ID = 1, 2, 3
KEYS_PER_PREFIX_BITS = 3
BATCH_ENTRIES = 1 << 18

_TABLE = pa.schema([("id", pa.int32()), ("value", pa.string()), ("count", pa.int64())])


@dataclass(frozen=True)
class Vocabulary:
    ids: int
    """One more than the greatest id: the rows that an embedding table needs."""
    missing_rows: int
    rare_rows: int
    """With `missing_rows` and the counts of the kept values, these add up to the fitted rows."""


@dataclass(frozen=True)
class LookUp:
    directory: Array
    keys: Array
    ids: Array

    @classmethod
    def over(cls, array: Array, size: int) -> "LookUp":
        keys = _directory_size(size)
        return cls(array[:keys], array[keys : keys + size], array[keys + size :].view(np.int32))

    @classmethod
    def open(cls, path: Path, vocabulary: Vocabulary) -> "LookUp":
        size = vocabulary.ids - FIRST_ID
        data = map_bytes(path)[-_array_size(size) * np.dtype(np.uint32).itemsize :]
        return cls.over(data.view(np.uint32), size)

    def loaded(self) -> Callable[[Array], Array]:
        """The function from keys to ids, on the backend in use."""
        table = backend().load_look_up(self.keys, self.ids, self.directory)
        return partial(backend().look_up, table=table, default=RARE_ID)


def vocabulary_files(column: str) -> tuple[str, str]:
    return f"vocab/{column}.parquet", f"lookup/{column}.npy"


def build_vocabulary(
    ranges: Iterable[Counts],
    nulls: int,
    limits: tuple[int, int | None],
    paths: tuple[Path, Path],
    scratch: Path,
) -> Vocabulary:
    """Write the readable table and the look-up file. `limits` is min_count and max_vocab.

    This is a counting sort, so no step holds the vocabulary in memory. The first pass learns how
    many values have each count, and thus each count's first id. The second hands out the ids.
    """
    min_count, max_vocab = limits
    table_path, look_up_path = paths
    scratch.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        Path(folder, "kept").open("w+b") as kept,
    ):
        histogram, filled_rows = _keep_frequent(ranges, min_count, kept)
        counts = np.array(sorted(histogram, reverse=True), np.int64)
        starts = np.cumsum([0, *map(histogram.__getitem__, counts.tolist())])
        size = int(starts[-1] if max_vocab is None else min(starts[-1], max_vocab - FIRST_ID))
        by_rank = create_mapped(Path(folder, "by rank.npy"), size, np.uint32)
        with replacing(look_up_path) as temporary:
            look_up = LookUp.over(create_mapped(temporary, _array_size(size), np.uint32), size)
            _rank(_kept_ranges(kept), counts, starts, look_up, by_rank)
            _fill_directory(look_up)
        _write_table(table_path, by_rank, counts, starts)
    kept_rows = int(np.dot(np.diff(np.minimum(starts, size)), counts))
    return Vocabulary(size + FIRST_ID, nulls, filled_rows - kept_rows)


def _directory_size(size: int) -> int:
    return (1 << max(0, size.bit_length() - KEYS_PER_PREFIX_BITS)) + 1


def _array_size(size: int) -> int:
    return _directory_size(size) + 2 * size


def _keep_frequent(
    ranges: Iterable[Counts], min_count: int, kept: IO[bytes]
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
        for array in counts.keys[frequent], distinct, places:
            kept.write(len(array).to_bytes(4, "little") + bytes([array.itemsize]))
            kept.write(array.data)
    return histogram, filled_rows


def _kept_ranges(kept: IO[bytes]) -> Iterator[tuple[Array, Array, Array]]:
    """Rising keys, the distinct counts among them, and each key's place in those."""

    def read() -> Array:
        length, itemsize = int.from_bytes(kept.read(4), "little"), kept.read(1)[0]
        return np.frombuffer(kept.read(length * itemsize), f"<u{itemsize}")

    end = kept.tell()
    kept.seek(0)
    while kept.tell() < end:
        yield read(), read().view(np.int64), read()


def _rank(
    ranges: Iterable[tuple[Array, Array, Array]],
    counts: Array,
    starts: Array,
    look_up: LookUp,
    by_rank: Array,
) -> None:
    next_ranks, filled = starts[:-1].copy(), 0
    for keys, distinct, places in ranges:
        classes = (-counts).searchsorted(-distinct)
        sizes = np.bincount(places, minlength=len(distinct))
        # Sorted by count, each count's keys are together and still rising.
        offsets = np.repeat(next_ranks[classes] - (np.cumsum(sizes) - sizes), sizes)
        ranks = np.empty(len(keys), np.int64)
        ranks[np.argsort(places, kind="stable")] = offsets + np.arange(len(keys))
        next_ranks[classes] += sizes
        within_cap = ranks < len(by_rank)
        kept_keys, kept_ranks = keys[within_cap], ranks[within_cap]
        look_up.keys[filled:][: len(kept_keys)] = by_rank[kept_ranks] = kept_keys
        look_up.ids[filled:][: len(kept_keys)] = kept_ranks + FIRST_ID
        filled += len(kept_keys)


def _fill_directory(look_up: LookUp) -> None:
    prefixes = len(look_up.directory) - 1
    for first in range(0, prefixes, BATCH_ENTRIES):
        last = min(first + BATCH_ENTRIES, prefixes)
        least_keys = np.arange(first, last, dtype=np.int64) * ((1 << 32) // prefixes)
        look_up.directory[first:last] = look_up.keys.searchsorted(least_keys.astype(np.uint32))
    look_up.directory[-1] = len(look_up.keys)


def _write_table(path: Path, by_rank: Array, counts: Array, starts: Array) -> None:
    options = {
        "compression": "zstd",
        "use_dictionary": ["count"],
        "column_encoding": {"id": "DELTA_BINARY_PACKED"},
        "write_statistics": ["id", "count"],
    }
    with replacing(path) as temporary, pq.ParquetWriter(temporary, _TABLE, **options) as writer:
        for first in range(0, len(by_rank), BATCH_ENTRIES):
            last = min(first + BATCH_ENTRIES, len(by_rank))
            columns = [
                numbers_array(np.arange(first + FIRST_ID, last + FIRST_ID, dtype=np.int32)),
                hashes_array(by_rank[first:last]),
                numbers_array(np.repeat(counts, np.diff(np.clip(starts, first, last)))),
            ]
            writer.write_table(pa.Table.from_arrays(columns, schema=_TABLE))
