"""This module chooses the values of a column that get ids of their own, and numbers them.

Values are ranked by descending count, and ties by ascending value. A cap keeps the first of them.
The ranking is a counting sort, so no step holds the vocabulary in memory. Its first pass finds how
many values have each count, which gives the first rank for each count. Its second pass assigns the
ranks.
"""

import re
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import Array, Counts, SeenCounts, dense_values
from clickmill.storage.array_file import MAX_UNMAPPED_BYTES, temporary_array
from clickmill.storage.arrow import keys_to_arrow_hex, numbers_to_arrow
from clickmill.storage.documents import digest
from clickmill.storage.files import atomic_write_path
from clickmill.transform.first_seen import first_seen_ranks
from clickmill.transform.keys import KeyMapper
from clickmill.transform.look_up import LookUp

BATCH_ENTRIES = 1 << 18
"""The number of values in each row group of a vocabulary table."""
MAX_STEM_BYTES = 160

_UNSAFE_CHARACTERS = re.compile(r"[/\\%\x00-\x1f]|^\.")
_TABLE_SCHEMA = pa.schema([("id", pa.int32()), ("value", pa.string()), ("count", pa.int64())])
_TABLE_OPTIONS = {
    "compression": "zstd",
    "use_dictionary": ["count"],
    "column_encoding": {"id": "DELTA_BINARY_PACKED"},
    "write_statistics": ["id", "count"],
}
_MAGIC_BYTES = 4
"""A Parquet file starts with this many bytes, and ends with them."""
_COPY_BYTES = 1 << 22
_LENGTH_BYTES = 4
"""In the spill file, each array follows its length in this many bytes, and its item size in one."""


@dataclass(frozen=True)
class Vocabulary:
    """The summary of a column's vocabulary. Its field names are stored in transform.json.

    `missing_rows`, `rare_rows` and the counts of the kept values add up to the fitted rows. Growing
    changes only `ids` and `values`, so the values that it adds are not part of that sum.
    """

    ids: int
    """The greatest id plus one, which is the number of rows that an embedding table needs."""
    values: int
    """The number of values that have an id of their own."""
    missing_rows: int
    """The number of missing cells, or 0 if the recipe counts those as a value."""
    rare_rows: int
    """The number of rows whose value has no id of its own."""


class VocabularyFiles(NamedTuple):
    """The paths of a vocabulary's two files, relative to the transform's folder."""

    table: str
    """A Parquet table for users to read, with each id's value and count."""
    look_up: str
    """The file that encoding uses, which look_up.py describes."""


class _FrequentBatch(NamedTuple):
    """A batch of ascending keys that have at least `min_count` rows, as the spill file holds it."""

    keys: Array
    distinct_counts: Array
    """The distinct row counts of these keys, in ascending order."""
    count_indices: Array
    """The index of each key's row count in `distinct_counts`."""
    first_rows: Array
    """The first row of each key. It is empty if the counts do not record first rows."""


class _KeptBatch(NamedTuple):
    """A batch of ascending keys that get ids of their own."""

    span: slice
    """The indices of these keys among all kept keys."""
    keys: Array
    rows: Array
    first_rows: Array
    frequency_ranks: Array


def vocabulary_files(column: str, *, has_texts: bool = False) -> VocabularyFiles:
    """Returns the relative paths of the files that hold a column's vocabulary.

    `has_texts` says that its values are texts, whose look-up file text_vocabulary.py describes.
    """
    stem = file_stem(column)
    suffix = "texts" if has_texts else "npy"
    return VocabularyFiles(f"vocab/{stem}.parquet", f"lookup/{stem}.{suffix}")


def file_stem(column: str) -> str:
    """Returns a name for a column's files, which is the column's own unless that is unsafe.

    A character that would make the name a path or a hidden file is written as in a URL.
    """
    stem = _UNSAFE_CHARACTERS.sub(lambda match: f"%{ord(match[0]):02X}", column)
    if len(stem.encode()) <= MAX_STEM_BYTES:
        return stem
    return f"{stem.encode()[: MAX_STEM_BYTES // 2].decode(errors='ignore')}%%{digest(column)}"


@contextmanager
def vocabulary_writer(path: Path) -> Iterator[Callable[[Array, pa.Array, Array], None]]:
    """Yields a function that adds ids, values and counts to a vocabulary table."""
    with (
        atomic_write_path(path) as temporary,
        pq.ParquetWriter(temporary, _TABLE_SCHEMA, **_TABLE_OPTIONS) as writer,
    ):

        def write_batch(ids: Array, values: pa.Array, rows: Array) -> None:
            columns = [numbers_to_arrow(ids), values, numbers_to_arrow(rows)]
            writer.write_table(pa.Table.from_arrays(columns, schema=_TABLE_SCHEMA))

        yield write_batch


