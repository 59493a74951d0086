"""The Parquet decoder agrees with pyarrow on the files of three writers and on damaged files."""

import random

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest

from clickmill import DataError
from clickmill.backends.cpu import encode_column
from clickmill.backends.cpu.parquet.cells import take_values
from clickmill.backends.cpu.parquet.snappy import COPY_BYTES, decompress_streams
from clickmill.backends.steps import UnsupportedEncodingError
from clickmill.sources.parquet import columns
from clickmill.sources.readers import parquet
from tests.support.fuzzing import SEEDS
from tests.support.oracle import CATEGORICAL
from tests.support.reading import keys_of, read, read_counted
from tests.support.rows import as_table, make_rows, write, write_parquet

ROWS = make_rows(3000)
ROWS = ROWS.assign(I3=ROWS["I3"].mask(ROWS.index >= 0), C3=ROWS["C3"].mask(ROWS.index < 2000), I4=7)
TABLE, KEYS = as_table(ROWS), keys_of(ROWS)
SMALL_PAGES = {"data_page_size": 100, "write_batch_size": 150, "dictionary_pagesize_limit": 900}


def with_integer_hashes(path):
    hashes = {name: ROWS[name].map(lambda cell: int(cell, 16), "ignore") for name in CATEGORICAL}
    kinds = dict.fromkeys(ROWS, "Int32") | dict.fromkeys(CATEGORICAL, "UInt32")
    write_parquet(path, pa.Table.from_pandas(ROWS.assign(**hashes).astype(kinds)))


WRITERS = {
    "pyarrow": lambda path: write_parquet(path, TABLE),
    "small pages": lambda path: write_parquet(path, TABLE, write_page_checksum=True, **SMALL_PAGES),
    "version 1": lambda path: write_parquet(path, TABLE, data_page_version="1.0", **SMALL_PAGES),
    "version 2": lambda path: write_parquet(path, TABLE, data_page_version="2.0", **SMALL_PAGES),
    "plain": lambda path: write_parquet(path, TABLE, use_dictionary=False, compression="none"),
    "row groups": lambda path: write_parquet(path, TABLE, row_group_size=333, compression="zstd"),
    "integer hashes": with_integer_hashes,
    "Polars": lambda path: pl.from_arrow(TABLE).write_parquet(path),
    "DuckDB": lambda path: duckdb.from_arrow(TABLE).write_parquet(str(path)),
}


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("part_rows", [700, 10_000])
def test_ordinary_files_are_decoded_without_pyarrows_arrays(
    tmp_path, monkeypatch, writer, part_rows
):
    WRITERS[writer](tmp_path / "day")
    monkeypatch.delattr(columns, "fill_rows")
    monkeypatch.setattr("clickmill.sources.parquet.fast_path.MIN_GROUP_ROWS", 1)
    assert read(tmp_path / "day", part_rows) == KEYS
    assert read_counted(tmp_path / "day", part_rows) == KEYS


@pytest.mark.parametrize(
    "options",
    [
        {"use_dictionary": False, "column_encoding": {"label": "DELTA_BINARY_PACKED"}},
        {"compression": "gzip"},
    ],
)
def test_other_files_are_left_to_pyarrow(tmp_path, options):
    assert read(write_parquet(tmp_path / "day", TABLE, **options)) == KEYS


def test_pyarrow_takes_over_at_the_part_with_an_odd_cell(tmp_path):
    odd = ROWS.assign(C9=ROWS["C9"].mask(ROWS.index == 2900, "0xAB"))
    path = write_parquet(tmp_path / "day", as_table(odd), use_dictionary=False, **SMALL_PAGES)
    assert read(path, 2000) == read_counted(path, 2000) == keys_of(odd)


