"""A workspace follows a partitioned folder as it changes, and keeps the names of its days."""

import json
import os

import pandas as pd
import pytest

from clickmill import DataError
from tests.support import oracle
from tests.support.rows import (
    as_table,
    as_text,
    make_rows,
    tarred,
    write,
    write_parquet,
    write_text,
)

ROWS = make_rows(90)
UNLABELLED = ROWS.drop(columns="label")
NO_DASK = {"client": None, "scheduler": "no such scheduler file"}
"""With these options any work fails, so a job that succeeds has done none."""


def test_parts_join_their_day_and_a_renamed_partition_is_read_again(mill, base, tmp_path):
    logs = tmp_path / "logs"
    write_text(logs / "label=0/day=1/part-0", UNLABELLED[:30])
    assert mill.stats(logs).rows == 30
    (logs / "label=0").rename(logs / "label=1")
    mill.stats(logs)
    oracle.assert_stats(base, {"day_1": ROWS[:30].assign(label=1)})
    write_parquet(logs / "label=0/day=1/hour=7/data_0.parquet", as_table(UNLABELLED[30:]))
    mill.prepare()
    oracle.assert_workspace(base, pd.concat([ROWS[30:].assign(label=0), ROWS[:30].assign(label=1)]))
    assert mill.prepare(logs, **NO_DASK).reused


def test_partition_that_was_written_anew_is_read_once_its_folder_is_named(mill, tmp_path):
    day, pattern = tmp_path / "logs/day=1", f"{tmp_path}/logs/*/part-*"
    first = write_text(day / "part-a", ROWS)
    mill.stats(pattern)
    first.unlink()
    write_text(day / "part-b", ROWS[:30])
    with pytest.raises(
        DataError, match=f"part-a is gone.*\n.* were rewritten, name {day} as INPUT"
    ):
        mill.stats(pattern)
    assert mill.stats(day).rows == 30


def test_compacting_a_delta_table_does_not_count_its_rows_twice(mill, tmp_path):
    table = tmp_path / "table"

    def commit(version, **actions):
        lines = (json.dumps({kind: {"path": name}}) + "\n" for kind, name in actions.items())
        write(table / f"_delta_log/{version:020}.json", "".join(lines).encode())

    write_parquet(table / "part-a", as_table(ROWS[:30]))
    commit(0, add="part-a")
    assert mill.stats(table).rows == 30
    write_parquet(table / "part-b", as_table(ROWS))
    commit(1, add="part-b", remove="part-a")
    assert mill.stats().rows == 90


def test_archive_is_followed_through_a_rename_and_an_edit_that_keeps_size_and_time(mill, tmp_path):
    first = write(tmp_path / "a.tar", tarred({"part-0": as_text(ROWS.assign(label=0))}))
    mill.stats(first)
    second = first.rename(tmp_path / "b.tar")
    assert mill.stats(second).days == ("b",)
    was = second.stat()
    write(second, tarred({"part-0": as_text(ROWS.assign(label=1))}))
    os.utime(second, ns=(was.st_atime_ns, was.st_mtime_ns))
    assert (second.stat().st_size, mill.stats().clicks) == (was.st_size, 90)


def as_version_2(base, days, dropped=()):
    """Writes the manifest that a release leaves when it is stopped before it has counted."""
    named = {
        name: {"files": [file], "whole_folder": "part-" in file, "members": []}
        for name, file in days.items()
    }
    request = {"days": named, "dropped": list(dropped)}
    write(base / ".clickmill/manifest.json", json.dumps({"format": 2, "request": request}).encode())


def test_workspace_keeps_the_names_that_it_has(mill, base):
    days = {
        "data_0": "crit_orig/data_0.csv",
        "day_3242": "crit_orig/day=2024-01-01/part-0",
        "dt=7": "crit_orig/dt=7/part-0",
        "out.csv": "crit_orig/out.csv/part-0",
    }
    later = ["crit_orig/data_1.csv", "crit_orig/dt=7/part-1", "crit_orig/dt=9/part-0"]
    for number, file in enumerate([*days.values(), *later, "crit_orig/dt=8/part-0"]):
        write_text(base / file, ROWS[10 * number :][:10])
    as_version_2(base, days, dropped=["dt=8"])
    result = mill.stats(base / "crit_orig/dt=7")
    assert result.days == ("data_0", "data_1", "day_9", "day_3242", "dt=7", "out.csv")
    assert result.rows == 70
    assert mill.stats(**NO_DASK).days == result.days


def test_moved_files_keep_the_names_that_they_had(mill, base, tmp_path):
    as_version_2(base, {f"data_{n}": f"{tmp_path}/gone/data_{n}.csv" for n in range(2)})
    for number in range(2):
        write_text(tmp_path / f"logs/data_{number}.csv", ROWS[number::2])
    assert mill.stats(tmp_path / "logs").days == ("data_0", "data_1")


def test_file_that_two_inputs_put_in_two_days_is_refused(mill, tmp_path):
    part = write_text(tmp_path / "logs/day=3/out/part-0", ROWS)
    with pytest.raises(DataError, match=r'in both the days "out" and "day_3"'):
        mill.stats([part.parent, tmp_path / "logs"], **NO_DASK)


def test_name_too_long_for_parquet_is_refused_and_leaves_the_workspace_usable(mill, base, tmp_path):
    with pytest.raises(DataError, match="is too long for its Parquet files"):
        mill.prepare(write_text(tmp_path / ("1-2-3-4-5-6-7-8-9-" * 5), ROWS))
    mill.prepare(write_text(tmp_path / ("a" * 239), ROWS))
    oracle.assert_workspace(base, ROWS)
