"""Each kernel against a plain NumPy or Python twin."""

import io
import re

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from clickmill.backends import backend
from clickmill.backends.cpu import bits
from clickmill.errors import DataError
from clickmill.schema import Block, Counts
from clickmill.sources.text import parse_text
from tests.support.rows import as_text, make_rows

cpu = backend()


def plain_rows(text):
    """The rows as keys, with None for missing, or the number of the first bad line."""
    rows = []
    for number, line in enumerate(text.split(b"\n"), 1):
        cells = line.removesuffix(b"\r").split(b"\t")
        if cells == [b""]:
            continue
        integers, hashes = cells[1:14], cells[14:]
        if (
            len(cells) != 40
            or cells[0] not in (b"0", b"1")
            or not all(re.fullmatch(rb"(-?[0-9]+)?", c) and len(c) <= 11 for c in integers)
            or not all(-(2**31) <= int(c or 0) < 2**31 for c in integers)
            or not all(re.fullmatch(rb"([0-9a-fA-F]{8})?", c) for c in hashes)
        ):
            return number
        keys = [int(c) + 2**31 if c else None for c in integers]
        rows.append([int(cells[0]), *keys, *(int(c, 16) if c else None for c in hashes)])
    return rows


def kernel_rows(text, block_rows=97):
    rows = []
    try:
        for block in parse_text(io.BytesIO(text), Block.empty(block_rows, labelled=True), str):
            cells = np.where(block.missing, None, block.keys.astype(object))
            rows += np.vstack([block.labels.astype(object), cells]).T.tolist()
    except DataError as error:
        return int(re.match(r"\d+", str(error))[0])
    return rows


@pytest.mark.parametrize("block_rows", [1, 97, 10_000])
def test_parser_equals_a_plain_reader(block_rows):
    text = as_text(make_rows(3000))
    expected = plain_rows(text)
    assert len(expected) == 3000
    assert kernel_rows(text, block_rows) == expected


def test_parser_judges_every_byte_in_every_place_like_a_plain_reader():
    cells = [
        b"1",
        b"1234567",
        b"-123",
        b"1234567890",
        *[b""] * 10,
        b"09afAF5c",
        *[b""] * 24,
        b"0" * 8,
    ]
    line = b"\t".join(cells)
    assert len(plain_rows(line)) == 1
    for place in (at for at, byte in enumerate(line) if byte != ord("\t")):
        for byte in range(256):
            text = line[:place] + bytes([byte]) + line[place + 1 :]
            assert kernel_rows(text, 2) == plain_rows(text), text


def test_parser_finds_the_same_first_bad_line_in_damaged_text():
    random, clean = np.random.default_rng(1), as_text(make_rows(400))
    pieces = [
        b"",
        b"\t",
        b"\n",
        b"\r",
        b"\r\n",
        b"-",
        b"0",
        b"9" * 9,
        b"g",
        b"\0",
        b"\xff",
        b"\t" * 90,
    ]
    refused = 0
    for _ in range(200):
        text = clean
        for at in random.integers(0, len(clean), random.integers(1, 3)):
            text = (
                text[:at] + pieces[random.integers(len(pieces))] + text[at + random.integers(3) :]
            )
        expected = plain_rows(text)
        refused += isinstance(expected, int)
        assert kernel_rows(text) == expected
    assert 100 < refused < 200


def test_two_short_lines_are_not_taken_for_one_row():
    line = as_text(make_rows(1))
    assert kernel_rows(line + line.replace(b"\t", b"\n", 1) + line) == 2


@pytest.mark.parametrize("width", range(1, 33))
def test_packing_equals_numpy_and_round_trips(width):
    random = np.random.default_rng(width)
    table = random.integers(0, 2**width, 50, np.uint32)
    for size in 1, 7, 8, 9, 1003:
        places = random.integers(0, 50, size, np.uint32)
        codes = bits.pack(places, table, width)
        each_bit = (table[places][:, None] >> np.arange(width, dtype=np.uint32)) & 1
        expected = np.packbits(each_bit.astype(np.uint8), bitorder="little").tobytes()
        assert codes.packed.tobytes() == expected.ljust(len(codes.packed), b"\0")
        assert bits.unpack(codes).tolist() == table[places].tolist()


