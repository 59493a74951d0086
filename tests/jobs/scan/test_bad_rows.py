"""Skipped bad rows are recorded with their position and reason, and hide no broken file."""

import gzip
import json
import re

import pandas as pd
import pytest

from clickmill import DataError
from tests.support import oracle
from tests.support.commands import clickmill_command
from tests.support.rows import as_table, as_text, make_rows, write, write_parquet

ROWS = make_rows(500)
BAD = [0, 1, 77, 250, 499]
DAMAGED = ROWS.assign(C7=ROWS["C7"].mask(ROWS.index.isin(BAD), "2.87E+05"))


def rejections(result):
    return [
        json.loads(line)
        for path in result.rejected_files
        for line in path.read_bytes().splitlines()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["text", "gzip", "parquet"])
def test_skipped_rows_are_kept_with_position_and_reason(mill, base, form):
    path, text = base / "crit_orig/day_0", b"A title\n" + DAMAGED.to_csv(index=False).encode()
    if form == "parquet":
        write_parquet(path, as_table(DAMAGED), row_group_size=130)
    else:
        write(path, gzip.compress(text) if form == "gzip" else text)
    result = mill.run(bad_rows="skip", part_rows=62).prepare
    assert (result.rows, result.rejected_rows) == (495, 5)
    oracle.assert_workspace(base, ROWS.drop(index=BAD))
    oracle.assert_stats(base, {"day_0": ROWS.drop(index=BAD)})
    assert result.rejected_files[0].is_relative_to(base / "runs")
    first_line = 1 if form == "parquet" else 3
    for row, found in zip(BAD, rejections(result), strict=True):
        assert (found["file"], found["line"], found["column"]) == (
            str(path),
            first_line + row,
            "C7",
        )
        assert found["reason"] == '"2.87E+05" is not a hex value of eight digits'
        assert re.split("[,\t]", found["text"]) == as_text(DAMAGED[row:][:1])[:-1].decode().split(
            "\t"
        )
    mill.prepare(min_count=2)
    oracle.assert_workspace(base, ROWS.drop(index=BAD), min_count=2)


def test_leniency_is_remembered_and_redoes_only_the_days_that_it_changes(mill, base, capsys):
    ragged = ROWS.assign(C26=ROWS["C26"].mask(ROWS.index % 2 == 1))
    short = int(ragged["C26"].isna().sum())
    write(base / "crit_orig/day_0", as_text(ROWS))
    write(base / "crit_orig/day_1", re.sub(rb"\t+\n", b"\n", as_text(ragged)))
    assert mill.stats(bad_rows="skip").rejected_rows == short
    assert mill.prepare().rows == 1000 - short
    capsys.readouterr()
    result = mill.run(pad_short_rows=True, bad_rows="stop").prepare
    assert (result.rejected_rows, result.padded_rows) == (0, short)
    assert "read: 500 rows" in capsys.readouterr().err
    oracle.assert_workspace(base, pd.concat([ROWS, ragged]))
    with pytest.raises(DataError, match="--pad-short-rows"):
        mill.prepare(pad_short_rows=False)
    assert mill.prepare().reused


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_text(ROWS.assign(label=2)), "Every row of day_0 is bad. .* line 1, column label"),
        (as_text(ROWS) + b"x" * 70_000, "line 501: the line is over 64 KB"),
        (gzip.compress(as_text(ROWS) * 50)[:-9], "is cut short"),
    ],
    ids=range(3),
)
def test_skipping_does_not_hide_a_broken_file(mill, base, content, message):
    write(base / "crit_orig/day_0", content)
    with pytest.raises(DataError, match=message):
        mill.prepare(bad_rows="skip")
    assert not (base / "crit_parquet").exists()


def test_real_spreadsheet_damage_is_counted(real_data, base):
    path = real_data / "kaggle_dlrover_spreadsheet_damaged.csv"
    rows = oracle.read_text(path, sep=",", header=0)
    whole = rows[oracle.CATEGORICAL].apply(lambda cells: cells.str.fullmatch("[0-9a-f]{8}"))
    good = rows[whole.fillna(True).all(axis=1)]
    shown = clickmill_command("prepare", path, "--bad-rows", "skip", "--base-dir", base).stdout
    assert f"{3000 - len(good)} of 3,000 rows rejected, kept in " in shown
    oracle.assert_workspace(base, good)
