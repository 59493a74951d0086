"""Each CPU kernel gives the same result as a plain NumPy or Python calculation."""

import math

import duckdb
import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from clickmill.arrays import Counts
from clickmill.backends import host
from clickmill.backends.cpu.counting import bit_packing, columns
from clickmill.backends.cpu.counting.hash_table import index_column
from clickmill.backends.steps import OutputColumn
from clickmill.schema import Schema
from clickmill.transform.look_up import LookUp

cpu = host()


def count_column(keys, missing, labels):
    return columns.count_column(index_column(keys, missing), columns.Labels(labels))


@pytest.mark.parametrize("width", range(1, 33))
def test_packing_equals_numpy_and_round_trips(width):
    random = np.random.default_rng(width)
    table = random.integers(0, 2**width, 50, np.uint32)
    for size in 1, 7, 8, 9, 1003:
        places = random.integers(0, 50, size, np.uint32)
        codes = bit_packing.pack(places, table, width)
        each_bit = (table[places][:, None] >> np.arange(width, dtype=np.uint32)) & 1
        expected = np.packbits(each_bit.astype(np.uint8), bitorder="little").tobytes()
        assert codes.packed.tobytes() == expected.ljust(len(codes.packed), b"\0")
        assert bit_packing.unpack_codes(codes).tolist() == table[places].tolist()


@pytest.mark.parametrize(("distinct", "step"), [(1, 1), (300, 1), (2**32, 1), (2**16, 2**16)])
@pytest.mark.parametrize("missing_share", [0, 0.3, 1])
def test_counting_equals_numpy(distinct, step, missing_share):
    random, size = np.random.default_rng(distinct), 170_001
    keys = random.integers(0, distinct, size, np.uint32) * np.uint32(step)
    keys[-1] = 2**32 - 1
    missing, labels = random.random(size) < missing_share, random.integers(0, 2, size, np.uint8)
    counts, packed = count_column(keys, missing, labels)
    values, places, rows = np.unique(keys[~missing], return_inverse=True, return_counts=True)
    np.testing.assert_array_equal(counts.keys, values)
    np.testing.assert_array_equal(counts.rows, rows)
    np.testing.assert_array_equal(counts.clicks, np.bincount(places, labels[~missing]))
    codes = bit_packing.unpack_codes(packed)
    np.testing.assert_array_equal(codes[~missing], places)
    assert (codes[missing] == len(values)).all()
    seen, firsts = np.unique(codes, return_index=True)
    expected = np.full(len(values) + 1, size)
    expected[seen] = firsts
    np.testing.assert_array_equal(bit_packing.first_rows(packed, len(expected)), expected)


