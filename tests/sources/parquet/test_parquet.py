"""Any standard Parquet encoding gives the same rows, and unclear or oversized data is refused."""

import io
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clickmill import DataError, Transform
from clickmill.backends.cpu.parquet import prefixes
from clickmill.backends.steps import RowGroups
from clickmill.criteo import CRITEO
from clickmill.sources.parquet import files, long_cells
from tests.support import oracle
from tests.support.oracle import CATEGORICAL
from tests.support.reading import keys_of, read, splits_of
from tests.support.rows import make_rows, write, write_parquet

ROWS = make_rows(200)
# C2 is mostly null, so it takes few bytes for each row.
ROWS = ROWS.assign(C2=ROWS["C2"].mask(ROWS.index >= 20))
TABLE, KEYS = pa.Table.from_pandas(ROWS, preserve_index=False), keys_of(ROWS)
HASHES = ROWS.assign(
    **{name: ROWS[name].map(lambda cell: int(cell, 16), "ignore") for name in CATEGORICAL}
).astype("Int64")


def with_column(name, cells, table=TABLE):
    return table.set_column(table.column_names.index(name), name, cells)


def encoded(strings, numbers="PLAIN"):
    kinds = dict.fromkeys(ROWS, numbers) | dict.fromkeys(CATEGORICAL, strings)
    return {"use_dictionary": False, "column_encoding": kinds}


@pytest.mark.parametrize(
    "options",
    [
        encoded("DELTA_BYTE_ARRAY", "DELTA_BINARY_PACKED"),
        encoded("DELTA_LENGTH_BYTE_ARRAY", "BYTE_STREAM_SPLIT") | {"data_page_version": "2.0"},
        *({"compression": codec} for codec in ("brotli", "gzip", "lz4", "zstd")),
    ],
)
def test_standard_encodings_and_codecs_are_read(tmp_path, options):
    assert read(write_parquet(tmp_path / "day", TABLE, row_group_size=150, **options)) == KEYS


@pytest.mark.parametrize("kind", [pa.string(), pa.decimal128(38, 18), pa.decimal128(19, 0)])
def test_numbers_may_be_text_or_decimals(tmp_path, kind):
    schema = pa.schema([(n, pa.string() if n in CATEGORICAL else kind) for n in ROWS])
    assert read(write_parquet(tmp_path / "day", TABLE.cast(schema))) == KEYS


@pytest.mark.parametrize("cell", [Decimal("7.000000000000000001"), "0.5", "ad98e872"])
def test_text_or_decimal_that_is_no_whole_number_is_a_bad_cell(tmp_path, cell):
    cells = pa.array([None] * 199 + [cell])
    with pytest.raises(DataError, match=f'row 200, column I4: "{cell}" is not a 32-bit integer'):
        read(write_parquet(tmp_path / "day", with_column("I4", cells)))


@pytest.mark.parametrize(
    "empty",
    [
        *(pa.nulls(200, kind) for kind in (pa.null(), pa.bool_(), pa.string(), pa.int32())),
        *(pa.nulls(200, kind) for kind in (pa.timestamp("s"), pa.list_(pa.int8()))),
        pa.array(np.full(200, np.nan, np.float32)),
    ],
    ids=lambda cells: str(cells.type),
)
def test_column_without_values_in_one_part_may_have_any_type(tmp_path, empty):
    write_parquet(tmp_path / "logs/part-0", with_column("C22", empty, with_column("I12", empty)))
    write_parquet(tmp_path / "logs/part-1", TABLE)
    assert read(tmp_path / "logs") == keys_of(ROWS.assign(I12=pd.NA, C22=pd.NA)) + KEYS


@pytest.mark.parametrize("pattern", ["_c{}", "{}", "column{:02}"])
def test_numbered_columns_go_by_their_numbers(tmp_path, pattern):
    for rows in ROWS, ROWS.drop(columns="label"):
        numbered = rows.set_axis([pattern.format(n) for n in range(rows.shape[1])], axis=1)
        numbered[sorted(numbered)].to_parquet(tmp_path / "day", index=True)
        assert read(tmp_path / "day") == keys_of(rows)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (HASHES.drop(columns="C26"), "may have labels and lack a column"),
        (ROWS.reset_index(), "has 41 numbered columns from _c0 to _c40"),
    ],
)
def test_numbered_columns_that_are_ambiguous_are_refused(tmp_path, rows, message):
    rows.set_axis([f"_c{n}" for n in range(rows.shape[1])], axis=1).to_parquet(tmp_path / "day")
    with pytest.raises(DataError, match=message):
        read(tmp_path / "day")


