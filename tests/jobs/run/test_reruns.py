"""A workspace redoes just what a change affects, and never what it does not."""

import json
import os
import shutil

import pandas as pd
import pytest

import clickmill
from clickmill import DataError, WorkspaceError
from tests.support import oracle
from tests.support.commands import contents, last_log, write_times
from tests.support.rows import make_rows, with_cell, write, write_gzip, write_hub, write_text

ROWS = make_rows(900)
DAYS = [ROWS[:300], ROWS[300:600], ROWS[600:]]
NO_DASK = {"client": None, "scheduler": "no such scheduler file"}
"""With these options any work fails, so a job that succeeds has done none."""


@pytest.fixture
def finished(mill, base):
    write_text(base / "crit_orig/day_0", DAYS[0])
    write_gzip(base / "crit_orig/day_1.gz", DAYS[1])
    mill.run(min_count=2, k=3, labels=True, part_rows=200)
    return contents(base)


def test_bare_run_keeps_options_and_does_nothing(mill, base, finished):
    before = write_times(base / "crit_parquet")
    result = mill.run(**NO_DASK)
    assert (result.prepare.min_count, result.cluster.k) == (2, 3)
    assert (result.prepare.reused, result.stats.reused, result.cluster.reused) == (True,) * 3
    assert (contents(base), write_times(base / "crit_parquet")) == (finished, before)
    assert {path.name for path in (base / ".clickmill").iterdir()} == {
        "residuals",
        "segment-drift.json",
        "counts",
        "described.json",
        "manifest.json",
    }


def test_new_vocabulary_keeps_counts_statistics_and_clusters(mill, base, finished):
    counts = write_times(base / ".clickmill/counts")
    result = mill.run(min_count=5)
    assert (result.prepare.reused, result.stats.reused, result.cluster.reused) == (
        False,
        True,
        True,
    )
    assert write_times(base / ".clickmill/counts") == counts
    oracle.assert_workspace(base, ROWS[:600], min_count=5)


def test_new_day_with_a_fixed_fit_reads_and_writes_only_that_day(
    mill, base, tmp_path, finished, capsys
):
    mill.prepare(fit_days="0-1", **NO_DASK)
    before = write_times(base / "crit_parquet")
    shutil.rmtree(base / "crit_orig")
    mill.prepare(write_text(tmp_path / "day_2", DAYS[2]))
    assert write_times(base / "crit_parquet").items() > before.items()
    oracle.assert_workspace(base, ROWS, fit=ROWS[:600], min_count=2)
    assert "stats.json describes the earlier days" in capsys.readouterr().err
    assert [path.name for path in (base / "clusters").iterdir()] == ["kmeans.json"]
    assert mill.run().cluster.rows == 900
    oracle.assert_stats(base, dict(zip(["day_0", "day_1", "day_2"], DAYS, strict=True)))


def test_new_fit_counts_only_the_new_day_and_keeps_the_clustering_but_not_its_labels(
    mill, base, finished
):
    clustering = contents(base, ["clusters/kmeans.json"])
    counts = write_times(base / ".clickmill/counts")
    write_text(base / "crit_orig/day_2", DAYS[2])
    mill.prepare()
    assert write_times(base / ".clickmill/counts").items() > counts.items()
    oracle.assert_workspace(base, ROWS, min_count=2)
    assert contents(base, ["clusters"]) == clustering


def test_edit_that_keeps_size_and_time_is_noticed_and_a_touch_is_not(mill, base, finished):
    path = base / "crit_orig/day_0"
    os.utime(path)
    mill.run(**NO_DASK)
    status, flipped = path.stat(), DAYS[0].assign(label=1 - DAYS[0]["label"])
    os.utime(write_text(path, flipped), ns=(status.st_atime_ns, status.st_mtime_ns))
    mill.run()
    oracle.assert_workspace(base, pd.concat([flipped, DAYS[1]]), min_count=2)
    oracle.assert_stats(base, {"day_0": flipped, "day_1": DAYS[1]})


