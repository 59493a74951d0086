"""What workers run to prepare rows again under another Transform."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from clickmill.arrays import Array, Block, Counts, SeenCounts
from clickmill.backends import host
from clickmill.counts.parts import StagedPart, as_staged, read_part
from clickmill.counts.runs import run_groups
from clickmill.prepared.row_matrix import extract_column, read_rows
from clickmill.prepared.splits import RandomSplit
from clickmill.schema import FLAG_SUFFIX, Column, Schema
from clickmill.storage.array_file import write_arrays
from clickmill.transform.decoding import MISSING, ColumnDecoder
from clickmill.transform.encoder import Encoder
from clickmill.transform.metadata import TransformMetadata
from clickmill.workspace.journal import TaskResult


@dataclass(frozen=True)
class RawPart:
    """A part of a day that was read from the raw files again, and staged."""

    day: str
    rows: int
    path: Path
    schema: Schema

    def load(self) -> StagedPart:
        return read_part(self.path, self.schema)

    def countable(self, column: str, keys: Array) -> Array:
        return np.ones(len(keys), np.bool_)


@dataclass(frozen=True)
class DecodedPart:
    """A prepared file that stands in for the raw rows that it was made from."""

    day: str
    rows: int
    path: Path
    columns: Sequence[Column]
    decoders: Mapping[str, ColumnDecoder]
    schema: Schema

    def load(self) -> StagedPart:
        counted = host().count(self.decode(), self.schema, first_rows=False)
        return as_staged(list(counted.columns), self.rows, self.schema)

    def decode(self) -> Block:
        words = read_rows(self.path, self.columns)
        cells = {
            c.name: extract_column(words, self.columns, at) for at, c in enumerate(self.columns)
        }
        block = Block.empty(
            self.schema, self.rows, labelled=self.schema.label_column in self.columns
        )
        if block.labelled:
            block.labels[:] = cells[self.schema.label][0]
        for index, name in enumerate(self.schema.features):
            values, nulls = cells[name]
            keys = self.decoders[name].load()(values)
            if name + FLAG_SUFFIX in cells:
                nulls = cells[name + FLAG_SUFFIX][0] == 1
            block.keys[index] = keys
            block.missing[index] = keys == MISSING if nulls is None else nulls
        return block

    def countable(self, column: str, keys: Array) -> Array:
        """Returns which keys have their true counts. The others are rare, and stay so."""
        return ~self.decoders[column].is_rare(keys)


Part = RawPart | DecodedPart


@dataclass
class PartCounts:
    """What a fit needs to know of a part's training rows, besides their counts."""

    rows: int
    nulls: dict[str, int]
    first_nulls: dict[str, int]
    rare_rows: dict[str, int]
    """The rows of each column whose values are not known, and are left out of the counts."""


def count_training_rows(
    part: Part, draw: RandomSplit | None, first_row: int, path: Path, *, with_firsts: bool
) -> TaskResult:
    """Writes the counts of the rows that the draw gives to its first split."""
    columns = part.load()
    chosen = (
        np.flatnonzero(draw.assign(first_row, part.rows) == 0) if draw else np.arange(part.rows)
    )
    is_click = np.zeros(len(chosen), np.bool_)
    if label := columns.get(part.schema.label):
        is_click = label.keys[host().unpack_codes(label.codes)[chosen]] == 1
    found = PartCounts(len(chosen), {}, {}, {})

    def groups() -> Iterator[tuple[str, Sequence[Array]]]:
        for name in part.schema.features:
            keys, codes = columns[name].keys, host().unpack_codes(columns[name].codes)[chosen]
            size = len(keys) + 1  # Missing cells have the code after the last key's.
            rows, clicks = (np.bincount(each, minlength=size) for each in (codes, codes[is_click]))
            kept = np.flatnonzero((rows[:-1] > 0) & part.countable(name, keys))
            counts = Counts(keys[kept], rows[kept], clicks[kept])
            found.nulls[name] = int(rows[-1])
            found.rare_rows[name] = int(rows[:-1].sum() - counts.rows.sum())
            if with_firsts:
                firsts = np.full(size, len(codes), np.int64)
                np.minimum.at(firsts, codes, np.arange(len(codes)))
                counts = SeenCounts(**vars(counts), firsts=firsts[kept])
                if rows[-1]:
                    found.first_nulls[name] = int(firsts[-1])
            yield from run_groups(name, counts)

    file_fingerprint = write_arrays(path, groups())
    return TaskResult({path: file_fingerprint}, vars(found))


def write_part(
    part: Part, fit: TransformMetadata, folder: Path, metadata: Mapping[str, str], path: Path
) -> TaskResult:
    return TaskResult({path: Encoder(fit, folder).write_part(host(), part.load(), path, metadata)})


def write_decoding_table(decoder: ColumnDecoder, counts: Sequence[Path]) -> TaskResult:
    return TaskResult({decoder.path: decoder.write_table(counts)})


def check_decoding(
    decoder: ColumnDecoder, fit: TransformMetadata, folder: Path, counts: Sequence[Path], nulls: int
) -> TaskResult:
    return TaskResult(details=decoder.suits(fit, folder, counts, nulls))