@pytest.mark.parametrize(("distinct", "step"), [(1, 1), (300, 1), (2**32, 1), (2**16, 2**16)])
@pytest.mark.parametrize("missing_share", [0, 0.3, 1])
def test_counting_equals_numpy(distinct, step, missing_share):
    random, size = np.random.default_rng(distinct), 170_001
    keys = random.integers(0, distinct, size, np.uint32) * np.uint32(step)
    keys[-1] = 2**32 - 1
    missing, labels = random.random(size) < missing_share, random.integers(0, 2, size, np.uint8)
    column = cpu.code_column(keys, missing, labels)
    values, places, rows = np.unique(keys[~missing], return_inverse=True, return_counts=True)
    np.testing.assert_array_equal(column.counts.keys, values)
    np.testing.assert_array_equal(column.counts.rows, rows)
    np.testing.assert_array_equal(column.counts.clicks, np.bincount(places, labels[~missing]))
    codes = bits.unpack(column.codes)
    np.testing.assert_array_equal(codes[~missing], places)
    assert (codes[missing] == len(values)).all()


def test_merging_keeps_counts_beyond_32_bits():
    def run(keys, rows):
        return Counts(np.array(keys, np.uint32), np.array(rows), np.array(rows) // 2)

    merged = cpu.merge_counts([run([0, 2**32 - 1], [2**32, 4]), run([0, 5], [2**32, 2])])
    assert merged.keys.tolist() == [0, 5, 2**32 - 1]
    assert merged.rows.tolist() == [2**33, 2, 4]
    assert merged.clicks.tolist() == [2**32, 1, 2]


@pytest.mark.parametrize("size", [1, 9, 131_072, 300_001])
def test_parquet_is_read_back_equal_by_three_readers(size, tmp_path):
    random, columns, expected = np.random.default_rng(size), {}, {}
    for distinct in 1, 2, 200, 5000, 10**9:
        for kind in np.int32, np.float32:
            keys = random.integers(0, distinct, size, np.uint32)
            coded = cpu.code_column(keys, np.zeros(size, bool), np.zeros(size, np.uint8))
            name = f"{kind.__name__}_{distinct}"
            # Halving gives some keys the same value, as rare categories have.
            columns[name] = (coded.counts.keys.astype(np.int64) // 2 - 50).astype(kind), coded.codes
            expected[name] = (keys.astype(np.int64) // 2 - 50).astype(kind)
    path = tmp_path / "part.parquet"
    path.write_bytes(b"".join(cpu.encode_parquet(columns, {"key": "value"})))
    by_duckdb = duckdb.execute("from read_parquet(?)", [str(path)]).fetchnumpy()
    for table in pq.read_table(path), pl.read_parquet(path), by_duckdb:
        for name, values in expected.items():
            np.testing.assert_array_equal(np.asarray(table[name]), values, strict=True)
    metadata = pq.read_metadata(path)
    assert metadata.metadata[b"key"] == b"value"
    for index, values in enumerate(expected.values()):
        found = metadata.row_group(0).column(index).statistics
        assert (found.min, found.max, found.null_count) == (values.min(), values.max(), 0)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("size", "columns", "k"), [(1, 1, 1), (33, 8, 3), (1000, 13, 9), (64, 17, 4)]
)
def test_kmeans_kernels_equal_numpy(dtype, order, size, columns, k):
    random = np.random.default_rng(size)
    rows = random.normal(5, 2, (size, columns)).astype(dtype, order=order)
    exact, tiles = rows.astype(np.float64), cpu.tile(rows.T)
    np.testing.assert_array_equal(tiles.take(np.arange(size)), rows)
    profile = [exact.min(0), exact.max(0), exact.mean(0), exact.var(0) * size]
    np.testing.assert_allclose(cpu.profile(tiles), profile, rtol=1e-12)

    grid = np.stack([np.full(columns, 4.0), np.full(columns, 2.0**40)])
    steps = np.column_stack([np.rint((exact - 4) * 2**40), np.ones(size)]).astype(np.int64)
    labels = np.full(tiles.values[:, 0].size, -1, np.int32)
    sums = np.zeros((k, columns + 1), np.int64)
    for _ in range(3):
        centres = random.normal(5, 1, (k, columns)).astype(dtype)
        distances = ((exact[:, None] - centres) ** 2).sum(axis=2)
        closest = distances.argmin(axis=1)
        cpu.assign(tiles, centres, labels, sums, grid)
        np.testing.assert_array_equal(labels[:size], closest)
        np.testing.assert_array_equal(sums, [steps[closest == c].sum(axis=0) for c in range(k)])
        found, squares = cpu.nearest(tiles, centres)
        np.testing.assert_array_equal(found, closest)
        np.testing.assert_allclose(squares, distances.min(axis=1), rtol=1e-5)