def test_damaged_and_missing_files_are_rebuilt_and_no_others(mill, base, finished):
    before = write_times(base / "crit_parquet")
    damaged = ["crit_parquet/day_000001-000001.parquet", "transform/lookup/C3.npy", "stats.json"]
    for path in *(base / name for name in damaged), next(base.glob(".clickmill/counts/*")):
        status, content = path.stat(), bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        os.utime(write(path, content), ns=(status.st_atime_ns, status.st_mtime_ns))
    (base / "clusters/kmeans-labels/day_000000-000000.parquet").unlink()
    mill.run()
    assert contents(base) == finished
    assert dict(write_times(base / "crit_parquet").items() - before.items()).keys() == {
        "day_000001-000001.parquet"
    }
    shutil.rmtree(base / "crit_parquet")
    mill.run()
    assert contents(base) == finished


def test_moved_and_copied_workspaces_work(mill, base, tmp_path, finished):
    copy = shutil.copytree(base, tmp_path / "copy", copy_function=shutil.copyfile)
    moved = base.rename(tmp_path / "moved")
    for place in copy, moved:
        assert mill.run(base_dir=place, **NO_DASK).prepare.reused
        mill.prepare(base_dir=place, min_count=4)
        oracle.assert_workspace(place, ROWS[:600], min_count=4)


def test_scratch_of_a_stopped_run_is_removed_after_a_move(mill, base, tmp_path):
    write_text(base / "crit_orig/day_0", ROWS)
    write(base / "crit_orig/day_1", with_cell(ROWS, 5, "I1", b"x"))
    with pytest.raises(DataError):
        mill.prepare(scratch_dir=tmp_path / "scratch")
    assert list((tmp_path / "scratch").iterdir())
    mill.prepare(base_dir=base.rename(tmp_path / "moved"), bad_rows="skip")
    assert not list((tmp_path / "scratch").iterdir())


def test_results_outlive_the_raw_files(mill, base, tmp_path):
    path = write_text(tmp_path / "day_0", ROWS)
    mill.prepare(path)
    path.rename(tmp_path / "day_0.moved")
    assert mill.run(path).prepare.reused
    finished = contents(base)
    with pytest.raises(DataError, match=r"day_0 has to be read again, and .* is gone"):
        mill.prepare(min_count=2)
    assert mill.run(**NO_DASK).prepare.min_count == 15
    assert contents(base) == finished
    mill.prepare(tmp_path / "day_0.moved", min_count=2)
    oracle.assert_workspace(base, ROWS, min_count=2)


def test_only_replace_drops_days_and_a_bare_run_does_not_undo_it(mill, base, tmp_path, finished):
    other = write_text(tmp_path / "day_0", DAYS[2])
    with pytest.raises(DataError, match='would be the day "day_0"'):
        mill.prepare(other)
    mill.prepare(other, replace=True)
    assert mill.run().prepare.days == ("day_0",)
    oracle.assert_workspace(base, DAYS[2], min_count=2)
    assert len(list(base.glob(".clickmill/counts/*"))) == 1
    assert mill.prepare(base / "crit_orig/day_1.gz").rows == 600


def test_renamed_file_is_not_counted_twice_and_a_copy_is_reported(mill, base, finished, capsys):
    (base / "crit_orig/day_0").rename(base / "crit_orig/a_day")
    assert mill.run().prepare.days == ("a_day", "day_1")
    oracle.assert_workspace(base, ROWS[:600], min_count=2)
    write_text(base / "crit_orig/day_7", DAYS[1])
    mill.stats()
    warnings = capsys.readouterr().err
    assert "day_1 and day_7 hold the same rows" in warnings
    assert "crit_parquet/ holds the earlier days" in warnings


def test_deleted_day_gives_way_to_a_file_beside_it_but_not_to_one_elsewhere(
    mill, base, tmp_path, finished
):
    (base / "crit_orig/day_0").unlink()
    with pytest.raises(DataError, match="could not be made again"):
        mill.prepare(write_text(tmp_path / "day_0", DAYS[2]))
    write_hub(base / "crit_orig/day=2015-02-15", DAYS[2])
    mill.prepare()
    oracle.assert_workspace(base, pd.concat([DAYS[2], DAYS[1]]), min_count=2)


