"""A saved Transform loads on its own, and gives the same rows as `prepare`."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, Transform, WorkspaceError
from clickmill.arrays import SeenCounts
from clickmill.transform import first_seen, look_up, vocabulary
from clickmill.transform.keys import KeyMapper
from clickmill.transform.rules import Categorical
from tests.support import oracle
from tests.support.rows import as_table, make_rows, write_text

ROWS = make_rows(800)


@pytest.fixture(scope="module")
def fitted(tmp_path_factory, client):
    base = tmp_path_factory.mktemp("fitted")
    write_text(base / "crit_orig/day_0", ROWS)
    clickmill.prepare(base_dir=base, client=client, min_count=2)
    return base


def test_apply_equals_the_batch_result_in_any_chunks(fitted):
    transform, table = Transform.load(fitted / "transform"), as_table(ROWS)
    batch = pq.read_table(fitted / "crit_parquet")
    assert transform.apply(table).equals(batch)
    assert transform.apply(pa.concat_tables([table[:5], table[5:5], table[5:]])).equals(batch)
    assert transform.apply(table[77:78]).equals(batch[77:78])
    assert transform.apply(table[:0]).equals(batch[:0])


def test_apply_takes_output_names_integers_and_no_label(fitted):
    rows = make_rows(50, seed=9).drop(columns="label").assign(C3=None, I3=None)
    columns = {name: pa.array(rows[name]) for name in reversed(rows.columns)}
    for name, kind in ("C1", pa.uint32()), ("C2", pa.int32()):
        hashes = [cell and int(cell, 16) for cell in columns[name].to_pylist()]
        columns[name] = pa.array(hashes, pa.uint32()).view(kind)
    columns["C4"] = columns["C4"].dictionary_encode()
    found = Transform.load(fitted / "transform").apply(pa.table(columns))
    rows = rows.astype({"C3": "string", "I3": "Int64"})
    oracle.assert_prepared(found, oracle.prepared(rows, ROWS, min_count=2))


def test_apply_names_the_bad_cell(fitted):
    rows = ROWS[:9].copy()
    rows.loc[6, "C2"] = "nonsense"
    table = pa.concat_tables([as_table(rows[:4]), as_table(rows[4:])])
    with pytest.raises(DataError, match='row 7, column C2: "nonsense"'):
        Transform.load(fitted / "transform").apply(table)


def test_moved_transform_loads_without_dask(fitted, tmp_path):
    shutil.copytree(fitted / "transform", tmp_path / "moved")
    pq.write_table(as_table(ROWS[:1]), tmp_path / "row.parquet")
    program = """
import sys, clickmill, pyarrow.parquet as pq
row = clickmill.Transform.load("moved").apply(pq.ParquetFile("row.parquet").read())
assert not {"dask", "distributed"} & set(sys.modules)
print(row.to_pylist())
"""
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.strip() == str(pq.read_table(fitted / "crit_parquet")[:1].to_pylist())


def test_vocabularies_decode_the_ids_and_their_counts_add_up(fitted):
    ids = pd.read_parquet(fitted / "crit_parquet")
    described = json.loads((fitted / "transform/transform.json").read_text())["categorical"]
    for name in oracle.CATEGORICAL:
        table = pd.read_parquet(fitted / f"transform/vocab/{name}.parquet")
        assert list(table.columns) == ["id", "value", "count"]
        assert table["id"].tolist() == list(range(3, described[name]["ids"]))
        kept = ids[name] >= 3
        assert table["value"][ids[name][kept] - 3].tolist() == ROWS[name][kept].tolist()
        reserved = [0, described[name]["missing_rows"], described[name]["rare_rows"]]
        assert np.bincount(ids[name]).tolist() == reserved + table["count"].tolist()


def test_damaged_absent_and_newer_transforms_are_refused(fitted, tmp_path):
    with pytest.raises(WorkspaceError, match="is not a Transform"):
        Transform.load(tmp_path)
    folder = shutil.copytree(fitted / "transform", tmp_path / "copy")
    look_up = folder / "lookup/C5.npy"
    look_up.write_bytes(look_up.read_bytes()[:-4] + b"\xff" * 4)
    with pytest.raises(WorkspaceError, match=r"C5\.npy is missing or damaged"):
        Transform.load(folder)
    (folder / "transform.json").write_text('{"format": 99}')
    with pytest.raises(WorkspaceError, match="format version 99"):
        Transform.load(folder)


@pytest.mark.parametrize("by", ["frequency", "first-seen"])
@pytest.mark.parametrize("span", [40_000, 2**32])
@pytest.mark.parametrize("limits", [(1, 0), (3, 0), (1, 9_000), (1, 3), (10**12, 0)])
def test_vocabulary_built_range_by_range_equals_one_sort(tmp_path, monkeypatch, by, span, limits):
    monkeypatch.setattr(vocabulary, "BATCH_ENTRIES", 1000)
    monkeypatch.setattr(look_up, "BATCH_PREFIXES", 1000)
    monkeypatch.setattr(first_seen, "BATCH_SIZE", 1000)
    random = np.random.default_rng(span)
    keys = np.unique(random.integers(0, span, 30_000, np.uint32))
    rows, firsts = random.zipf(1.5, len(keys)).clip(max=2**33), random.permutation(99_000)
    ranges = [
        SeenCounts(*(each[at : at + 7000] for each in (keys, rows, rows, firsts[: len(keys)])))
        for at in range(0, len(keys), 7000)
    ]
    paths = tmp_path / "table.parquet", tmp_path / "look-up.npy"
    key_mapper = KeyMapper(Categorical(by, *limits), None, {})
    built = vocabulary.build_vocabulary(ranges, 5, key_mapper, paths, tmp_path / "scratch")

    order = np.lexsort((keys, -rows))[: (rows >= limits[0]).sum()][: (limits[1] or 10**9) - 3]
    order = order[np.argsort(firsts[order])] if by == "first-seen" else order
    table = pq.read_table(paths[0]).to_pydict()
    assert table["value"] == [f"{key:08x}" for key in keys[order]]
    assert table["count"] == rows[order].tolist()
    rare_rows = rows.sum() - rows[order].sum()
    assert built == vocabulary.Vocabulary(len(order) + 3, len(order), 5, rare_rows)
    ids = dict(zip(keys[order].tolist(), range(3, built.ids), strict=True))
    asked = np.concatenate([keys, keys + np.uint32(1), np.array([0, 2**32 - 1], np.uint32)])
    found = look_up.LookUp.open(paths[1], built.values).find_ids(asked, 2)
    assert found.tolist() == [ids.get(key, 2) for key in asked.tolist()]
