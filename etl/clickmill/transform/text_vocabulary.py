"""This module builds and reads the vocabulary of a category whose values are texts.

Counts are sorted by hash, whereas ids go by falling count and then by the texts' bytes. So the
frequent values are sorted once more, on disk if they are many.

The look-up file is an array file with batches of keys, texts and ids, in the order of the counts.
"""

import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array, ArrowArray, Counts
from clickmill.backends import host
from clickmill.counts.finding import RunIndex
from clickmill.counts.runs import (
    StoredRun,
    map_runs,
    run_groups,
    select_counts,
    with_batch_size,
)
from clickmill.storage.array_file import map_arrays, temporary_array, write_arrays
from clickmill.storage.arrow import (
    arrow_values,
    buffers_to_arrow,
    compact_buffers,
    numbers_to_arrow,
    take_texts,
    text_buffers,
)
from clickmill.transform.rules import Categorical
from clickmill.transform.vocabulary import BATCH_ENTRIES, Vocabulary, vocabulary_writer

GROUP = "values"
MAX_IN_MEMORY_BYTES = 1 << 26
"""Frequent values that take more than this are sorted by DuckDB, which spills to disk."""
SORT_MEMORY_BYTES = 250_000_000
NO_ID = -1

_SORT_SCHEMA = pa.schema(
    [("value", pa.large_string()), ("count", pa.int64()), ("position", pa.int64())]
)


class _LookUpBatch(NamedTuple):
    """One batch of the look-up file. The order of the fields is a stored format."""

    keys: Array
    text_offsets: Array
    text_bytes: Array
    ids: Array

    @property
    def texts(self) -> ArrowArray:
        return buffers_to_arrow(self.text_offsets, self.text_bytes)


class TextLookUp:
    """A memory-mapped look-up file."""

    def __init__(self, path: Path) -> None:
        self._index = RunIndex(_map_batches(path))

    def find_ids(self, keys: Array, texts: ArrowArray, default: int) -> Array:
        """Returns each value's id, or `default` if it has none."""
        ids = np.full(len(keys), default, np.int32)
        for batch, indices, positions in self._index.locate(keys, texts):
            ids[indices] = batch.ids[positions]
        return ids


def build_text_vocabulary(
    batches: Iterable[Counts],
    missing_rows: int,
    rules: Categorical,
    paths: tuple[Path, Path],
    scratch: Path,
) -> Vocabulary:
    """Writes a vocabulary table and a look-up file to `paths`, as `build_vocabulary` does."""
    table_path, look_up_path = paths
    counted_rows = kept_rows = 0

    def frequent() -> Iterator[Counts]:
        nonlocal counted_rows
        for counts in batches:
            counted_rows += int(counts.rows.sum())
            yield select_counts(counts, counts.rows >= rules.min_count)

    with _stored(with_batch_size(frequent(), BATCH_ENTRIES), scratch) as (runs, ids, spill_folder):
        size = len(ids)
        if rules.max_vocab:
            size = min(size, rules.max_vocab - rules.reserved_id_count)

        ids[:] = NO_ID
        next_id = rules.first_value_id
        with vocabulary_writer(table_path) as write_batch:
            for batch in _ranked(runs, rules.order, size, spill_folder):
                batch_ids = np.arange(next_id, next_id + len(batch), dtype=np.int32)
                rows = arrow_values(batch["count"], np.int64)
                ids[arrow_values(batch["position"], np.int64)] = batch_ids
                write_batch(batch_ids, batch["value"].cast(pa.string()), rows)
                next_id += len(batch)
                kept_rows += int(rows.sum())
        write_arrays(look_up_path, ((GROUP, batch) for batch in _look_up_batches(runs, ids)))
    return Vocabulary(rules.id_count(size), size, missing_rows, counted_rows - kept_rows)


def merge_text_look_ups(first_path: Path, second_path: Path, path: Path) -> None:
    """Writes the look-up file with the values and ids of two others, which share no value."""
    first, second = _map_batches(first_path), _map_batches(second_path)
    # Between two neighbouring cuts, each file has about one batch of values at most.
    cuts = np.array(sorted(batch.keys[0] for batch in [*first[1:], *second[1:]]), np.uint32)
    batches = [*first, *second]
    spans_by_batch = [
        pairwise([0, *batch.keys.searchsorted(cuts).tolist(), len(batch.keys)]) for batch in batches
    ]

    def merged() -> Iterator[_LookUpBatch]:
        for spans in zip(*spans_by_batch, strict=True):
            pieces = [
                (batch, slice(start, stop))
                for batch, (start, stop) in zip(batches, spans, strict=True)
                if start < stop
            ]
            if not pieces:
                continue
            keys = np.concatenate([batch.keys[span] for batch, span in pieces])
            ids = np.concatenate([batch.ids[span] for batch, span in pieces])
            texts = pa.concat_arrays([batch.texts[span] for batch, span in pieces])
            order = keys.argsort(kind="stable")  # This sort gains from the sorted stretches.
            for rows in np.array_split(order, math.ceil(len(order) / BATCH_ENTRIES)):
                yield _LookUpBatch(keys[rows], *compact_buffers(take_texts(texts, rows)), ids[rows])

    write_arrays(path, ((GROUP, batch) for batch in merged()))