@pytest.mark.slow
def test_dropping_a_day_needs_none_of_its_files(mill, base, finished):
    mill.run(fit_days=0)
    (base / "crit_parquet/day_000001-000000.parquet").unlink()
    assert mill.run(base / "crit_orig/day_0", replace=True).cluster.rows == 300


def test_part_size_given_to_stats_leaves_finished_parquet_valid(mill, base, finished):
    mill.stats(part_rows=70)
    shutil.rmtree(base / "crit_orig")
    assert mill.run(**NO_DASK).prepare.reused


def test_parts_join_a_day_and_leave_it_only_when_told(mill, base, tmp_path, capsys):
    folder = write_hub(tmp_path / "day=2015-02-15", ROWS, (300, 600))
    parts = sorted(folder.iterdir())
    assert [mill.stats(part).rows for part in parts[:2]] == [300, 600]
    assert mill.stats(folder).rows == 900
    parts[0].unlink()
    assert mill.stats().rows == 900
    assert "Some parts of day_0 are gone" in capsys.readouterr().err
    assert mill.stats(folder).rows == 600


def test_failed_command_changes_nothing(mill, base, tmp_path, finished):
    bad = write(tmp_path / "day_2", with_cell(DAYS[2], 5, "I1", b"x"))
    with pytest.raises(DataError, match="line 5"):
        mill.run(bad, min_count=9, k=5)
    assert "failed: " in last_log(base)
    assert contents(base) == finished
    assert mill.run(**NO_DASK).prepare.days == ("day_0", "day_1")


def test_users_files_are_never_deleted(mill, base, tmp_path, finished):
    names = (
        "crit_parquet/notes.txt",
        "transform/vocab/mine",
        "clusters/kmeans-labels/a",
        "../scratch/b",
    )
    files = [write(base / name, b"mine") for name in names]
    mill.run(
        write_text(tmp_path / "day_5", DAYS[2]), replace=True, scratch_dir=tmp_path / "scratch"
    )
    assert [path.read_bytes() for path in files] == [b"mine"] * 4
    assert list((tmp_path / "scratch").iterdir()) == [tmp_path / "scratch/b"]


def test_file_at_a_results_path_is_not_overwritten(mill, base):
    write_text(base / "crit_orig/day_0", ROWS)
    mine = write(base / "stats.json", b"mine")
    with pytest.raises(WorkspaceError, match=r"Will not overwrite .*stats\.json"):
        mill.stats()
    assert mine.read_bytes() == b"mine"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transform", "clusters", "crit_parquet"])
def test_file_at_a_folders_path_is_refused_before_any_work(mill, base, name):
    write_text(base / "crit_orig/day_0", ROWS)
    mine = write(base / name, b"mine")
    with pytest.raises(WorkspaceError, match=f"{name}, which is not a folder"):
        mill.run()
    assert mine.read_bytes() == b"mine"
    mine.unlink()
    assert mill.run().rows == 900


def test_transform_that_the_user_put_there_is_not_fitted_over(mill, base, tmp_path, finished):
    other = tmp_path / "other"
    shutil.copytree(base / "transform", other / "transform")
    mill.prepare(base / "crit_orig", base_dir=other, transform=other / "transform")
    with pytest.raises(WorkspaceError, match="was not fitted here"):
        mill.prepare(base_dir=other, min_count=9)
    assert contents(other, ["transform"]) == contents(base, ["transform"])
    assert mill.prepare(base_dir=other).reused


def test_workspace_can_be_its_own_input(mill, base):
    write_text(base / "day_0", ROWS)
    mill.run(base)
    assert mill.run(base, **NO_DASK).prepare.days == ("day_0",)


def test_newer_and_damaged_manifests_are_refused(base):
    manifest = write(base / ".clickmill/manifest.json", json.dumps({"format": 99}).encode())
    with pytest.raises(WorkspaceError, match=r"manifest\.json has format version 99"):
        clickmill.run(base_dir=base)
    write(manifest, b'{"form')
    with pytest.raises(WorkspaceError, match=r"manifest\.json is damaged"):
        clickmill.run(base_dir=base)
