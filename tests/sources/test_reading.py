"""Every file format gives the same rows, and every error names its exact position."""

import gzip
import zlib

import pandas as pd
import pyarrow as pa
import pytest

from clickmill import DataError
from clickmill.sources.reading import ReadSettings, SplitReader
from tests.support.oracle import CATEGORICAL
from tests.support.reading import keys_of, read, splits_of
from tests.support.rows import (
    as_table,
    as_text,
    make_rows,
    with_cell,
    write,
    write_hub,
    write_parquet,
)

ROWS = make_rows(600)


@pytest.mark.parametrize("part_rows", [1, 2, 7, 64, 599, 600, 10_000])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("final_newline", [True, False])
def test_text_gives_the_same_rows_at_any_part_size(tmp_path, part_rows, newline, final_newline):
    text = as_text(ROWS, newline)
    text = text if final_newline else text.removesuffix(newline.encode())
    assert read(write(tmp_path / "day_0", text), part_rows) == keys_of(ROWS)


def test_input_splits_cover_a_file_exactly_once(tmp_path):
    path = write(tmp_path / "day_0", as_text(ROWS))
    start = 0
    for split in splits_of(path, 50):
        reader = SplitReader(split, ReadSettings())
        list(reader.read())
        assert reader.stored.checksum == zlib.crc32(path.read_bytes()[start:][: reader.stored.size])
        start += reader.stored.size
    assert start == path.stat().st_size


@pytest.mark.parametrize("spare_core", [False, True])
def test_gzip_of_several_members_is_known_by_content(tmp_path, spare_core):
    text = as_text(ROWS) * 12
    path = write(
        tmp_path / "day_0.txt", gzip.compress(text[:1001], 1) + gzip.compress(text[1001:], 1)
    )
    assert read(path, 1000, spare_core=spare_core) == keys_of(ROWS) * 12


def test_rows_of_nothing_but_tabs_and_blank_lines(tmp_path):
    path = write(tmp_path / "day_0", (b"1" + b"\t" * 39 + b"\n\n") * 5000)
    assert read(path, 300) == [[1] + [-1] * 39] * 5000


def test_rows_without_labels(tmp_path):
    rows = ROWS.drop(columns="label")
    assert read(write(tmp_path / "test", as_text(rows)), 100) == keys_of(rows)
    assert read(write_hub(tmp_path / "hub", rows)) == keys_of(rows)


@pytest.mark.parametrize("part_rows", [13, 250, 10_000])
@pytest.mark.parametrize("options", [{}, {"row_group_size": 70}, {"use_dictionary": False}])
def test_hub_parquet_with_unequal_and_empty_parts(tmp_path, part_rows, options):
    folder = write_hub(tmp_path / "day=2015-02-15", ROWS, (3, 3, 400), **options)
    assert read(folder, part_rows) == keys_of(ROWS)


def test_parquet_columns_are_matched_by_name_whatever_their_order_and_type(tmp_path):
    first, second = as_table(ROWS[:300]), {"extra": pa.array(range(300))}
    for index, name in enumerate(reversed(ROWS.columns)):
        cells = [None if cell is pd.NA else cell for cell in ROWS[name][300:].tolist()]
        if name not in CATEGORICAL:
            second[name] = pa.array(cells, pa.int64()).cast(
                pa.float64() if index % 2 else pa.int64()
            )
        elif index % 2:
            second[name] = pa.array(cells, pa.large_string())
        else:
            hashes = pa.array([cell and int(cell, 16) for cell in cells], pa.uint32())
            second[name] = hashes.view(pa.int32()) if index % 4 else hashes
    write_parquet(tmp_path / "day/part-0", first)
    write_parquet(tmp_path / "day/part-1", pa.table(second))
    assert read(tmp_path / "day") == keys_of(ROWS)


