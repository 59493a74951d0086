"""Loads shards from Parquet files, and writes their labels file for file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.backends import host
from clickmill.clustering import shards
from clickmill.clustering.shards import Piece, Shard, StoredPiece
from clickmill.errors import DataError
from clickmill.schema import Array
from clickmill.sources.parquet import open_parquet
from clickmill.storage.arrow import nulls_of, numbers_array, values_of
from clickmill.storage.files import Stamp, replacing, stamp_of

PIECE_ROWS = 1 << 18
_LABELS = pa.schema([pa.field("cluster", pa.int32(), nullable=False)])


@dataclass(frozen=True)
class RowFile:
    path: Path
    name: str
    """Relative to its Parquet folder."""
    first_row: int
    rows: int


def load_shard(files: Sequence[RowFile], columns: Sequence[str]) -> Shard:
    return Shard([piece for file in files for piece in _pieces(file, columns)])


def store_pieces(
    file: RowFile, columns: Sequence[str], scratch: Path
) -> Iterator[tuple[StoredPiece, Stamp]]:
    for piece in _pieces(file, columns):
        yield StoredPiece.write(piece, scratch / f"{piece.first_row}.tiles")


def write_labels(
    shard: Shard, files: Sequence[RowFile], centres: Array, folder: Path
) -> dict[str, Stamp]:
    pieces, stamps = shards.labels(shard, centres), {}
    for file in files:
        with (
            replacing(folder / file.name) as temporary,
            pq.ParquetWriter(temporary, _LABELS, compression="zstd") as writer,
        ):
            written = 0
            while written < file.rows:
                labels = next(pieces)
                writer.write_table(pa.Table.from_arrays([numbers_array(labels)], schema=_LABELS))
                written += len(labels)
        stamps[file.name] = stamp_of(folder / file.name)
    return stamps


def _pieces(file: RowFile, columns: Sequence[str]) -> Iterator[Piece]:
    first_row = file.first_row
    with open_parquet(file.path) as parquet:
        numeric = {
            field.name
            for field in parquet.schema_arrow
            if pa.types.is_floating(field.type) or pa.types.is_integer(field.type)
        }
        if absent := [name for name in columns if name not in numeric]:
            raise DataError(
                f"{file.path} has no numeric column {absent[0]}.\nChoose others with --columns."
            )
        for batch in parquet.iter_batches(PIECE_ROWS, columns=list(columns), use_threads=False):
            yield Piece(first_row, host().tile([_floats(batch.column(n)) for n in columns]))
            first_row += batch.num_rows


def _floats(array: pa.Array) -> Array:
    with np.errstate(over="ignore"):  # The fit refuses what became infinite.
        values = values_of(array, array.type.to_pandas_dtype()).astype(np.float32, copy=False)
    return np.where(nulls_of(array), np.float32("nan"), values) if array.null_count else values
