"""A command that is refused or fails leaves every earlier result, and every input, as it was."""

import gzip
import json
import shutil

import pandas as pd
import pytest

import clickmill
from clickmill import ClickmillError, DataError, ResourceError
from clickmill.jobs.run import job as pipeline
from tests.support import oracle
from tests.support.commands import contents, last_log
from tests.support.rows import as_text, make_rows, with_cell, write, write_text

ROWS = make_rows(600)
RESULTS = "crit_orig", "crit_parquet", "transform", "stats.json", "report.html", "clusters"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, client):
    """Builds a workspace of two days with every result."""
    base = tmp_path_factory.mktemp("finished")
    write_text(base / "crit_orig/day_0", ROWS[:200])
    write_text(base / "crit_orig/day_1", ROWS[200:400])
    clickmill.run(base_dir=base, client=client, algorithm="dbscan", labels=True)
    clickmill.run(base_dir=base, client=client, algorithm="kmeans", k=3)
    return base


@pytest.fixture
def base(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "work")


@pytest.fixture
def day(tmp_path):
    return write_text(tmp_path / "logs/day_2", ROWS[400:])


def assert_untouched(mill, base, before):
    assert contents(base, RESULTS) == before
    again = mill.run()
    assert [again.prepare.reused, again.stats.reused, again.cluster.reused] == [True] * 3
    assert contents(base, RESULTS) == before


@pytest.mark.slow
def test_centers_that_a_refit_would_outdate_are_refused_before_any_row_is_written(mill, base, day):
    before, centers = contents(base, RESULTS), base / "clusters/kmeans.json"
    fitted = json.loads(centers.read_text())["centers"]
    with pytest.raises(DataError, match=f"Add --transform {base / 'transform'} to keep it"):
        mill.run(day, centers=centers, labels=True)
    assert "write:" not in last_log(base)
    assert_untouched(mill, base, before)
    mill.run(day, centers=centers, labels=True, transform=base / "transform")
    assert json.loads(centers.read_text())["centers"] == fitted
    assert len(pd.read_parquet(base / "clusters/kmeans-labels")) == len(ROWS)


FAILURES = {
    "run with more clusters than rows": lambda mill, day, bad: mill.run(day, k=601),
    "run with another recipe": lambda mill, day, bad: mill.run(recipe="dlrm", k=601),
    "run with a bad row": lambda mill, day, bad: mill.run([day, bad], min_count=2),
    "run with missing centers": lambda mill, day, bad: mill.run(day, centers=bad.parent / "no"),
    "prepare with a bad row": lambda mill, day, bad: mill.prepare([day, bad], replace=True),
    "prepare with no such day": lambda mill, day, bad: mill.prepare(day, fit_days="7"),
    "prepare with no Transform": lambda mill, day, bad: mill.prepare(day, transform=day.parent),
    "stats with a bad row": lambda mill, day, bad: mill.stats([day, bad], replace=True),
    "cluster with too few rows": lambda mill, day, bad: mill.cluster(k=401, labels=False),
    "cluster with bad centers": lambda mill, day, bad: mill.cluster(centers=bad),
    "synth beside real days": lambda mill, day, bad: mill.synth(days=0, rows=10),
    "download of a cut file": lambda mill, day, bad: mill.download(3, source=f"{bad}.gz"),
}


@pytest.mark.parametrize("failure", FAILURES)
@pytest.mark.slow
def test_failure_changes_no_result_and_no_input(mill, base, day, failure):
    bad = write(day.parent / "day_3", with_cell(ROWS, 500, "I2", b"?"))
    write(day.parent / "day_3.gz", gzip.compress(as_text(ROWS))[:-900])
    before, inputs = contents(base, RESULTS), contents(day.parent, ["."])
    with pytest.raises(ClickmillError):
        FAILURES[failure](mill, day, bad)
    assert contents(day.parent, ["."]) == inputs
    assert_untouched(mill, base, before)


@pytest.mark.slow
def test_days_that_a_failed_run_dropped_come_back_though_their_raw_files_are_gone(mill, base, day):
    shutil.rmtree(base / "crit_orig")
    before = contents(base, RESULTS)
    with pytest.raises(DataError, match="201 clusters need"):
        mill.run(day, replace=True, k=201)
    assert_untouched(mill, base, before)
    assert mill.prepare(transform=base / "transform").rows == 400


@pytest.mark.parametrize("job", ["run", "report"])
def test_file_in_the_way_of_the_last_job_undoes_the_earlier_ones(mill, base, job):
    manifest = json.loads((base / ".clickmill/manifest.json").read_text())
    del manifest["results"]["report.html"]
    (base / ".clickmill/manifest.json").write_text(json.dumps(manifest))
    write(base / "report.html", b"mine")
    write_text(base / "crit_orig/day_2", ROWS[400:])
    before = contents(base, RESULTS)
    with pytest.raises(ClickmillError, match=r"Will not overwrite .*report\.html"):
        getattr(mill, job)()
    assert contents(base, RESULTS) == before


def test_rows_of_a_run_that_was_rolled_back_are_not_written_twice(mill, base, day, monkeypatch):
    def lose_workers(*_):
        raise ResourceError("All workers were lost.")

    before = contents(base, RESULTS)
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "run_report", lose_workers)
        with pytest.raises(ResourceError):
            mill.run(day)
    assert contents(base, RESULTS) == before
    mill.run()
    assert "write: 3 of 3 steps were done before" in last_log(base)
    assert "read:" not in last_log(base)
    oracle.assert_workspace(base, ROWS)
    assert {path.name for path in (base / ".clickmill").iterdir()} <= {
        "residuals",
        "segment-drift.json",
        "counts",
        "described.json",
        "manifest.json",
    }


def test_rollback_reaches_parquet_on_another_disk(mill, base, day, other_filesystem):
    shutil.move(base / "crit_parquet", other_filesystem / "rows")
    (base / "crit_parquet").symlink_to(other_filesystem / "rows")
    before = contents(base, RESULTS)
    with pytest.raises(DataError, match="601 clusters need"):
        mill.run(day, k=601)
    assert_untouched(mill, base, before)
    assert [path.name for path in other_filesystem.iterdir()] == ["rows"]


def test_results_of_the_workspace_are_refused_as_its_input(mill, base):
    mill.prepare(recipe="raw")
    before = contents(base, RESULTS)
    with pytest.raises(ClickmillError, match="is a result of this workspace"):
        mill.prepare(next((base / "crit_parquet").iterdir()), replace=True)
    assert contents(base, RESULTS) == before


def test_archive_that_cannot_be_unpacked_stays(mill, base):
    write(base / "crit_orig/day_2.gz", gzip.compress(as_text(ROWS))[:-900])
    before = contents(base, RESULTS)
    with pytest.raises(DataError):
        mill.decompress()
    assert contents(base, RESULTS) == before


def test_unknown_column_is_refused_before_the_scratch_of_a_stopped_job_is_moved(tmp_path):
    base = tmp_path / "stopped"
    part = write(base / ".clickmill/scratch/prepare/0.part", b"rows")
    with pytest.raises(clickmill.UsageError, match="--columns must be"):
        clickmill.run(base_dir=base, columns="I99", scratch_dir=tmp_path / "other")
    assert [path for path in base.rglob("*") if path.is_file()] == [part]
