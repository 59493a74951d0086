"""`assign` and `Clusters.assign` give raw rows the clusters that `cluster` gave them."""

import json
import shutil

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, UsageError, WorkspaceError
from clickmill.jobs.row_output import chunks
from tests.support import oracle, shop
from tests.support.commands import contents, last_log
from tests.support.rows import as_table, as_text, make_rows, write, write_text
from tests.support.segments import labels_of

ROWS = make_rows(900)
MIXED = {"k": 5, "columns": "I1,I2,I3,C1,C2", "missing": "flag"}


@pytest.mark.parametrize(
    "options",
    [{}, MIXED, {"algorithm": "dbscan", "eps": 0.3, "columns": "I1,I4,I5", "sample": 500}],
)
def test_labels_stay_the_same_after_the_workspace_is_fitted_again(mill, base, tmp_path, options):
    mill.prepare(write_text(tmp_path / "day_0", ROWS), min_count=2)
    result = mill.cluster(name="mine", labels=True, **options)
    expected = labels_of(result)
    assert len(set(expected)) > 2
    mill.prepare(write_text(tmp_path / "day_1", make_rows(500, 1)), replace=True, min_count=40)
    before = contents(base, [""])
    unlabelled = write_text(tmp_path / "new", ROWS.drop(columns="label"))
    assert mill.assign(unlabelled, out=tmp_path / "out.parquet").rows == 900
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == {"cluster": expected.tolist()}
    assert contents(base, [""]) == before

    shutil.move(base / "clusters", tmp_path / "copy")
    shutil.rmtree(base)
    clusters = clickmill.Clusters.load(tmp_path / "copy/mine.json")
    assert (clusters.assign(as_table(ROWS)) == expected).all()
    only_needed = pa.Table.from_pandas(ROWS[list(clusters.columns)])
    assert (clusters.assign(only_needed) == expected).all()
    assert len(clusters.assign(only_needed[:0])) == 0
    with pytest.raises(DataError, match="I1"):
        clusters.assign(only_needed.drop_columns("I1"))


def test_kaggles_id_and_other_columns_are_kept(mill, real_data, tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "PART_ROWS", 300)
    result = mill.run(real_data / "kaggle_train_tiny_id_crlf.csv", labels=True).cluster
    paths = [
        real_data / "kaggle_train_tiny_id_crlf.csv",
        real_data / "kaggle_test_tiny_id_nolabel_crlf.csv",
    ]
    mill.assign(paths, out=tmp_path / "out.csv", keep="Id,label,i3,C6")
    found = pd.read_csv(tmp_path / "out.csv", dtype={"C6": str})
    raw = pd.concat(pd.read_csv(path, dtype={"C6": str}) for path in paths)
    expected = raw.rename(columns={"Label": "label"})[["Id", "label", "I3", "C6"]]
    pd.testing.assert_frame_equal(found.drop(columns="cluster"), expected.reset_index(drop=True))
    assert (found["cluster"][: result.rows] == labels_of(result)).all()


def test_bad_row_keeps_its_place(mill, tmp_path):
    expected = labels_of(mill.run(write_text(tmp_path / "day_0", ROWS), labels=True).cluster)
    path = write(tmp_path / "bad", as_text(ROWS[:2]) + b"1\tx\n" + as_text(ROWS[2:5]) + b"2\n")
    with pytest.raises(DataError, match="line 3"):
        mill.assign(path, out=tmp_path / "out.csv")
    assert mill.assign(path, out=tmp_path / "out.csv", bad_rows="null").rejected_rows == 2
    found = pd.read_csv(tmp_path / "out.csv")["cluster"].fillna(-9)
    assert found.tolist() == [*expected[:2], -9, *expected[2:5], -9]


def test_own_log_with_a_join_needs_only_the_clustered_columns(mill, base, tmp_path):
    rows = shop.make_rows(600, 1)
    day = shop.write_csv(tmp_path / "day_0.csv", rows)
    mill.prepare(day, schema=shop.write_schema(tmp_path))
    with pytest.raises(UsageError, match="cannot take history, because it holds lists"):
        mill.cluster(columns="price,history")
    result = mill.cluster(
        k=4, columns="unit_price,price,where_when,item,time_hour", missing="flag", labels=True
    )
    (tmp_path / "items.dat").unlink()
    shutil.rmtree(base / ".clickmill/tables")
    slim = [
        {name: row[name] for name in row if name not in ("history", "clicked", "rating")}
        for row in rows
    ]
    mill.assign(
        shop.write_csv(tmp_path / "slim.csv", slim), out=tmp_path / "out.parquet", keep="quantity"
    )
    found = pd.read_parquet(tmp_path / "out.parquet")
    assert list(found) == ["request", "quantity", "cluster"]
    assert found["request"].tolist() == [row["request"] for row in rows]
    assert (found["cluster"][found["quantity"] != "0"] == labels_of(result)).all()
    assert (
        clickmill.Clusters.load(result.path).assign(pa.Table.from_pylist(slim)) == found["cluster"]
    ).all()


def test_unlabelled_day_is_named_with_the_command_that_labels_it(mill, base, tmp_path):
    days = [
        write_text(tmp_path / "day_0", ROWS),
        write_text(tmp_path / "day_1", ROWS[oracle.NAMES[1:]]),
    ]
    mill.run(days)
    assert "The clusters leave out day_1" in last_log(base)
    assert "`clickmill assign INPUT --clusters kmeans" in last_log(base)


def test_mistakes_are_named_and_nothing_is_overwritten(mill, base, tmp_path):
    day, out = write_text(tmp_path / "day_0", ROWS), tmp_path / "out.csv"
    with pytest.raises(WorkspaceError, match="Run `clickmill cluster` first"):
        mill.assign(day, out=out)
    mill.run(day)
    dbscan = mill.cluster(algorithm="dbscan").path
    with pytest.raises(WorkspaceError, match="Name one of dbscan, kmeans"):
        mill.assign(day, out=out, clusters="other")
    with pytest.raises(DataError, match="--keep names Id"):
        mill.assign(day, out=out, keep="Id")
    with pytest.raises(DataError, match="is prepared already"):
        mill.assign(base / "crit_parquet", out=out)
    out.write_text("note,cluster\nmine,1\n")
    with pytest.raises(WorkspaceError, match="is there already"):
        mill.assign(day, out=out)
    assert out.read_text() == "note,cluster\nmine,1\n"

    write(base / "clusters/dbscan-model/cores.arrays", b"garbled")
    with pytest.raises(WorkspaceError, match=r"cores\.arrays is missing or damaged"):
        clickmill.Clusters.load(dbscan)
    assert not list(tmp_path.glob(".*.pieces"))


def test_edited_clustering_is_refused(mill, tmp_path):
    path = mill.run(write_text(tmp_path / "day_0", ROWS), **MIXED).cluster.path
    for edit in [
        lambda document: document["centers"][0].pop(),
        lambda document: document["centers"][0].__setitem__(0, 1e300),
        lambda document: document["space"]["categories"][0]["values"].__setitem__(0, "zz"),
        lambda document: document["space"]["numbers"][0].update(learned={}),
        lambda document: document["space"]["numbers"][0].update(present=[0, 0]),
        lambda document: document.update(space={"numbers": []}, centers=[[]] * 5),
    ]:
        document = json.loads(path.read_text())
        edit(document)
        with pytest.raises(WorkspaceError, match="is damaged"):
            clickmill.Clusters.load(write(tmp_path / "edited.json", json.dumps(document).encode()))
