"""--keep-last and --drop delete what was derived from a day, and change nothing else."""

import pandas as pd
import pytest

from clickmill import DataError, UsageError
from tests.support import growing, oracle
from tests.support.commands import contents, write_times
from tests.support.growing import DAYS, MIN_COUNT, day_files, read_day, write_days
from tests.support.rows import write, write_text

DERIVED = "crit_parquet", ".clickmill/counts", ".clickmill/residuals"


def files_of(base):
    return {name: write_times(base / name) for name in ("transform", *DERIVED)}


@pytest.mark.parametrize(
    ("fit_days", "drop"),
    [
        ("all", 0),
        pytest.param("0", 0, marks=pytest.mark.slow),
        pytest.param("all-but-last", 2, marks=pytest.mark.slow),
    ],
)
def test_a_dropped_day_frees_its_space_and_stays_away(mill, base, fit_days, drop):
    paths = write_days(base / "crit_orig", range(3))
    mill.prepare(min_count=MIN_COUNT, fit_days=fit_days)
    before, original = files_of(base), contents(base, ["crit_orig", "transform", "crit_parquet"])
    result = mill.prepare(drop=drop)

    after = files_of(base)
    assert result.retired_days == (f"day_{drop}",)
    assert not day_files(base, drop)
    assert after["transform"] == before["transform"]
    for name in DERIVED:
        assert after[name].items() < before[name].items()
        assert len(after[name]) * 3 == len(before[name]) * 2
    assert mill.prepare().reused
    assert mill.prepare(drop=drop).reused
    assert mill.stats(base / "crit_orig").days == result.days
    assert files_of(base) == after

    assert len(mill.prepare(paths[drop]).days) == 3
    assert contents(base, ["crit_orig", "transform", "crit_parquet"]) == original


def test_keep_last_on_a_growing_folder_never_reads_old_days(mill, base, tmp_path):
    logs = tmp_path / "logs"
    write(logs / "day_0", b"This day is retired before it is read.\n")
    write_days(logs, [1, 2])
    mill.prepare(logs, keep_last=2, grow=True, min_count=MIN_COUNT)
    for number in 3, 4:
        write_days(logs, [number])
        result = mill.prepare(logs)
        write(logs / f"day_{number - 2}", b"This day must not be read again.\n")
    assert (result.days, result.keep_last) == (("day_3", "day_4"), 2)
    steps = [pd.concat(DAYS[1:3]), *DAYS[3:]]
    oracle.assert_prepared(read_day(base, 4), growing.prepared(DAYS[4], steps))
    assert mill.prepare(list(logs.iterdir())).reused  # A shell expands logs/* to this.
    assert mill.prepare(logs, keep_last=0).reused


def test_a_day_that_only_stats_has_seen_is_dropped_before_keep_last_applies(mill, base, tmp_path):
    paths = write_days(tmp_path, range(3))
    mill.prepare(paths[:2], keep_last=2)
    before = files_of(base)
    mill.stats(paths[2])
    assert mill.prepare(drop="day_2").days == ("day_0", "day_1")
    assert files_of(base) == before


def test_a_refused_or_failed_command_retires_nothing(mill, base, tmp_path):
    paths = write_days(tmp_path, range(2))
    mill.prepare([*paths, write_text(tmp_path / "new", DAYS[2].drop(columns="label"))])
    before = files_of(base)
    with pytest.raises(UsageError, match=r"every day\."):
        mill.prepare(drop="0-1,new")
    with pytest.raises(UsageError, match="every day that has labels"):
        mill.prepare(keep_last=1)
    with pytest.raises(UsageError, match="7 names no day"):
        mill.prepare(drop=7)
    with pytest.raises(DataError):
        mill.prepare(write(tmp_path / "day_2", paths[0].read_bytes() + b"1\tbroken\n"), keep_last=2)
    assert mill.prepare().reused
    assert files_of(base) == before


@pytest.mark.slow
def test_without_grow_a_new_day_fits_on_the_days_that_are_left(mill, base, tmp_path):
    paths = write_days(tmp_path, range(4))
    mill.run(paths[:3], min_count=MIN_COUNT, k=2, labels=True)
    before = contents(base, ["transform"])
    assert mill.run(keep_last=2).stats.days == ("day_1", "day_2")
    assert contents(base, ["transform"]) == before
    assert len(list((base / "clusters/kmeans-labels").iterdir())) == 2
    again = mill.run()
    assert all(job.reused for job in (again.prepare, again.stats, again.cluster, again.report))
    mill.prepare(paths[3])
    oracle.assert_workspace(base, pd.concat(DAYS[2:4]), min_count=MIN_COUNT)


@pytest.mark.slow
def test_a_pinned_fit_outlives_its_days(mill, base, tmp_path):
    paths = write_days(tmp_path, range(3))
    mill.prepare(paths[:2], fit_days=0, keep_last=2, min_count=MIN_COUNT)
    mill.prepare(paths[2])
    oracle.assert_workspace(base, pd.concat(DAYS[1:3]), fit=DAYS[0], min_count=MIN_COUNT)
    with pytest.raises(UsageError, match="only retired days"):
        mill.prepare(min_count=2)


@pytest.mark.slow
def test_a_day_that_was_edited_and_counted_again_can_be_dropped(mill, base, tmp_path):
    paths = write_days(tmp_path, range(2))
    mill.prepare(paths)
    before = files_of(base)["transform"]
    mill.stats(write_text(paths[1], DAYS[2]))
    mill.prepare(drop=1)
    assert files_of(base)["transform"] == before