def test_merging_keeps_counts_beyond_32_bits():
    def run(keys, rows):
        return Counts(np.array(keys, np.uint32), np.array(rows), np.array(rows) // 2)

    merged = cpu.merge_counts([run([0, 2**32 - 1], [2**32, 4]), run([0, 5], [2**32, 2])])
    assert merged.keys.tolist() == [0, 5, 2**32 - 1]
    assert merged.rows.tolist() == [2**33, 2, 4]
    assert merged.clicks.tolist() == [2**32, 1, 2]


@pytest.mark.parametrize("size", [1, 9, 131_072, 300_001])
def test_parquet_is_read_back_equal_by_three_readers(size, tmp_path):
    random, codes, outputs, expected = np.random.default_rng(size), [], [], {}
    for distinct in 1, 2, 200, 5000, 10**9:
        for kind in np.int32, np.float32:
            keys = random.integers(0, distinct, size, np.uint32)
            counts, packed = count_column(keys, np.zeros(size, bool), np.zeros(size, "u1"))
            name = f"{kind.__name__}_{distinct}"
            # Halving gives some keys the same value, as rare categories have.
            values = (counts.keys.astype(np.int64) // 2 - 50).astype(kind)
            codes.append(packed)
            outputs.append(OutputColumn(name, name, values))
            expected[name] = (keys.astype(np.int64) // 2 - 50).astype(kind)
    path = tmp_path / "part.parquet"
    schema = Schema("label", tuple(expected)[:1], tuple(expected)[1:])
    path.write_bytes(b"".join(cpu.write_parquet(codes, schema, outputs, {"key": "value"})))
    by_duckdb = duckdb.execute("from read_parquet(?)", [str(path)]).fetchnumpy()
    for table in pq.read_table(path), pl.read_parquet(path), by_duckdb:
        for name, values in expected.items():
            np.testing.assert_array_equal(np.asarray(table[name]), values, strict=True)
    metadata = pq.read_metadata(path)
    assert metadata.metadata[b"key"] == b"value"
    for index, values in enumerate(expected.values()):
        found = metadata.row_group(0).column(index).statistics
        assert (found.min, found.max, found.null_count) == (values.min(), values.max(), 0)


def test_skewed_codes_and_long_runs_are_compressed():
    def stored_bits_per_row(values):
        _, chunk = cpu.encode_column(values.astype(np.int32), None, "int32")
        return 8 * chunk.size / len(values)

    # The codes have 12 bits, and about 3 bits of entropy. The values' order is not their
    # frequency's.
    skewed = np.minimum(np.random.default_rng(0).zipf(1.8, 400_000), 4000) * 7919 % 4001
    assert stored_bits_per_row(skewed) < 5
    assert stored_bits_per_row(np.arange(400_000) // 2000) < 1


def test_parquet_footer_follows_the_format(tmp_path):
    _, codes = count_column(np.arange(2, dtype="u4"), np.zeros(2, bool), np.zeros(2, "u1"))
    outputs = [
        OutputColumn("zero", "key", np.array([-1.0, -0.0], np.float32)),
        OutputColumn("hash", "key", np.array([1, 2**32 - 1], np.uint32)),
    ]
    path, schema = tmp_path / "part.parquet", Schema("label", ("key",), ("unused",))
    path.write_bytes(b"".join(cpu.write_parquet([codes], schema, outputs, {"key": "value"})))
    assert pq.read_metadata(path).format_version == "1.0"
    assert math.copysign(1, pq.read_metadata(path).row_group(0).column(0).statistics.max) == 1
    # Field 5 of the statistics is the maximum, 6 the minimum, and 9 the number of NaNs.
    assert b"\x18\x04" + np.float32(-1).tobytes() + b"\x36\x00\x00" in path.read_bytes()
    query = "select converted_type, logical_type from parquet_schema(?) where name = 'hash'"
    [(converted, logical)] = duckdb.execute(query, [str(path)]).fetchall()
    assert (converted, logical[:7], logical[-11:]) == ("UINT_32", "IntType", "isSigned=0)")
    assert pl.read_parquet(path)["hash"].to_list() == [1, 2**32 - 1]


@pytest.mark.parametrize("size", [1, 2, 16, 17, 1000])
@pytest.mark.parametrize("span", [(0, 2**32), (0, 3000), (2**32 - 3000, 2**32)])
def test_look_up_equals_a_dict_in_full_and_empty_buckets(tmp_path, size, span):
    random = np.random.default_rng(size)
    known = np.sort(span[0] + random.choice(span[1] - span[0], size, replace=False))
    table = LookUp.create(tmp_path / "table.npy", size)
    table.keys[:], table.ids[:] = known, random.integers(2**31, size=size)
    table.fill_directory()
    asked = np.r_[known, known - 1, known + 1, 0, 2**31, 2**32 - 1].astype(np.uint32)
    ids = dict(zip(known.tolist(), table.ids.tolist(), strict=True))
    assert table.find_ids(asked, 7).tolist() == [ids.get(key, 7) for key in asked.tolist()]


@pytest.mark.parametrize("shape", [(0, 26), (1, 26), (50, 3)])
def test_taken_rows_equal_numpys_and_stay_within_the_matrix(shape):
    random = np.random.default_rng(0)
    matrix, rows = random.random((40, 17), np.float32), random.integers(40, size=shape[::-1]).T
    np.testing.assert_array_equal(cpu.take_rows(matrix, rows), matrix[rows], strict=True)
    for outside in -1, 40:
        with pytest.raises(IndexError):
            cpu.take_rows(matrix, np.append(rows, outside))