@pytest.mark.parametrize("index", [None, "request"])
def test_index_is_not_suspected_of_being_the_label(tmp_path, index):
    rows = ROWS.drop(columns="label").rename_axis(index)
    dd.from_pandas(rows, npartitions=2).to_parquet(tmp_path / "logs")
    assert read(tmp_path / "logs") == keys_of(rows)


def test_index_that_is_a_column_is_read(tmp_path):
    ROWS.set_index(["label", "C1"]).to_parquet(tmp_path / "day")
    assert read(tmp_path / "day") == KEYS


IDS = oracle.prepared(ROWS, min_count=1)[CATEGORICAL]
WITH_IDS = {
    "all columns": ROWS.assign(**IDS),
    "one row": ROWS.assign(**IDS)[:1],
    "only zeros": ROWS.assign(**IDS * 0)[:1],
    "floats": ROWS.assign(**IDS.astype(float)),
    "pandas categories": ROWS.assign(**IDS.astype("category")),
    "a large modulus": HASHES.assign(**HASHES[CATEGORICAL] % 40_000_000)[:2],
    "one column among strings": ROWS.assign(C9=IDS["C9"]),
    "codes of pandas": ROWS.assign(C2=ROWS["C2"].factorize()[0]),
    "one column among integers": HASHES.assign(C9=IDS["C9"]),
}


@pytest.mark.parametrize("case", WITH_IDS)
def test_small_integers_are_not_taken_for_hashes(tmp_path, case):
    WITH_IDS[case].to_parquet(tmp_path / "day")
    with pytest.raises(DataError, match=r"day, column C\d+: it seems to be prepared already"):
        splits_of(tmp_path / "day")


def test_hashes_that_a_tool_took_for_decimal_numbers_are_refused(tmp_path):
    text = ROWS.assign(C22=["00403409"] + [None] * 199).to_csv(index=False)
    pd.read_csv(io.StringIO(text)).to_parquet(tmp_path / "day")
    with pytest.raises(DataError, match="column C22: it holds numbers of at most eight digits"):
        read(tmp_path / "day")
    ROWS.assign(C9=HASHES["C9"]).to_parquet(tmp_path / "day")
    assert read(tmp_path / "day") == KEYS


def test_integer_hashes_are_read_when_few_sorted_or_filled_with_zeros(tmp_path):
    small_first = HASHES.take(np.arange(5001) % 200).assign(C1=[*range(5000), 2**31])
    for rows in HASHES[:1], HASHES.assign(C3=0), small_first:
        rows.to_parquet(tmp_path / "day")
        assert [row[14:] for row in read(tmp_path / "day")] == (
            rows[CATEGORICAL].fillna(-1).to_numpy().tolist()
        )


def repeating(cell, rows):
    """Returns a table whose C1 has `cell`, stored only once, in every row but the first."""
    cells = pa.DictionaryArray.from_arrays([0] + [1] * (rows - 1), ["0000000a", cell])
    return with_column("C1", cells, TABLE.take([0] * rows))


def decoded_bytes(action):
    """Returns the most memory that pyarrow's Python API held at once during the action."""
    default = pa.default_memory_pool()
    POOLS.append(pa.proxy_memory_pool(default))
    pa.set_memory_pool(POOLS[-1])
    try:
        action()
    finally:
        pa.set_memory_pool(default)
    return POOLS[-1].max_memory()


POOLS = []
"""This list keeps the memory pools alive, because a pool must outlive its allocations."""


@pytest.mark.parametrize(
    "options", [{}, encoded("DELTA_BYTE_ARRAY")], ids=["dictionary", "shared prefix"]
)
def test_long_cell_is_refused_before_it_is_repeated(tmp_path, monkeypatch, options):
    monkeypatch.setattr(long_cells, "MAX_BATCH_BYTES", 1 << 20)
    table = repeating("a" * 70_000, 300)
    if options:
        table = with_column("C1", table["C1"].cast(pa.string()), table)
    path = write_parquet(tmp_path / "day", table, store_schema=False, **options)

    def refused():
        with pytest.raises(DataError, match="day, column C1: a cell is over 64 KB long"):
            read(path, bad_rows="skip")

    assert 0 < decoded_bytes(refused) < 10_000_000  # All of the cells take 21 MB.


@pytest.mark.parametrize("is_measured_in_place", [True, False])
def test_shared_prefix_is_measured_although_the_footer_shows_only_hashes(
    tmp_path, monkeypatch, is_measured_in_place
):
    monkeypatch.setattr(long_cells, "MAX_BATCH_BYTES", 1 << 20)
    if not is_measured_in_place:
        monkeypatch.setattr(prefixes, "MAX_HEADER_BYTES", 1)
    cells = ["0000000a", *["a" * 70_000] * 300, *["ffffffff"] * 6000]
    path = tmp_path / "day"
    write_parquet(path, pa.table({"C1": cells}), **encoded("DELTA_BYTE_ARRAY"))
    stored = RowGroups(path, pq.read_metadata(path), range(1), {13: "C1"})

    def refused():
        with pytest.raises(DataError, match="day, column C1: a cell is over 64 KB long"):
            long_cells.safe_batch_rows(stored, len(cells), CRITEO)

    assert decoded_bytes(refused) < 10_000_000  # All of the cells take 21 MB.