def _map_batches(path: Path) -> list[_LookUpBatch]:
    return [_LookUpBatch(*arrays) for arrays in map_arrays(path, [GROUP])[GROUP]]


@contextmanager
def _stored(
    batches: Iterator[Counts], scratch: Path
) -> Iterator[tuple[list[StoredRun], Array, Path | None]]:
    """Yields the batches as runs, an int32 for each value, and a folder if they are many to sort.

    A single batch stays in memory, since a wide log has thousands of small vocabularies.
    """
    first_batches = list(islice(batches, 2))
    if len(first_batches) < 2:
        runs = list(map(StoredRun.from_counts, first_batches))
        yield runs, np.empty(sum(map(len, first_batches)), np.int32), None
        return
    scratch.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=scratch) as folder_name:
        folder = Path(folder_name)
        path = folder / "frequent"
        groups = (run for each in chain(first_batches, batches) for run in run_groups(GROUP, each))
        is_large = write_arrays(path, groups).size > MAX_IN_MEMORY_BYTES
        runs = map_runs([path], [GROUP])[GROUP]
        ids = temporary_array(folder / "ids.npy", sum(len(run.keys) for run in runs), np.int32)
        yield runs, ids, folder if is_large else None


def _ranked(
    runs: Sequence[StoredRun], order: str, size: int, spill_folder: Path | None
) -> Iterator[pa.RecordBatch]:
    """Yields the first `size` values in the order of their ids, in batches of BATCH_ENTRIES."""

    def unsorted() -> Iterator[pa.RecordBatch]:
        start = 0
        for run in runs:
            counts = run.read(0, len(run.keys))
            positions = np.arange(start, start + len(counts))
            arrays = [
                counts.texts,
                *map(numbers_to_arrow, (counts.rows.astype(np.int64), positions)),
            ]
            yield pa.record_batch(arrays, schema=_SORT_SCHEMA)
            start += len(counts)

    by_count = order == "frequency"
    if spill_folder is None:
        batches = _sort_in_memory(unsorted(), by_count=by_count)
    else:
        batches = _sort_on_disk(unsorted(), spill_folder, by_count=by_count)
    for batch in batches:
        if size > 0:
            yield batch[:size]
        size -= len(batch)


def _sort_in_memory(
    batches: Iterator[pa.RecordBatch], *, by_count: bool
) -> Iterator[pa.RecordBatch]:
    """Sorts numbers wherever they settle the order, which is much faster than comparing texts."""
    table = pa.Table.from_batches(batches, _SORT_SCHEMA).combine_chunks()
    if not len(table):
        return
    texts = table["value"].chunk(0)
    counts = arrow_values(table["count"].chunk(0), np.int64)
    words = host().leading_words(text_buffers(texts))
    order = words.argsort()
    words = words[order]
    is_tied = np.append(words[1:] == words[:-1], False)
    if len(tied := np.flatnonzero(is_tied | np.roll(is_tied, 1))):
        # Sorting all texts with a tie together keeps each group of them in its own places.
        import pyarrow.compute as pc

        rows = order[tied]
        order[tied] = rows[arrow_values(pc.sort_indices(take_texts(texts, rows)), np.int64)]
    if by_count:
        order = order[(-counts[order]).argsort(kind="stable")]
    for start in range(0, len(order), BATCH_ENTRIES):
        positions = order[start : start + BATCH_ENTRIES]
        numbers = map(numbers_to_arrow, (counts[positions], positions))
        yield pa.record_batch([take_texts(texts, positions), *numbers], schema=_SORT_SCHEMA)


def _sort_on_disk(
    batches: Iterator[pa.RecordBatch], folder: Path, *, by_count: bool
) -> Iterator[pa.RecordBatch]:
    import duckdb

    config: dict[str, str | bool | int | float | list[str]] = {
        "threads": 1,
        "memory_limit": f"{SORT_MEMORY_BYTES}B",
        "temp_directory": str(folder / "sort"),
        "autoinstall_known_extensions": False,
    }
    order = "count DESC, value ASC" if by_count else "value ASC"
    try:
        with duckdb.connect(config=config) as database:
            database.execute("SET enable_progress_bar = false")
            # DuckDB would read a stream far ahead of its sort, so each batch is inserted by itself.
            database.execute("CREATE TABLE counts (value VARCHAR, count BIGINT, position BIGINT)")
            for batch in batches:
                database.from_arrow(pa.Table.from_batches([batch])).insert_into("counts")
            yield from database.table("counts").order(order).to_arrow_reader(BATCH_ENTRIES)
    except duckdb.OutOfMemoryException:
        raise MemoryError from None
    except duckdb.IOException as error:
        raise OSError(str(error)) from None


def _look_up_batches(runs: Sequence[StoredRun], ids: Array) -> Iterator[_LookUpBatch]:
    start = 0
    for run in runs:
        run_ids = ids[start : start + len(run.keys)]
        start += len(run.keys)
        has_id = run_ids != NO_ID
        if has_id.any():
            counts = select_counts(run.read(0, len(run.keys)), has_id)
            yield _LookUpBatch(counts.keys, *compact_buffers(counts.texts), run_ids[has_id])
