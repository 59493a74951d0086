"""`prepare --grow` appends ids to the vocabularies, and leaves all earlier rows as they are."""

import json
import shutil
import sys

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, UsageError, WorkspaceError
from clickmill.transform import look_up, text_vocabulary
from tests.support import growing, oracle, recipes, shop
from tests.support.commands import Command, contents, last_log, write_times
from tests.support.growing import DAYS, MIN_COUNT, day_files, read_day, write_days
from tests.support.rows import as_table, write, write_text


@pytest.fixture
def logs(tmp_path):
    return write_days(tmp_path / "logs", range(5))


@pytest.fixture
def grown(mill, logs):
    """Fits on day 0, and grows on day 1."""
    mill.prepare(logs[0], grow=True, min_count=MIN_COUNT, part_rows=120)
    return mill.prepare(logs[1], part_rows=120)


def format_of(path):
    return json.loads(path.read_text())["format"]


@pytest.mark.parametrize("max_vocab", [pytest.param(None, marks=pytest.mark.extended), 14])
def test_new_values_get_the_next_ids_and_old_rows_stay(mill, base, logs, max_vocab, monkeypatch):
    monkeypatch.setattr(look_up, "BATCH_KEYS", 4)
    mill.prepare(logs[0], grow=True, min_count=MIN_COUNT, max_vocab=max_vocab)
    first_files = write_times(base / "crit_parquet")
    logs[0].unlink()
    mill.prepare(logs[1])
    result = mill.prepare(logs[2:4])

    steps = [DAYS[0], DAYS[1], pd.concat(DAYS[2:4])]
    growing.assert_vocabularies(base / "transform", steps, max_vocab)
    assert first_files.items() <= write_times(base / "crit_parquet").items()
    for number, step_count in enumerate([1, 2, 3, 3]):
        expected = growing.prepared(DAYS[number], steps[:step_count], max_vocab)
        oracle.assert_prepared(read_day(base, number), expected)
    applied = clickmill.Transform.load(base / "transform").apply(as_table(DAYS[0]))
    oracle.assert_prepared(applied, growing.prepared(DAYS[0], steps, max_vocab))

    before, after = (
        sum(map(len, growing.vocabularies(some, max_vocab).values())) for some in (steps[:2], steps)
    )
    assert (result.grow, result.new_values) == (True, after - before)
    assert result.fit_days == ("day_0", "day_1", "day_2", "day_3")
    assert mill.prepare().reused
    table = base / "transform/vocab/C1.parquet"
    assert pl.read_parquet(table).rows() == duckdb.sql(f"FROM '{table}'").fetchall()
    assert pl.read_parquet(table).height == pq.read_metadata(table).num_rows


def test_only_a_workspace_that_uses_growth_gets_the_newer_formats(mill, base, logs):
    manifest, transform = base / ".clickmill/manifest.json", base / "transform/transform.json"
    mill.prepare(logs[0], grow=False, keep_last=0)
    before = contents(base)
    assert (format_of(manifest), format_of(transform)) == (3, 2)
    assert mill.prepare(grow=True).reused
    assert contents(base) == before
    mill.prepare(logs[1])
    assert (format_of(manifest), format_of(transform)) == (4, 4)


def test_a_lost_file_of_an_earlier_generation_gets_its_bytes_back(mill, base, logs, grown):
    mill.prepare(logs[2])
    before = contents(base)
    day_files(base, 0)[1].unlink()
    day_files(base, 1)[0].unlink()
    mill.prepare()
    assert contents(base) == before


def test_no_grow_freezes_the_ids_and_only_other_options_fit_again(mill, base, logs, grown):
    before = contents(base, ["transform"])
    assert mill.prepare(min_count=MIN_COUNT, recipe="default", fit_days="all").reused
    assert not mill.prepare(logs[2], grow=False).grow
    assert contents(base, ["transform"]) == before
    oracle.assert_prepared(read_day(base, 2), growing.prepared(DAYS[2], DAYS[:2]))
    mill.prepare(min_count=2)
    assert "is fitted again" in last_log(base)
    oracle.assert_workspace(base, pd.concat(DAYS[:3]), min_count=2)


@pytest.mark.slow
def test_a_damaged_grown_transform_is_fitted_again_only_on_request(mill, base, grown):
    (base / "transform/lookup/C1.npy").unlink()
    before = contents(base)
    with pytest.raises(WorkspaceError, match="--refit"):
        mill.prepare()
    assert contents(base) == before
    mill.prepare(refit=True)
    oracle.assert_workspace(base, pd.concat(DAYS[:2]), min_count=MIN_COUNT)
    assert mill.prepare(refit=True).reused


@pytest.mark.parametrize(
    ("options", "message"),
    [({"recipe": "bars-x4"}, 'rare = "last"'), ({"engine": "nvtabular"}, "--engine native")],
)
def test_what_cannot_grow_is_refused_and_forgotten(mill, logs, options, message):
    with pytest.raises(UsageError, match=message):
        mill.prepare(logs[0], grow=True, **options)
    assert not mill.prepare(logs[0]).grow


