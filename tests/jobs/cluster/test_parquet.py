"""The rows and the sampled rows of prepared Parquet are those that pyarrow reads."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill import DataError
from clickmill.backends import host
from clickmill.backends.cpu.parquet import writer as writing
from clickmill.backends.parquet_chunks import PARQUET_MAGIC
from clickmill.backends.steps import UnsupportedEncodingError
from clickmill.criteo import CRITEO
from clickmill.jobs.cluster import parquet
from clickmill.jobs.cluster.parquet import read_rows, take_cells
from clickmill.prepared.table import TableFile
from clickmill.schema import Column

RANDOM = np.random.default_rng(0)
CELLS = {
    "constant": np.full(3000, 7, np.int32),
    "few": RANDOM.integers(0, 5, 3000, np.int32),
    "many": RANDOM.integers(0, 1 << 20, 3000, np.int32),
    "fractions": RANDOM.normal(size=3000).astype(np.float32),
}
TYPES = {"constant": "int32", "few": "int64", "many": "uint32", "fractions": "float32"}
ROWS = np.array([0, 7, 8, 511, 512, 1999, 2000, 2001, 2999])
WANTED = np.stack(list(CELLS.values()), axis=1)[ROWS]


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes two row groups of several pages, as clickmill does."""
    monkeypatch.setattr(writing, "PAGE_ROWS", 512)

    def written(present=None):
        buffers, groups = [PARQUET_MAGIC], []
        for rows in slice(2000), slice(2000, None):
            flags = None if present is None else present[rows]
            chunks = [host().encode_column(CELLS[n][rows], flags, TYPES[n]) for n in CELLS]
            buffers += [buffer for of_chunk, _ in chunks for buffer in of_chunk]
            groups.append([facts for _, facts in chunks])
        columns = [Column(name, TYPES[name], is_optional=present is not None) for name in CELLS]
        path = tmp_path / "part"
        footer = host().parquet_footer(columns, groups, {"by": "test"})
        path.write_bytes(b"".join([*buffers, footer]))
        return TableFile(path, "part", 100, 3000, is_external=False, schema=CRITEO)

    return written


def take(file):
    return take_cells(file, list(CELLS), ROWS + file.first_row, np.float64)


def test_rows_are_picked_from_the_encoded_pages(write, monkeypatch):
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    np.testing.assert_array_equal(take(write()), WANTED)


def test_columns_with_nulls_and_pages_of_other_writers_are_decoded(write):
    file = write(present=np.arange(3000) % 2 == 1)
    np.testing.assert_array_equal(take(file), WANTED * (ROWS % 2)[:, None])
    schema = pa.schema(field.with_nullable(False) for field in pa.table(CELLS).schema)
    pq.write_table(pa.table(CELLS, schema), file.path, compression="zstd")
    np.testing.assert_array_equal(take(file), WANTED)


def all_rows(file, columns):
    first_rows, chunks = zip(*read_rows(file, columns), strict=True)
    assert first_rows == (100, 1900)
    return np.concatenate(chunks)


def test_whole_rows_come_from_the_encoded_pages_or_else_from_pyarrow(write, monkeypatch):
    monkeypatch.setattr(parquet, "CHUNK_ROWS", 1800)
    monkeypatch.setattr(parquet, "STACK_ROWS", 700)
    file = write()
    mixed = np.column_stack([CELLS["fractions"], CELLS["many"]])
    np.testing.assert_array_equal(all_rows(file, ["fractions", "many"]), mixed)
    monkeypatch.delattr(pq.ParquetFile, "iter_batches")
    np.testing.assert_array_equal(all_rows(file, ["fractions"]), mixed[:, :1])
    integers = np.column_stack([CELLS["many"], CELLS["constant"]])
    found = host().read_rows(file.path, ["many", "constant"], np.int32)
    np.testing.assert_array_equal(found, integers, strict=True)


def test_code_beyond_its_dictionary_is_left_to_pyarrow(write, monkeypatch):
    def without_last_value(dictionary, *arguments):
        return column_chunk(dictionary[: max(1, len(dictionary) - 1)], *arguments)

    column_chunk = writing.column_chunk
    monkeypatch.setattr(writing, "column_chunk", without_last_value)
    with pytest.raises(UnsupportedEncodingError):
        host().read_rows(write().path, ["many", "constant"], np.int32)


def test_damaged_file_is_named(write):
    file = write()
    file.path.write_bytes(PARQUET_MAGIC + bytes(100) + file.path.read_bytes()[104:])
    with pytest.raises(DataError, match="part is damaged"):
        take(file)
    with pytest.raises(DataError, match="part is damaged"):
        list(read_rows(file, list(CELLS)))