def append_table(first_path: Path, second_path: Path, path: Path) -> None:
    """Writes a vocabulary table with the rows of one table, and then those of another.

    The first table's pages are copied without being decoded, and keep their offsets. So the new
    footer is the first table's, with the second one's row groups added.
    """
    footer = pq.read_metadata(first_path)
    with atomic_write_path(path) as temporary:
        new_footers: list[pq.FileMetaData] = []
        options = {"metadata_collector": new_footers, **_TABLE_OPTIONS}
        with (
            pa.OSFile(str(temporary), "wb") as sink,
            pq.ParquetWriter(sink, _TABLE_SCHEMA, **options) as writer,
            first_path.open("rb") as first,
            pq.ParquetFile(second_path) as second,
        ):
            pages_end = first_path.stat().st_size - footer.serialized_size - 2 * _MAGIC_BYTES
            first.seek(_MAGIC_BYTES)  # The writer has written these already.
            while first.tell() < pages_end:
                sink.write(first.read(min(_COPY_BYTES, pages_end - first.tell())))
            for index in range(second.num_row_groups):
                writer.write_table(second.read_row_group(index, use_threads=False))
            footer_start = sink.tell()
        footer.append_row_groups(new_footers[0])
        buffer = pa.BufferOutputStream()
        footer.write_metadata_file(buffer)
        with temporary.open("r+b") as file:
            file.seek(footer_start)
            file.write(buffer.getvalue()[_MAGIC_BYTES:])
            file.truncate()


def build_vocabulary(
    batches: Iterable[Counts],
    missing_rows: int,
    key_mapper: KeyMapper,
    paths: tuple[Path, Path],
    scratch: Path,
) -> Vocabulary:
    """Writes a column's vocabulary table and look-up file to `paths`, and returns their summary.

    `batches` are the counts of the mapped keys, in ascending order. `missing_rows` is the number of
    missing cells that are not among those counts.
    """
    rules = key_mapper.rules
    table_path, look_up_path = paths
    scratch.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder_name,
        tempfile.SpooledTemporaryFile(MAX_UNMAPPED_BYTES, dir=folder_name) as spill_file,
        atomic_write_path(look_up_path) as temporary,
    ):
        folder = Path(folder_name)
        histogram, counted_rows = _spill_frequent(batches, rules.min_count, spill_file)
        size = histogram.total()
        if rules.max_vocab:
            size = min(size, rules.max_vocab - rules.reserved_id_count)

        look_up = LookUp.create(temporary, size)
        assigner = _IdAssigner(folder, look_up, rules.first_value_id)
        kept = _most_frequent(_read_spilled(spill_file), histogram, size)
        if rules.order == "first-seen":
            _number_by_first_row(kept, look_up, assigner, folder)
        else:
            for batch in kept:
                look_up.keys[batch.span] = batch.keys
                if rules.order == "frequency":
                    ranks = batch.frequency_ranks
                else:
                    ranks = np.arange(batch.span.start, batch.span.stop)
                assigner.assign(batch.span, ranks, batch.rows)
        look_up.fill_directory()
        assigner.write_table(table_path, as_hashes=key_mapper.dense is None)
        rare_rows = counted_rows - int(assigner.rows_by_rank.sum())
        return Vocabulary(rules.id_count(size), size, missing_rows, rare_rows)


class _IdAssigner:
    """A writer that puts ids in the look-up file, and collects the values in the order of those."""

    def __init__(self, folder: Path, look_up: LookUp, first_id: int) -> None:
        self._look_up = look_up
        self._first_id = first_id
        self._keys_by_rank = temporary_array(folder / "keys.npy", len(look_up.keys), np.uint32)
        self.rows_by_rank = temporary_array(folder / "rows.npy", len(look_up.keys), np.int64)

    def assign(self, span: slice, ranks: Array, rows: Array) -> None:
        """Gives ids to a span of the look-up file's keys, which have these ranks and row counts."""
        self._look_up.ids[span] = ranks + self._first_id
        self._keys_by_rank[ranks] = self._look_up.keys[span]
        self.rows_by_rank[ranks] = rows

    def write_table(self, path: Path, *, as_hashes: bool) -> None:
        """Writes the vocabulary table, whose values are hex strings or else decimal ones."""
        with vocabulary_writer(path) as write_batch:
            for start in range(0, len(self._keys_by_rank), BATCH_ENTRIES):
                keys = self._keys_by_rank[start : start + BATCH_ENTRIES]
                rows = self.rows_by_rank[start : start + BATCH_ENTRIES]
                ids = np.arange(len(keys), dtype=np.int32) + np.int32(start + self._first_id)
                if as_hashes:
                    values = keys_to_arrow_hex(keys)
                else:
                    values = numbers_to_arrow(dense_values(keys)).cast(pa.string())
                write_batch(ids, values, rows)


