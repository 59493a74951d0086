"""Defines the tasks that prepare rows again under another transform."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Block, Counts, SeenCounts
from clickmill.backends import host
from clickmill.counts.parts import StagedPart, as_staged, read_part
from clickmill.counts.runs import map_runs, run_groups
from clickmill.prepared.row_matrix import extract_column, read_rows
from clickmill.prepared.splits import RandomSplit
from clickmill.schema import FLAG_SUFFIX, Column, Schema
from clickmill.storage.array_file import write_arrays
from clickmill.transform.decoding import MISSING_KEY, ColumnDecoder
from clickmill.transform.encoder import Encoder, IdEncoder, column_encoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.journal import TaskResult


@dataclass(frozen=True)
class RawPart:
    """A part of a day that was read from the raw files again, and staged in a scratch file."""

    day: str
    rows: int
    path: Path
    schema: Schema

    def load(self) -> StagedPart:
        """Returns each column's distinct values, and each row's code."""
        return read_part(self.path, self.schema)

    def has_true_counts(self, column: str, keys: Array) -> Array:
        """Returns a mask of the keys whose counts are exact, which all keys of raw rows are."""
        return np.ones(len(keys), np.bool_)


@dataclass(frozen=True)
class DecodedPart:
    """A prepared file that stands in for the raw rows that it was made from."""

    day: str
    rows: int
    path: Path
    columns: Sequence[Column]
    """The columns of the prepared file."""
    decoders: Mapping[str, ColumnDecoder]
    schema: Schema

    def load(self) -> StagedPart:
        """Decodes the file, and returns each column's distinct values and each row's code."""
        counted = host().count(self.decode(), self.schema, first_rows=False)
        return as_staged(list(counted.columns), self.schema)

    def decode(self) -> Block:
        """Reads the file, and turns its prepared values back into a block of raw rows."""
        words = read_rows(self.path, self.columns)
        cells = {
            column.name: extract_column(words, self.columns, index)
            for index, column in enumerate(self.columns)
        }
        has_labels = self.schema.label_column in self.columns
        block = Block.empty(self.schema, self.rows, labelled=has_labels)
        if has_labels:
            labels, _ = cells[self.schema.label]
            block.labels[:] = labels

        for index, name in enumerate(self.schema.features):
            values, nulls = cells[name]
            decode_values = self.decoders[name].load()
            keys = decode_values(values)
            block.keys[index] = keys
            if name + FLAG_SUFFIX in cells:
                flags, _ = cells[name + FLAG_SUFFIX]
                block.missing[index] = flags == 1
            elif nulls is not None:
                block.missing[index] = nulls
            else:
                block.missing[index] = keys == MISSING_KEY
        return block

    def has_true_counts(self, column: str, keys: Array) -> Array:
        """Returns a mask of the keys whose counts are exact.

        Each other key stands for several rare values, which stay rare in a fit on fewer rows.
        """
        return ~self.decoders[column].is_rare(keys)


RefitPart = RawPart | DecodedPart


@dataclass
class PartTotals:
    """What a fit needs to know about a part's training rows, besides their counts.

    The task journal stores these field names.
    """

    rows: int
    """The number of training rows."""
    nulls: dict[str, int] = field(default_factory=dict)
    """The number of missing cells in each column."""
    first_nulls: dict[str, int] = field(default_factory=dict)
    """The index of each column's first missing cell, if first-row indices were asked for."""
    rare_rows: dict[str, int] = field(default_factory=dict)
    """The number of rows that each column's counts leave out, since their values are unknown."""


def count_training_rows(
    part: RefitPart,
    random_split: RandomSplit | None,
    first_row: int,
    path: Path,
    *,
    with_first_rows: bool,
) -> TaskResult:
    """Writes the counts of the part's training rows to `path`, and returns their `PartTotals`.

    `first_row` is the number of the part's first row among the rows that `random_split` divides.
    Without a random split, all rows are training rows.
    """
    columns = part.load()
    is_training = np.ones(part.rows, np.bool_)
    if random_split:
        is_training = random_split.assign(first_row, part.rows) == 0
    is_click = columns.clicks(part.schema, part.rows)
    totals = PartTotals(int(np.count_nonzero(is_training)))

    def count_column(name: str) -> Counts:
        """Returns the column's counts, and adds its totals to `totals`."""
        column = columns[name]
        all_counts, (totals.nulls[name], _) = column.count_rows(is_training, is_click)
        counts = all_counts[part.has_true_counts(name, all_counts.keys)]
        totals.rare_rows[name] = int(all_counts.rows.sum() - counts.rows.sum())
        if not with_first_rows:
            return counts

        codes = column.unpacked_codes()[is_training]
        first_rows = np.full(len(column.keys) + 1, len(codes), np.int64)
        np.minimum.at(first_rows, codes, np.arange(len(codes)))
        if totals.nulls[name]:
            totals.first_nulls[name] = int(first_rows[-1])
        first_rows = first_rows[column.keys.searchsorted(counts.keys)]
        return SeenCounts(counts.keys, counts.rows, counts.clicks, first_rows)

    def array_groups() -> Iterator[tuple[str, Sequence[Array]]]:
        for name in part.schema.features:
            yield from run_groups(name, count_column(name))

    fingerprint = write_arrays(path, array_groups())
    return TaskResult({path: fingerprint}, asdict(totals))


def write_part(
    part: RefitPart,
    fit: TransformMetadata,
    transform_folder: Path,
    parquet_metadata: Mapping[str, str],
    path: Path,
    fold_start: int | None,
) -> TaskResult:
    """Applies the transform to the part, and writes it as a Parquet file."""
    encoder = Encoder(fit, transform_folder)
    fingerprint = encoder.write_part(host(), part.load(), path, parquet_metadata, fold_start)
    return TaskResult({path: fingerprint})


def compare_ids(
    column: str,
    first: tuple[TransformMetadata, Path],
    second: tuple[TransformMetadata, Path],
    count_files: Sequence[Path],
) -> TaskResult:
    """Returns, as its details, whether two transforms give all counted values the same ids."""
    encode, encode_other = (column_encoder(fit, folder, column) for fit, folder in (first, second))
    assert isinstance(encode, IdEncoder)
    assert isinstance(encode_other, IdEncoder)
    is_same = np.array_equal(encode.missing, encode_other.missing) and all(  # type: ignore[arg-type]
        np.array_equal(encode(run.keys, run.texts), encode_other(run.keys, run.texts))
        for run in map_runs(count_files, [column])[column]
    )
    return TaskResult(details=is_same)


def write_decoding_table(decoder: ColumnDecoder, count_files: Sequence[Path]) -> TaskResult:
    """Writes the table that maps one column's prepared values back to raw ones."""
    return TaskResult({decoder.path: decoder.write_table(count_files)})


def check_decoding(
    decoder: ColumnDecoder,
    fit: TransformMetadata,
    transform_folder: Path,
    count_files: Sequence[Path],
    null_count: int,
) -> TaskResult:
    """Returns, as its details, whether `fit` encodes a decoded column as it would the raw one."""
    return TaskResult(details=decoder.is_exact_for(fit, transform_folder, count_files, null_count))
