"""Stores the copy of a side table, and joins it to rows.

The copy is a Parquet file that is sorted by its key, as the values of a category are. Its first two
columns are the key's hash and text, and the joined columns follow. A process loads it once, and
each batch then costs only a search for its own distinct keys.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from clickmill.arrays import DistinctColumn
from clickmill.backends import host
from clickmill.errors import DataError, WorkspaceError
from clickmill.log_schema import Join
from clickmill.sources.logs.bad_rows import BadRows
from clickmill.sources.logs.categories import category_column, cross_texts
from clickmill.sources.logs.cells import Cells, plain_array
from clickmill.sources.parquet.files import open_parquet
from clickmill.sources.problems import quote_value
from clickmill.storage.arrow import arrow_values, text_buffers

FORMAT = 1
"""The version of the copy's format, which is in its Parquet metadata."""
KEY_COLUMNS = 2
MAX_LOADED_TABLES = 32


def key_column(columns: Mapping[str, pa.Array], bad_rows: BadRows) -> DistinctColumn:
    """Returns each row's key as a category, so that 7, "7" and 7.0 are one key."""
    parts = []
    for name, column in columns.items():
        cells = Cells.of(name, column, bad_rows)
        parts.append(category_column(cells.texts((), whole_numbers=True), cells.indices))
    if len(parts) == 1:
        return parts[0]
    cells = Cells.of("", cross_texts(parts), bad_rows)
    is_complete = np.all([part.indices != 0 for part in parts], axis=0)
    return category_column(cells.texts(()), cells.indices * is_complete)


def encode_side_table(key: DistinctColumn, columns: pa.Table, source: str) -> bytes:
    """Returns the bytes of the copy. It raises a DataError if a key has two different rows."""
    assert key.texts is not None
    used, first_rows = np.unique(key.indices, return_index=True)
    first_rows, positions = first_rows[used > 0], used[used > 0] - 1
    rows = np.flatnonzero(key.indices)
    originals = first_rows[positions.searchsorted(key.indices[rows] - 1)]
    for row, original in zip(rows[rows != originals], originals[rows != originals], strict=True):
        # Comparing their text makes NaN equal to itself.
        if str(columns.slice(row, 1).to_pylist()) != str(columns.slice(original, 1).to_pylist()):
            value = quote_value(key.texts[int(key.indices[row]) - 1].as_py())
            raise DataError(
                f"{source} has different rows for the key {value}: rows {original + 1:,} and "
                f"{row + 1:,}.\nA join would multiply the log's rows. Keep one row for each key."
            )
    arrays = [pa.array(key.keys[positions]), key.texts.take(positions)]
    arrays += columns.take(first_rows).columns
    table = pa.table(arrays, names=[str(index) for index in range(len(arrays))])
    stream = pa.BufferOutputStream()
    table = table.replace_schema_metadata({"clickmill.format": str(FORMAT)})
    pq.write_table(table, stream, compression="zstd")
    return bytes(stream.getvalue())


def joined_columns(
    join: Join, side_table: Sequence[pa.Array], columns: Mapping[str, pa.Array], bad_rows: BadRows
) -> dict[str, pa.Array]:
    """Returns the side table's columns for these rows. A row without a match gets nulls."""
    hashes, texts, *side_columns = side_table
    key = key_column({name: columns[name] for name in join.on}, bad_rows)
    positions = host().find_texts(
        arrow_values(hashes, np.uint32), text_buffers(texts), key.keys, text_buffers(key.texts)
    )
    rows = np.append(-1, positions)[key.indices]
    indices = pa.array(rows, mask=rows < 0)
    return {
        name: column.take(indices) for name, column in zip(join.columns, side_columns, strict=True)
    }


def decode_side_table(file: pq.ParquetFile) -> list[pa.Array]:
    """Returns the columns of a copy."""
    return [plain_array(column) for column in file.read(use_threads=False).columns]


@lru_cache(maxsize=MAX_LOADED_TABLES)
def load_side_table(path: Path) -> list[pa.Array]:
    """Reads a copy once in each process. Its name is a digest, so its content never changes."""
    if not path.is_file():
        raise WorkspaceError(
            f"{path}, the copy of a side table, is missing.\nName the schema again with --schema."
        )
    with open_parquet(path) as file:
        return decode_side_table(file)
