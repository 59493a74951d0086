"""Loads shards from Parquet files, and writes their labels file for file."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import DTypeLike

from clickmill.arrays import Array
from clickmill.backends import host
from clickmill.backends.steps import UnsupportedEncodingError
from clickmill.backends.tiles import Tiles
from clickmill.clustering.shards import Chunk, Shard, StoredChunk
from clickmill.errors import DataError
from clickmill.prepared.table import RowFile
from clickmill.sources.column_names import match_names
from clickmill.sources.readers.parquet import open_parquet
from clickmill.storage.arrow import (
    arrow_null_mask,
    arrow_to_float32,
    arrow_values,
    numbers_to_arrow,
)
from clickmill.storage.files import FileFingerprint, atomic_write_path

PIECE_ROWS = 1 << 18
TAKE_ROWS = 1 << 16
_LABELS = pa.schema([pa.field("cluster", pa.int32(), nullable=False)])


def load_shard(files: Sequence[RowFile], columns: Sequence[str]) -> Shard:
    return Shard([Chunk(*each) for file in files for each in _tiles(file, columns)])


def store_pieces(
    file: RowFile, columns: Sequence[str], scratch: Path
) -> Iterator[tuple[StoredChunk, FileFingerprint]]:
    for first_row, tiles in _tiles(file, columns):
        yield StoredChunk.write(first_row, tiles, scratch / f"{first_row}.tiles")


@contextmanager
def label_writer(path: Path) -> Iterator[Callable[[Array], None]]:
    with (
        atomic_write_path(path) as temporary,
        pq.ParquetWriter(temporary, _LABELS, compression="zstd") as writer,
    ):
        yield lambda labels: writer.write_table(
            pa.Table.from_arrays([numbers_to_arrow(labels)], schema=_LABELS)
        )


def _tiles(file: RowFile, columns: Sequence[str]) -> Iterator[tuple[int, Tiles]]:
    for first_row, cells in read_columns(file, columns):
        yield first_row, host().tile(cells)


def read_columns(
    file: RowFile, columns: Sequence[str], piece_rows: int = PIECE_ROWS
) -> Generator[tuple[int, list[Array]], None, None]:
    """Piece by piece: the number of its first row, and its columns as float32."""
    first_row = file.first_row
    with open_parquet(file.path) as parquet:
        numeric = [field.name for field in parquet.schema_arrow if _is_numeric(field.type)]
        names = _stored_names(columns, numeric, file)
        for batch in parquet.iter_batches(piece_rows, columns=names, use_threads=False):
            cells = [arrow_to_float32(batch.column(name)) for name in names]
            if file.is_foreign or any(column.null_count for column in batch.columns):
                cells = [np.where(np.isnan(each), np.float32(0), each) for each in cells]
            yield first_row, cells
            first_row += batch.num_rows


def take_cells(file: RowFile, columns: Sequence[str], numbers: Array, dtype: DTypeLike) -> Array:
    """Returns the file's rows that have these rising numbers. A missing value becomes 0."""
    if not file.is_foreign:
        # pyarrow reads any other file, and words the errors.
        with suppress(UnsupportedEncodingError, KeyError, OSError, pa.ArrowException):
            taken = host().take_cells(file.path, columns, numbers - file.first_row)
            return np.array(taken, dtype).T
    return _take_decoded_cells(file, columns, numbers, dtype)


def _take_decoded_cells(
    file: RowFile, columns: Sequence[str], numbers: Array, dtype: DTypeLike
) -> Array:
    cells, first_row, done = np.zeros((len(columns), len(numbers)), dtype), file.first_row, 0
    with open_parquet(file.path) as parquet:
        numeric = [field.name for field in parquet.schema_arrow if _is_numeric(field.type)]
        names = _stored_names(columns, numeric, file)
        for batch in parquet.iter_batches(TAKE_ROWS, columns=names, use_threads=False):
            stop = numbers.searchsorted(first_row + batch.num_rows)
            rows = numbers[done:stop] - first_row
            for taken, column in zip(cells, map(batch.column, names), strict=True):
                if column.null_count < len(column):
                    values = arrow_values(column, column.type.to_pandas_dtype())[rows]
                    taken[done:stop] = np.where(
                        arrow_null_mask(column)[rows] | np.isnan(values), 0, values
                    )
            first_row, done = first_row + batch.num_rows, stop
            if done == len(numbers):
                break
    return cells.T


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind))


def _stored_names(columns: Sequence[str], numeric: list[str], file: RowFile) -> list[str]:
    """Another tool may have named them otherwise, as the Hub does."""
    path, schema = file.path, file.schema
    stored = {name: name for name in numeric}
    if not stored.keys() >= set(columns):
        with suppress(DataError), open_parquet(path) as parquet:
            names = parquet.schema_arrow.names
            roles = zip(match_names(names, str(path), schema), names, strict=True)
            stored = {schema.features[r]: name for r, name in roles if r >= 0 and name in numeric}
    if absent := [name for name in columns if name not in stored]:
        raise DataError(f"{path} has no numeric column {absent[0]}.\nChoose others with --columns.")
    return [stored[name] for name in columns]