def test_a_log_grows_its_texts_lists_and_crosses_but_not_its_encodings(
    mill, base, tmp_path, monkeypatch
):
    monkeypatch.setattr(text_vocabulary, "BATCH_ENTRIES", 4)
    days = [shop.make_rows(count, seed) for seed, count in enumerate([30, 120, 300])]
    paths = [shop.write_csv(tmp_path / f"day_{n}.csv", rows) for n, rows in enumerate(days)]
    recipe = write(tmp_path / "recipe.toml", b'[columns.item]\nadd = ["count"]')
    schema = shop.write_schema(tmp_path)
    mill.prepare(paths[0], schema=schema, recipe=recipe, min_count=shop.MIN_COUNT, grow=True)
    mill.prepare(paths[1])
    mill.prepare(paths[2])

    days = [shop.kept(rows) for rows in days]
    expected = shop.expected_columns(days[2], days[0])
    for names in (
        ["item", "history"],
        *([name] for name in ("country", "genres", "time_hour", "time_weekday", "where_when")),
    ):
        counts = [pair for rows in days for pair in shop.count_values(rows, *names)]
        values = list(dict.fromkeys(value for value, count in counts if count >= shop.MIN_COUNT))
        table = pq.read_table(base / f"transform/vocab/{names[0]}.parquet")
        assert table["value"].to_pylist() == values
        ids = {None: 1} | {value: number for number, value in enumerate(values, 3)}
        for name in names:
            expected[name] = [
                [ids.get(item, 2) for item in cell] if isinstance(cell, list) else ids.get(cell, 2)
                for cell in (row[name] for row in days[2])
            ]
    fitted_counts = dict(shop.count_values(days[0], "item"))
    expected["item_count"] = [fitted_counts.get(row["item"], 0) for row in days[2]]
    shop.assert_columns_equal(read_day(base, 2), expected)
    before = contents(base)
    day_files(base, 1)[0].unlink()
    mill.prepare()
    assert contents(base) == before


@pytest.mark.slow
@pytest.mark.parametrize(
    "recipe", ["torchrec", pytest.param("dlrm", marks=pytest.mark.extended), "hash"]
)
def test_other_recipes_grow_in_their_own_order(mill, base, logs, recipe):
    mill.prepare(logs[0], recipe=recipe, grow=True)
    mill.stats(logs[1])  # These counts lack the first rows.
    mill.prepare(logs[2])
    expected = recipes.REFERENCES[recipe](DAYS[2], pd.concat(DAYS[:3], ignore_index=True))
    found = read_day(base, 2).to_pandas()
    recipes.assert_rows(found[oracle.CATEGORICAL], expected[oracle.CATEGORICAL])


@pytest.mark.slow
def test_a_given_transform_grows_as_a_copy(mill, base, logs, tmp_path):
    given = clickmill.prepare(logs[0], base_dir=tmp_path / "other", min_count=MIN_COUNT).transform
    before = contents(given.parent)
    mill.prepare(logs[1], transform=given, grow=True)
    mill.prepare(logs[2], transform=given, grow=True)
    assert contents(given.parent) == before
    shutil.rmtree(given)
    mill.prepare(logs[3])
    growing.assert_vocabularies(base / "transform", DAYS[:4])
    oracle.assert_prepared(read_day(base, 1), growing.prepared(DAYS[1], DAYS[:2]))


@pytest.mark.slow
def test_unlabelled_and_corrupt_days_add_no_values(mill, base, logs, grown):
    before = contents(base, ["transform"])
    with pytest.raises(DataError):
        mill.prepare(write(logs[3], logs[3].read_bytes() + b"1\tbroken\n"))
    mill.prepare(write_text(logs[2], DAYS[2].drop(columns="label")))
    assert contents(base, ["transform"]) == before
    expected = growing.prepared(DAYS[2].drop(columns="label"), DAYS[:2])
    oracle.assert_prepared(read_day(base, 2, "crit_parquet_unlabelled"), expected)


@pytest.mark.slow
def test_an_edited_day_grows_the_transform_and_is_written_again(mill, base, logs, grown):
    write_text(logs[0], DAYS[3])
    assert mill.run(k=2).prepare.new_values
    steps = [*DAYS[:2], DAYS[3]]
    oracle.assert_prepared(read_day(base, 0), growing.prepared(DAYS[3], steps))
    oracle.assert_prepared(read_day(base, 1), growing.prepared(DAYS[1], steps[:2]))
    oracle.assert_stats(base, {"day_0": DAYS[3], "day_1": DAYS[1]})
    assert mill.run().prepare.reused


@pytest.mark.slow
def test_cluster_labels_are_those_that_assign_gives_the_raw_rows(mill, base, logs, grown, tmp_path):
    mill.cluster(columns="C1", k=6, labels=True)
    assigned = mill.assign(logs[:2], out=tmp_path / "clusters.parquet").path
    labels = pq.read_table(base / "clusters/kmeans-labels")["cluster"]
    np.testing.assert_array_equal(pq.read_table(assigned)["cluster"], labels)


KILLED_PREPARE = """
import os, pathlib, signal, sys
import clickmill

base, logs, renames_left = sys.argv[1], sys.argv[2], [int(sys.argv[3])]

def kill_at_a_rename(event, _):
    if event == "os.rename":
        renames_left[0] -= 1
        if renames_left[0] == 0:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_a_rename)
clickmill.prepare(logs, base_dir=base, keep_last=3, quiet=True)
"""


@pytest.mark.parametrize(
    "stride",
    [pytest.param(83, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.extended)],
)
def test_rerun_after_a_kill_at_any_point_gives_the_same_bytes(base, logs, grown, tmp_path, stride):
    def finished(folder):
        clickmill.prepare(logs[0].parent, base_dir=folder, keep_last=3)
        names = "crit_parquet", "transform", ".clickmill/counts", ".clickmill/residuals"
        return contents(folder, names)

    expected = finished(shutil.copytree(base, tmp_path / "whole"))
    for renames in range(stride, 10_000, stride):
        copy = shutil.copytree(base, tmp_path / f"killed-{renames}")
        program = [sys.executable, "-c", KILLED_PREPARE]
        command = Command(copy, logs[0].parent, renames, program=program).finish(None)
        assert finished(copy) == expected, renames
        if command.process.returncode == 0:
            break
    assert renames > stride
