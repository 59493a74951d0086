"""`cluster` covers every row, whether it is in memory, in scratch or in external Parquet."""

import json
import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, WorkspaceError
from clickmill.runtime import sizing
from tests.support import oracle
from tests.support.clients import WatchedClient
from tests.support.commands import contents, finished_steps, last_log, write_times
from tests.support.rows import make_rows, write, write_parquet, write_text

ROWS = make_rows(1050)


def assert_clusters(base, columns=oracle.DENSE):
    found = json.loads((base / "clusters/kmeans.json").read_text())
    rows = pd.read_parquet(base / "crit_parquet")[columns].to_numpy(np.float64)
    labels, inertia = oracle.nearest(rows, found["centers"])
    assert (found["columns"], found["converged"]) == (columns, True)
    assert found["sizes"] == np.bincount(labels).tolist()
    assert found["inertia"] == pytest.approx(inertia, rel=1e-6)
    means = [rows[labels == cluster].mean(axis=0) for cluster in range(len(found["sizes"]))]
    np.testing.assert_allclose(found["centers"], means, atol=0.01)
    assert pd.read_parquet(base / "clusters/kmeans-labels")["cluster"].tolist() == labels.tolist()


def test_sizes_inertia_and_labels_cover_every_row_of_unequal_parts(mill, base):
    for number, (start, stop) in enumerate([(0, 3), (3, 1003), (1003, 1004), (1004, 1050)]):
        write_text(base / f"crit_orig/day_{number}", ROWS[start:stop])
    mill.run(labels=True)
    assert_clusters(base)
    for path in (base / "crit_parquet").iterdir():
        labels = base / "clusters/kmeans-labels" / path.name
        assert pq.read_metadata(labels).num_rows == pq.read_metadata(path).num_rows
    assert mill.cluster(k=3, columns="I9,I2").columns == ("I9", "I2")
    assert_clusters(base, ["I9", "I2"])
    with pytest.raises(DataError, match="1,051 clusters need"):
        mill.cluster(k=1051)
    assert mill.cluster().reused


def test_labels_come_and_go_without_a_refit(mill, base):
    write_text(base / "crit_orig/day_0", ROWS)
    mill.run()
    before = write_times(base / "clusters")
    mill.cluster(labels=True)
    assert_clusters(base)
    assert mill.cluster(labels=False).labels is None
    assert write_times(base / "clusters") == before
    assert not mill.cluster(max_iter=1, tol=0, seed=1).reused


@pytest.mark.usefixtures("client")
def test_rows_streamed_from_scratch_give_the_same_result(mill, base, tmp_path, monkeypatch):
    write_text(base / "crit_orig/day_0", ROWS)
    mill.run(labels=True, part_rows=200)
    assert "to scratch files" not in last_log(base)
    in_memory = contents(base)
    (base / "clusters/kmeans.json").unlink()
    monkeypatch.setattr(sizing, "SMALL_BYTES", 0)
    mill.cluster(memory_limit="200MB", scratch_dir=tmp_path / "scratch")
    assert "to scratch files" in last_log(base)
    assert contents(base) == in_memory
    assert not list((tmp_path / "scratch").iterdir())


def test_larger_sample_of_streamed_rows_gives_the_same_result(base, monkeypatch):
    monkeypatch.setattr("clickmill.clustering.lloyd.MAX_SAMPLE_ROWS", 1)
    monkeypatch.setattr("clickmill.clustering.lloyd.LARGE_SAMPLE_MIN_CLUSTERS", 2)
    write_text(base / "crit_orig/day_0", ROWS)
    clickmill.prepare(base_dir=base, part_rows=200)
    clickmill.cluster(base_dir=base, k=3, max_iter=2)
    in_memory = contents(base)
    (base / "clusters/kmeans.json").unlink()
    monkeypatch.setattr(sizing, "SMALL_BYTES", 0)
    monkeypatch.setattr(
        "clickmill.workspace.work_directory.WorkDirectory.clear_scratch", lambda _: None
    )
    clickmill.cluster(base_dir=base, memory_limit="280MB")
    assert list(base.glob(".clickmill/scratch/**/sample/*.rows"))
    assert contents(base) == in_memory


def test_streamed_rows_are_not_decoded_again_after_a_stop(mill, base, client, monkeypatch):
    def interrupt():
        if finished_steps(base, "cluster", containing='"iterations"') > checkpoints:
            raise KeyboardInterrupt

    write_text(base / "crit_orig/day_0", ROWS)
    mill.prepare(part_rows=200)
    monkeypatch.setattr(sizing, "SMALL_BYTES", 0)
    scratch, seen = base / ".clickmill/scratch", []
    for _ in range(2):
        checkpoints = finished_steps(base, "cluster", containing='"iterations"')
        with WatchedClient(client, interrupt) as interrupting, pytest.raises(KeyboardInterrupt):
            mill.cluster(memory_limit="200MB", labels=True, client=interrupting)
        seen.append(write_times(scratch))
    assert seen[0] == seen[1]
    write(next(scratch.rglob("*.rows")), b"garbled")
    mill.cluster(memory_limit="200MB")
    assert_clusters(base)


def test_cluster_needs_whole_prepared_rows(mill, base):
    with pytest.raises(WorkspaceError, match="no prepared rows"):
        mill.cluster()
    write_text(base / "crit_orig/day_0", ROWS)
    mill.prepare(part_rows=500)
    (base / "crit_parquet/day_000000-000001.parquet").unlink()
    with pytest.raises(WorkspaceError, match=r"000001\.parquet is missing or changed"):
        mill.cluster()


def test_another_tools_parquet_is_clustered_and_never_changed(mill, base, tmp_path):
    table = pa.Table.from_pandas(oracle.prepared(ROWS), preserve_index=False)
    for number, (start, stop) in enumerate([(0, 0), (0, 3), (3, 1050), (0, 0)]):
        write_parquet(base / f"crit_parquet/part.{number}.parquet", table[start:stop])
    before = write_times(base / "crit_parquet")
    mill.cluster(labels=True)
    assert_clusters(base)
    with pytest.raises(WorkspaceError, match="Will not write"):
        mill.prepare(write_text(tmp_path / "day_0", ROWS))
    assert write_times(base / "crit_parquet") == before


def test_another_tools_file_that_changed_with_its_size_and_time_is_clustered_again(mill, base):
    path, values = base / "crit_parquet/part.0.parquet", np.arange(100.0)
    plain = {"compression": "none", "use_dictionary": False}
    before = write_parquet(path, pa.table({"I1": values}), **plain).stat()
    mill.cluster(k=1, columns="I1")
    write_parquet(path, pa.table({"I1": values + 100}), **plain)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert json.loads(mill.cluster().path.read_text())["centers"] == [[149.5]]