def _spill_frequent(
    batches: Iterable[Counts], min_count: int, file: IO[bytes]
) -> tuple[Counter[int], int]:
    """Writes the keys that have at least `min_count` rows to the file. This is the first pass.

    It returns how many of those keys have each row count, and the total rows of all keys.
    """
    histogram: Counter[int] = Counter()
    total_rows = 0
    for counts in batches:
        total_rows += int(counts.rows.sum())
        frequent = np.flatnonzero(counts.rows >= min_count)
        rows = counts.rows[frequent]
        distinct_counts, key_counts = np.unique(rows, return_counts=True)
        histogram.update(dict(zip(distinct_counts.tolist(), key_counts.tolist(), strict=True)))
        index_dtype = np.min_scalar_type(len(distinct_counts))
        count_indices = distinct_counts.searchsorted(rows).astype(index_dtype)
        if isinstance(counts, SeenCounts):
            first_rows = counts.first_rows[frequent]
        else:
            first_rows = np.empty(0, np.int64)
        for array in counts.keys[frequent], distinct_counts, count_indices, first_rows:
            file.write(len(array).to_bytes(_LENGTH_BYTES, "little") + bytes([array.itemsize]))
            file.write(array.data)
    return histogram, total_rows


def _read_spilled(file: IO[bytes]) -> Iterator[_FrequentBatch]:
    """Yields the batches that `_spill_frequent` has just written to the file."""

    def read_array() -> Array:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        item_size = file.read(1)[0]
        return np.frombuffer(file.read(length * item_size), f"<u{item_size}")

    end = file.tell()
    file.seek(0)
    while file.tell() < end:
        yield _FrequentBatch(
            keys=read_array(),
            distinct_counts=read_array().view(np.int64),
            count_indices=read_array(),
            first_rows=read_array().view(np.int64),
        )


def _most_frequent(
    batches: Iterable[_FrequentBatch], histogram: Counter[int], size: int
) -> Iterator[_KeptBatch]:
    """Yields the `size` most frequent keys with their ranks. This is the second pass."""
    descending_counts = np.array(sorted(histogram, reverse=True), np.int64)
    # For each row count, this is the rank that the next key with that count gets.
    next_ranks = np.cumsum([0, *(histogram[count] for count in descending_counts.tolist())])
    kept_count = 0
    for keys, distinct_counts, count_indices, first_rows in batches:
        # The keys with one row count form a group, and get consecutive ranks. A stable sort by
        # count puts each group together, with its keys still ascending.
        groups = (-descending_counts).searchsorted(-distinct_counts)
        group_sizes = np.bincount(count_indices, minlength=len(distinct_counts))
        group_starts = np.cumsum(group_sizes) - group_sizes
        rank_offsets = np.repeat(next_ranks[groups] - group_starts, group_sizes)
        ranks = np.empty(len(keys), np.int64)
        ranks[np.argsort(count_indices, kind="stable")] = rank_offsets + np.arange(len(keys))
        next_ranks[groups] += group_sizes

        kept = np.flatnonzero(ranks < size)
        yield _KeptBatch(
            span=slice(kept_count, kept_count + len(kept)),
            keys=keys[kept],
            rows=distinct_counts[count_indices[kept]],
            first_rows=first_rows[kept] if len(first_rows) else first_rows,
            frequency_ranks=ranks[kept],
        )
        kept_count += len(kept)


def _number_by_first_row(
    kept: Iterable[_KeptBatch], look_up: LookUp, assigner: _IdAssigner, folder: Path
) -> None:
    """Puts the kept keys in the look-up file, and gives them ids in first-seen order."""
    rows = temporary_array(folder / "rows by key.npy", len(look_up.keys), np.int64)
    first_rows = temporary_array(folder / "firsts.npy", len(look_up.keys), np.int64)
    for batch in kept:
        look_up.keys[batch.span] = batch.keys
        rows[batch.span] = batch.rows
        first_rows[batch.span] = batch.first_rows
    for span, ranks in first_seen_ranks(first_rows, folder):
        assigner.assign(span, ranks, rows[span])
