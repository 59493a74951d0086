"""Other readers get the same lists and strings from clickmill's writer as from pyarrow's."""

import io

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill.backends import host
from clickmill.backends.cpu.counting import bit_packing
from clickmill.backends.cpu.parquet import lists, strings
from clickmill.backends.steps import OutputColumn
from clickmill.storage.arrow import column_file


def assert_read_as(file, name, expected, tmp_path):
    path = tmp_path / "joined.parquet"
    path.write_bytes(b"".join(host().join_columns([file], [0], {"key": "value"})))
    assert pq.read_metadata(path).metadata == {b"key": b"value"}
    assert pq.read_table(path).to_pydict() == {name: expected}
    assert pl.read_parquet(path)[name].to_list() == expected
    assert [cell for (cell,) in duckdb.read_parquet(str(path)).fetchall()] == expected


@pytest.mark.parametrize(("row_count", "longest"), [(1, 0), (70, 0), (1, 200), (300, 1), (300, 90)])
def test_lists(row_count, longest, monkeypatch, tmp_path):
    monkeypatch.setattr(lists, "PAGE_ENTRIES", 50)
    random = np.random.default_rng(0)
    lengths = random.integers(longest + 1, size=row_count, dtype=np.int32)
    ids = random.integers(1, 400, 1000, np.int32)
    indices = random.integers(len(ids), size=lengths.sum(), dtype=np.uint32)
    codes = bit_packing.pack(indices, np.arange(len(ids), dtype=np.uint32), 10)
    file = host().list_file(OutputColumn("é", "é", ids), codes, lengths)
    expected = [each.tolist() for each in np.split(ids[indices], np.cumsum(lengths)[:-1])]
    assert_read_as(file, "é", expected, tmp_path)


@pytest.mark.parametrize("null_share", [0, 0.3, 1])
@pytest.mark.parametrize("prefix", ["", "a long prefix"])
def test_strings(prefix, null_share, monkeypatch, tmp_path):
    monkeypatch.setattr(strings, "PAGE_BYTES", 200)
    random = np.random.default_rng(0)
    texts = [prefix + "".join(random.choice(list("ab日"), random.integers(12))) for _ in range(300)]
    expected = [None if random.random() < null_share else text for text in texts]
    file = column_file("id", pa.array(["skipped", *expected])[1:])
    assert_read_as(file, "id", expected, tmp_path)

    present = [text for text in expected if text is not None]
    statistics = pq.read_metadata(io.BytesIO(file)).row_group(0).column(0).statistics
    assert statistics.null_count == len(expected) - len(present)
    assert (statistics.min, statistics.max) == (
        min(present, default=None),
        max(present, default=None),
    )


def test_ids_that_resemble_each_other_are_still_compressed_well():
    table = pa.table({"id": [f"request-2026-03-01-{number:08}" for number in range(20_000)]})
    theirs = io.BytesIO()
    pq.write_table(table, theirs, use_dictionary=False, compression="zstd")
    assert len(column_file("id", table["id"].chunk(0))) < 1.3 * theirs.tell()