def test_unused_and_repeated_dictionary_entries_are_not_counted(tmp_path, monkeypatch):
    dictionary = pa.array(["0000000a", "ffffffff", "0000000A", "00000000"])
    indices = pa.array([0, 2, None, 3] * 750, pa.int32())
    name = TABLE.column_names[-1]
    table = TABLE.drop(name).append_column(
        name, pa.DictionaryArray.from_arrays(indices, dictionary)
    )
    path = write_parquet(tmp_path / "day", table, store_schema=False)
    monkeypatch.delattr(columns, "fill_rows")
    assert [row[-1] for row in read_counted(path)] == [10, 10, -1, 0] * 750


@pytest.mark.parametrize("seed", SEEDS)
def test_damaged_pages_are_read_as_pyarrow_reads_them(tmp_path, monkeypatch, seed):
    def outcome(path):
        try:
            return (read_counted if seed % 2 == 0 else read)(path)
        except DataError as error:
            return str(error)

    chance, changed = random.Random(seed), 0
    options = {"compression": chance.choice(["none", "none", "snappy"]), **SMALL_PAGES}
    originals = [
        write_parquet(tmp_path / "whole", TABLE[:400], data_page_version=v, **options).read_bytes()
        for v in ("1.0", "2.0")
    ]
    for original in originals * 40:
        content = bytearray(original)
        pages_end = len(content) - int.from_bytes(content[-8:-4], "little") - 8
        content[chance.randrange(4, pages_end)] = chance.choice([0, 255, chance.randrange(256)])
        found = outcome(write(tmp_path / "day", content))
        with monkeypatch.context() as patch:
            patch.setattr(parquet, "can_use_fast_path", lambda *_: False)
            assert found == outcome(tmp_path / "day")
        changed += found != KEYS[:400]
    assert changed > 20


def test_dictionary_size_beyond_64_bits_is_left_to_pyarrow():
    buffers, _ = encode_column(np.arange(3, dtype=np.int32), None, "int32")
    chunk, rows = b"".join(buffers), np.array([0, 2])

    def take(data):
        return take_values(np.frombuffer(data + bytes(COPY_BYTES), np.uint8), 3, np.int32, rows)

    assert take(chunk).tolist() == [0, 2]
    # This replaces byte 3, which holds the size.
    damaged = chunk[:3] + b"\xfe" + b"\xff" * 8 + b"\x7f" + chunk[4:]
    with pytest.raises(UnsupportedEncodingError):
        take(damaged)


def decompress_snappy(stream, size):
    """Returns what the kernel makes of a stream, or None if it refuses it."""
    source = np.frombuffer(stream + bytes(COPY_BYTES), np.uint8)
    target = np.zeros(size + COPY_BYTES, np.uint8)
    is_valid = decompress_streams(source, np.array([[0, len(stream), 0, size]]), target)
    return target[:size].tobytes() if is_valid else None


@pytest.mark.parametrize("seed", SEEDS)
def test_snappy_streams_are_read_and_refused_as_pyarrow_does(seed):
    chance, refused = random.Random(seed), 0
    for _ in range(300):
        words = [chance.randbytes(chance.choice([1, 3, 8, 17, 70, 300])) for _ in range(6)]
        content = b"".join(chance.choice(words) * chance.choice([1, 1, 9]) for _ in range(12))
        stream = bytearray(pa.compress(content, "snappy", asbytes=True))
        assert decompress_snappy(bytes(stream), len(content)) == content
        assert decompress_snappy(bytes(stream), len(content) + 1) is None
        assert decompress_snappy(bytes(stream[:-1]), len(content)) is None
        stream[chance.randrange(2, len(stream))] = chance.randrange(256)
        try:
            expected = pa.decompress(stream, len(content), "snappy", asbytes=True)
        except OSError:
            expected, refused = None, refused + 1
        assert decompress_snappy(bytes(stream), len(content)) == expected
    assert refused > 10


def test_snappy_copy_with_a_four_byte_distance():
    assert decompress_snappy(b"\x08\x08abc\x13\x03\0\0\0", 8) == b"abcabcab"
