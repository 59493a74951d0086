"""Workspaces and Transforms that the release wrote open in today's code, and stay up to date."""

import json
import shutil

import pandas as pd
import pyarrow.parquet as pq
import pytest

import clickmill
from tests.released.fixtures import RECIPES, SURFACE, assert_same_rows, write_times
from tests.support import oracle
from tests.support.commands import clickmill_command, contents
from tests.support.rows import as_table
from tests.support.segments import assert_raw_profiles, document_of, labels_of


def raw_rows(base):
    """Returns the rows of all of a workspace's raw days as one frame."""
    return pd.concat(map(oracle.read_text, sorted((base / "crit_orig").glob("day_*"))))


def test_run_redoes_nothing_and_prints_the_released_fields(restore, base):
    restore("workspace")
    before = write_times(base)
    printed = json.loads(clickmill_command("run", "--base-dir", base, "--json").stdout)
    assert [job for job in ("prepare", "stats", "cluster") if not printed[job]["reused"]] == []
    assert write_times(base) == before
    assert (printed["prepare"]["min_count"], printed["cluster"]["k"]) == (2, 3)
    for job in "prepare", "stats", "cluster", "report":
        assert any(printed[job].keys() >= {*kind} for kind in SURFACE["results"][f"run.{job}"])


def test_dbscan_and_the_synthetic_days_are_not_redone(restore, mill, base):
    restore("workspace")
    before = write_times(base)
    assert mill.synth(days="0-2", rows=60).reused
    result = mill.cluster(algorithm="dbscan")
    assert (result.reused, result.eps) == (True, 3.0)
    assert write_times(base) == before


def test_results_stay_usable_without_the_raw_days(restore, mill, base, tmp_path):
    restore("workspace")
    shutil.rmtree(base / "crit_orig")
    result = mill.run()
    assert (result.prepare.reused, result.stats.reused, result.cluster.reused) == (True,) * 3
    mill.export(format="parquet", out=tmp_path / "out")
    assert pq.read_table(tmp_path / "out").equals(pq.read_table(base / "crit_parquet"))


def test_days_from_deleted_archives_are_remembered(restore, mill, base):
    restore("packed")
    before = write_times(base)
    result = mill.prepare()
    assert (result.reused, result.days) == (True, ("day_0", "day_1"))
    assert (result.bad_rows, result.rejected_rows) == ("skip", 1)
    assert write_times(base) == before


def test_stored_counts_give_the_right_statistics(restore, mill, base):
    restore("workspace")
    days = {path.name: oracle.read_text(path) for path in sorted(base.glob("crit_orig/day_*"))}
    shutil.rmtree(base / "crit_orig")
    (base / "stats.json").unlink()
    (base / ".clickmill/described.json").unlink()
    assert not mill.stats().reused
    oracle.assert_stats(base, days)


def test_stored_centers_give_the_stored_labels(restore, stored, mill, base):
    restore("workspace")
    clusters = stored / "workspace/clusters"
    shutil.rmtree(base / "clusters")
    result = mill.cluster(centers=clusters / "kmeans.json")
    assert pq.read_table(result.labels).equals(pq.read_table(clusters / "kmeans-labels"))


@pytest.mark.parametrize("recipe", RECIPES)
def test_prepare_redoes_nothing_under_any_recipe(restore, mill, base, recipe):
    restore(f"recipes/{recipe}")
    before = write_times(base)
    assert mill.prepare().reused
    assert write_times(base) == before


@pytest.mark.parametrize("name", ["workspace", *(f"recipes/{recipe}" for recipe in RECIPES)])
def test_transform_gives_the_stored_rows(stored, name):
    transform = clickmill.Transform.load(stored / name / "transform")
    found = transform.apply(as_table(raw_rows(stored / name)))
    assert_same_rows(found, pq.read_table(stored / name / "crit_parquet"))


@pytest.mark.parametrize("name", ["workspace", "recipes/every-key"])
def test_fitting_again_from_the_stored_counts_gives_the_same_ids(restore, stored, mill, base, name):
    restore(name)
    shutil.rmtree(base / "transform")
    shutil.rmtree(base / "crit_parquet")
    counts = {path: time for path, time in write_times(base).items() if "counts" in path.parts}
    assert not mill.prepare().reused
    assert counts
    assert write_times(base).items() >= counts.items()
    assert contents(base, ["transform/lookup"]) == contents(stored / name, ["transform/lookup"])
    assert_same_rows(
        pq.read_table(base / "crit_parquet"), pq.read_table(stored / name / "crit_parquet")
    )


def test_stopped_prepare_resumes_with_the_files_that_it_had_finished(restore, stored, mill, base):
    restore("stopped")
    before = {path.stat().st_mtime_ns for path in base.rglob("*") if path.is_file()}
    mill.prepare()

    def kept(pattern):
        return [path.stat().st_mtime_ns in before for path in base.glob(pattern)]

    assert set(kept(".clickmill/counts/*")) == set(kept("transform/lookup/*")) == {True}
    assert sorted(kept("crit_parquet/*")) == [False, False, False, True]
    assert_same_rows(
        pq.read_table(base / "crit_parquet"), pq.read_table(stored / "expected/resumed")
    )


def test_released_clustering_labels_raw_rows_and_lends_its_ids_to_a_refit(restore, mill, base):
    restore("workspace")
    rows = raw_rows(base)
    path = base / "clusters/kmeans.json"
    stored = json.loads(path.read_text())
    prepared = pd.read_parquet(base / "crit_parquet", columns=stored["columns"])
    expected, _ = oracle.nearest(prepared, stored["centers"])
    assert (clickmill.Clusters.load(path).assign(as_table(rows)) == expected).all()
    with pytest.raises(clickmill.WorkspaceError, match="does not hold its core points"):
        clickmill.Clusters.load(base / "clusters/dbscan.json")

    parquet = write_times(base / "crit_parquet")
    result = mill.cluster(max_iter=299, labels=True)
    assert (labels_of(result) == expected).all()
    assert_raw_profiles(document_of(result), rows, expected)
    assert write_times(base / "crit_parquet") == parquet
    assert mill.prepare().reused