@pytest.mark.parametrize("version", ["1.0", "2.0"])
@pytest.mark.parametrize("codec", ["none", "snappy", "gzip", "lz4", "zstd", "brotli"])
def test_longest_shared_prefix_is_found_in_any_page(tmp_path, version, codec):
    random, path = np.random.default_rng(0), tmp_path / "day"
    cells = ["a" * length for length in random.integers(0, 300, 1000)]
    cells[700:702] = "a" * 999, "a" * 777 + "b"
    with_nulls = [None] * 400 + [cell if len(cell) > 50 else None for cell in cells[400:]]
    schema = pa.schema([pa.field("C1", pa.string(), False), pa.field("C2", pa.string())])
    options = {"data_page_version": version, "compression": codec, "max_rows_per_page": 333}
    table = pa.table([cells, with_nulls], schema=schema)
    write_parquet(path, table, **options, **encoded("DELTA_BYTE_ARRAY"))
    group = pq.read_metadata(path).row_group(0)
    with path.open("rb") as file:
        assert prefixes.longest_prefix(file, group.column(0), is_optional=False) == 777
        assert prefixes.longest_prefix(file, group.column(1), is_optional=True) == 777


def test_bad_cells_below_the_limit_are_skipped_a_few_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(long_cells, "MAX_BATCH_BYTES", 1 << 20)
    path = write_parquet(tmp_path / "day", repeating("z" * 60_000, 300), store_schema=False)
    rows = []
    assert 60_000 < decoded_bytes(lambda: rows.extend(read(path, bad_rows="skip"))) < 15_000_000
    assert rows == keys_of(ROWS[:1].assign(C1="0000000a"))


def test_long_cells_that_are_stored_one_by_one_are_refused(tmp_path, monkeypatch):
    table = with_column("C1", pa.array(["a" * 70_000] * 3), TABLE[:3])
    path = write_parquet(tmp_path / "day", table, use_dictionary=False)
    with pytest.raises(DataError, match="column C1: a cell is over 64 KB long"):
        read(path, bad_rows="skip")
    monkeypatch.setattr(long_cells, "MAX_EXCESS_BYTES", 200_000)
    with pytest.raises(DataError, match="column C1: its cells take over"):
        read(path)


def test_long_cell_of_an_ignored_column_does_no_harm(tmp_path):
    table = TABLE.append_column("page", pa.array(["a" * 70_000] + [None] * 199))
    assert read(write_parquet(tmp_path / "day", table)) == KEYS


def test_too_many_columns_and_too_large_a_footer_are_refused(tmp_path, monkeypatch):
    schema = pa.schema([(f"extra{n}x", pa.int8()) for n in range(10_001)])
    pq.write_metadata(schema, tmp_path / "wide")
    with pytest.raises(DataError, match="has 10,001 columns, and the limit is 10,000"):
        read(tmp_path / "wide")
    monkeypatch.setattr(files, "MAX_FOOTER_LIST", 39)
    with pytest.raises(DataError, match="far past the limits of 10,000 columns"):
        read(write_parquet(tmp_path / "long", TABLE))
    with write(tmp_path / "day", b"PAR1").open("r+b") as file:
        file.seek(files.MAX_FOOTER_BYTES + 5)
        file.write((files.MAX_FOOTER_BYTES + 1).to_bytes(4, "little") + b"PAR1")
    with pytest.raises(DataError, match="has a footer of more than 64 MB"):
        read(tmp_path / "day")


def test_footer_is_parsed_once_for_all_splits_of_a_file(tmp_path):
    path = write_parquet(tmp_path / "day", TABLE, row_group_size=20)
    before = files._cached_footer.cache_info().misses
    assert read(path, 20) == KEYS
    assert files._cached_footer.cache_info().misses == before + 1


@pytest.mark.slow
def test_transform_refuses_a_table_of_small_integers(mill, tmp_path):
    transform = Transform.load(mill.prepare(write_parquet(tmp_path / "day", TABLE)).transform)
    assert transform.apply(pa.Table.from_pandas(HASHES)).equals(transform.apply(TABLE))
    with pytest.raises(DataError, match="The table, column C1: it seems to be prepared already"):
        transform.apply(pa.Table.from_pandas(WITH_IDS["all columns"]))
