"""Jobs accept Parquet that dask_main.py or another tool wrote, and that script's flags work."""

import gzip
import json
import shutil
import statistics

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import clickmill
from tests.support import oracle
from tests.support.commands import clickmill_command, write_times
from tests.support.rows import as_table, as_text, make_rows, write, write_parquet, write_text

ROWS = make_rows(900)


def write_as_the_script_did(base):
    """Writes a crit_parquet/ like that of dask_main.py.

    It has normalized float64 columns, hashes as signed integers with nulls, and NVTabular's other
    files.
    """
    table = oracle.prepared(ROWS)[[*oracle.DENSE, "label"]]
    for name in oracle.CATEGORICAL:
        signed = ROWS[name].map(lambda cell: (int(cell, 16) + 2**31) % 2**32 - 2**31, "ignore")
        table.insert(0, name, pd.array(signed, "Int32"))
    table.loc[:4, "I3"] = [np.nan, -0.0, 0.0, 1e-44, -3e38]
    table["I4"] = 0.0
    for day, rows in enumerate([table[:500], table[500:]]):
        parquet = pa.Table.from_pandas(rows, preserve_index=False)
        write_parquet(base / f"crit_parquet/day_{day}.parquet", parquet, row_group_size=200)
    for name in "_metadata", "_file_list.txt", "_metadata.json", "schema.pbtxt":
        write(base / "crit_parquet" / name, b"PAR1" if name == "_metadata" else b"{}")
    return table


def assert_clustered(base, table):
    found = json.loads((base / "clusters/kmeans.json").read_text())
    labels, inertia = oracle.nearest(table[found["columns"]].fillna(0), found["centers"])
    assert found["sizes"] == np.bincount(labels).tolist()
    assert found["inertia"] == pytest.approx(inertia, rel=1e-4)
    return found


def test_float_after_many_integer_rows_shows_that_they_are_normalized(mill, base):
    for part, value in enumerate([0.0, 0.5]):
        table = as_table(ROWS).set_column(1, "I1", pa.array([0.0] * 899 + [value]))
        write_parquet(base / f"crit_parquet/part.{part}.parquet", table)
    found = json.loads(mill.stats().path.read_text())
    assert (found["normalized"], found["columns"]["I1"]["max"]) == (True, 0.5)


def test_normalized_parquet_is_described_as_it_is(mill, base):
    table = write_as_the_script_did(base)
    before = write_times(base / "crit_parquet")
    result = mill.run(part_rows=300, columns="I1,I2,I4")
    assert result.prepare is None
    assert_clustered(base, table)
    stats = json.loads(result.stats.path.read_text())
    assert (stats["normalized"], stats["clicks"]) == (True, ROWS["label"].sum())
    for name in oracle.DENSE:
        values = table[name].astype(np.float32).astype(float)
        figures = {"nulls": values.isna().sum(), "distinct": values.nunique()}
        expected = oracle.describe_dense(values) | {"mean": statistics.mean(values.dropna())}
        assert stats["columns"][name] == stats["columns"][name] | expected | figures, name
        assert sum(each["rows"] for each in stats["columns"][name]["histogram"]) == values.count()
    assert stats["columns"]["C1"]["top"][0]["value"] == oracle.ranked(ROWS["C1"])[0][0]
    assert write_times(base / "crit_parquet") == before
    assert mill.run().stats.reused


def test_raw_parquet_under_the_hubs_names_is_taken_with_its_nulls(mill, base):
    write_parquet(base / "crit_parquet/part.0.parquet", as_table(ROWS))
    mill.run(columns="I1,I9")
    oracle.assert_stats(base, {"crit_parquet": ROWS})
    assert_clustered(base, ROWS)


@pytest.mark.slow
def test_copy_of_another_workspaces_parquet_is_taken(mill, base, client, tmp_path):
    clickmill.prepare(write_text(tmp_path / "day_0", ROWS), base_dir=tmp_path / "a", client=client)
    shutil.copytree(tmp_path / "a/crit_parquet", base / "crit_parquet")
    columns = json.loads(mill.run().stats.path.read_text())["columns"]
    assert columns["I1"]["std"] == pytest.approx(1)


def test_raw_days_beside_it_are_described_and_not_prepared(mill, base):
    table = write_as_the_script_did(base)
    write_text(base / "crit_orig/day_0", ROWS)
    assert mill.run(columns="I1").prepare is None
    oracle.assert_stats(base, {"day_0": ROWS})
    assert_clustered(base, table)
    with pytest.raises(clickmill.WorkspaceError, match="Will not write"):
        mill.run(min_count=3)


@pytest.mark.parametrize("change", ["dense alone", "64-bit hashes"])
def test_run_clusters_what_stats_cannot_describe(mill, base, change):
    table = oracle.prepared(ROWS)
    if change == "dense alone":
        table = table[oracle.DENSE]
    else:
        table["C1"] += 1 << 40
    write_parquet(
        base / "crit_parquet/a.parquet", pa.Table.from_pandas(table, preserve_index=False)
    )
    assert mill.run().stats is None
    assert_clustered(base, table)
    with pytest.raises(clickmill.DataError, match="needs only its dense columns"):
        mill.stats()


def test_infinite_value_is_named(mill, base):
    table = oracle.prepared(ROWS)
    table.loc[7, "I2"] = -np.inf
    write_parquet(base / "crit_parquet/a.parquet", pa.Table.from_pandas(table))
    with pytest.raises(clickmill.DataError, match="column I2: a value is infinite"):
        mill.stats()


@pytest.fixture
def dask_main(base, client):
    where = "--base-dir", base, "--scheduler", client.scheduler.address
    return lambda *flags, **options: clickmill_command("dask-main", *where, *flags, **options)


@pytest.mark.slow
def test_flags_of_the_script_download_unpack_convert_and_cluster(dask_main, base, web):
    days = [make_rows(300, seed) for seed in range(3)]
    for number, rows in enumerate(days):
        web.files[f"/day_{number}.gz"] = gzip.compress(as_text(rows))

    def raw_days():
        return sorted(path.name for path in (base / "crit_orig").glob("[!.]*"))

    dask_main("--download-criteo", "True", "--source", web.url)
    assert raw_days() == ["day_0.gz", "day_1.gz"]
    dask_main("--download-criteo", "true", "--number-days", 3, "--source", web.url)
    dask_main("--decompress-criteo", "True", "--download-criteo", "False")
    assert raw_days() == ["day_0", "day_1", "day_2"]
    assert "no prepared rows" in dask_main("--decompress-criteo", "False", status=1).stderr
    dask_main("--parquet-prepared", "False", "--slurm", "False", "--gpus-per-node", 4)
    oracle.assert_workspace(base, pd.concat(days, ignore_index=True))
    found = assert_clustered(base, pd.read_parquet(base / "crit_parquet"))
    assert (len(found["centers"]), found["seed"]) == (8, 100)


@pytest.mark.slow
def test_script_leaves_its_own_parquet_alone(dask_main, base):
    table = oracle.prepared(ROWS)
    write_parquet(base / "crit_parquet/day_0.parquet", pa.Table.from_pandas(table))
    write_text(base / "crit_orig/day_0", ROWS)
    dask_main("--parquet-prepared", "False", "--clustering-algorithm", "KMeans")
    assert_clustered(base, table)
    assert "not in one" in clickmill_command("dask-main", "--slurm", "True", status=2).stderr
    dask_main("--parquet-prepared", "maybe", status=2)