@pytest.mark.parametrize(
    ("column", "cell", "problem"),
    [
        ("label", b"2", '"2" is not a label'),
        ("label", b"", '"" is not a label'),
        ("I1", b"1.5", '"1.5" is not a 32-bit integer'),
        ("I2", b"-", '"-" is not a 32-bit integer'),
        ("I13", b"2147483648", '"2147483648" is not a 32-bit integer'),
        ("I13", b"-2147483649", '"-2147483649" is not a 32-bit integer'),
        ("C1", b"zzzzzzzz", '"zzzzzzzz" is not a hex value'),
        ("C7", b"2.87E+05", '"2.87E+05" is not a hex value of eight digits.\nA spreadsheet'),
        ("C9", b"\x1b[31m\xff", '"\\x1b[31m'),
        ("C26", b"0xg", '"0xg" is not a hex value'),
        ("C26", b"123456789", '"123456789" is not a hex value'),
    ],
)
@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_bad_cell_is_located_by_file_line_and_column(tmp_path, column, cell, problem, pack):
    path = write(
        tmp_path / "day_3", pack(b"\n" + as_text(ROWS) + with_cell(ROWS, 555, column, cell))
    )
    with pytest.raises(DataError) as error:
        read(path, 100)
    assert f"{path}, line 1,156, column {column}: {problem}" in str(error.value)


def test_wrong_field_counts_cut_lines_and_endless_lines(tmp_path):
    text, full = as_text(ROWS), ROWS.fillna({"C26": "0000000a"})
    cases = {
        as_text(ROWS[:1].drop(columns="C26"))
        + text: "line 1, column C26: .* 39 tab-separated fields, not 40",
        with_cell(ROWS, 9, "C1", b"\t"): "line 9, column C26: .* 41 tab-separated fields",
        as_text(full)[:-4]: "line 600, column C26",
        text + b"7" * 3_000_000: "line 601: the line is over 64 KB",
        text + b"\t" * 70_000 + b"\n" + text: "line 601: the line is over 64 KB",
        text + b"<html>": "line 601, .* 1 tab-separated field,",
    }
    for content, message in cases.items():
        for part_rows in 50, 100_000:
            with pytest.raises(DataError, match=message):
                read(write(tmp_path / "day_0", content), part_rows)


@pytest.mark.parametrize("spare_core", [False, True])
@pytest.mark.parametrize("copies", [1, 90])
def test_cut_or_corrupt_gzip_is_named(tmp_path, spare_core, copies):
    whole = gzip.compress(as_text(ROWS) * copies, 1)
    cases = {whole[:-999]: "is cut short", whole[:-8] + bytes(8): "is a corrupt gzip file"}
    for content, message in cases.items():
        with pytest.raises(DataError, match=rf"day_0\.gz {message}"):
            read(write(tmp_path / "day_0.gz", content), spare_core=spare_core)


@pytest.mark.parametrize(
    ("name", "cells", "message"),
    [
        ("label", [0, None], 'row 600, column label: "" is not a label'),
        ("label", [0, -1], 'row 600, column label: "-1" is not a label'),
        ("integer_feature_2", [1.0, 0.25], "row 600, column I2: .*\nThe data may be prepared"),
        ("integer_feature_2", [1.0, float("inf")], 'row 600, column I2: "inf"'),
        ("integer_feature_3", [1, 2**31], "row 600, column I3"),
        ("integer_feature_3", [True, False], "column I3: its type is bool"),
        ("categorical_feature_4", ["0000000a", "abc"], 'row 600, column C4: "abc" is not a hex'),
        ("categorical_feature_4", [1, 2**32], "row 600, column C4"),
        ("categorical_feature_5", None, "has no column C5 or categorical_feature_5"),
    ],
)
def test_bad_parquet_is_located_by_file_row_and_column(tmp_path, name, cells, message):
    table = as_table(ROWS).drop_columns(name)
    if cells:
        table = table.append_column(name, pa.array(cells[:1] * 599 + cells[1:]))
    path = write_parquet(tmp_path / "day_0.parquet", table, row_group_size=250)
    with pytest.raises(DataError, match=rf"day_0\.parquet,? {message}"):
        read(path, 100)


def test_cut_parquet_is_named(tmp_path):
    path = write_parquet(tmp_path / "day_0.parquet", as_table(ROWS))
    with pytest.raises(DataError, match=r"day_0\.parquet is damaged or cut short"):
        read(write(path, path.read_bytes()[:-100]))


def test_file_that_grows_while_it_is_read_is_refused(tmp_path):
    path = write(tmp_path / "day_0", as_text(ROWS))
    [split] = splits_of(path)
    write(path, as_text(ROWS) * 2)
    with pytest.raises(DataError, match="changed while it was being read"):
        list(SplitReader(split, ReadSettings()).read())
