"""The prepared Parquet and the statistics agree with an independent calculation."""

import gzip
import json

import dask.dataframe as dd
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, UsageError
from tests.support import oracle
from tests.support.commands import contents
from tests.support.rows import (
    as_text,
    make_rows,
    with_cell,
    write,
    write_gzip,
    write_hub,
    write_text,
)

ROWS = make_rows(900)


@pytest.mark.parametrize(
    "name", ["tb_day0_head1000.gz", "kaggle_train_head10k.tsv", "kaggle_test_head10k_nolabel.tsv"]
)
def test_real_rows_equal_an_independent_calculation(mill, base, real_data, name):
    rows = oracle.read_text(real_data / name, oracle.NAMES["nolabel" in name :])
    result = mill.run(real_data / name)
    assert (result.rows, result.synthetic, sum(result.cluster.sizes)) == (
        len(rows),
        False,
        len(rows),
    )
    oracle.assert_workspace(base, rows)
    oracle.assert_stats(base, {name.split(".")[0]: rows})


def test_real_rows_that_lost_their_trailing_tabs_are_refused(mill, real_data):
    lines = (real_data / "kaggle_paddle_a.tsv").read_text().splitlines()
    first = next(n for n, line in enumerate(lines, 1) if line.count("\t") != 39)
    with pytest.raises(DataError, match=rf"kaggle_paddle_a\.tsv, line {first}, column C2"):
        mill.prepare(real_data / "kaggle_paddle_a.tsv")


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, pytest.param(2, marks=pytest.mark.extended)])
def test_any_format_and_part_size_gives_the_same_values(tmp_path, client, seed):
    random = np.random.default_rng(seed)
    days = {f"day_{n}": make_rows(int(random.integers(1, 500)), seed + n) for n in (2, 10)}
    recipe = {"min_count": int(random.integers(1, 6)), "max_vocab": [None, 9][seed % 2]}
    writers = {
        "text": write_text,
        "gzip": write_gzip,
        "hub": lambda path, rows: write_hub(path, rows, [len(rows) // 3]),
    }
    for form, writer in writers.items():
        inputs = [writer(tmp_path / "raw" / form / name, rows) for name, rows in days.items()]
        where = {"base_dir": tmp_path / form, "client": client}
        clickmill.run(inputs[::-1], part_rows=int(random.integers(30, 300)), k=3, **recipe, **where)
    oracle.assert_workspace(tmp_path / "text", pd.concat(days.values()), **recipe)
    oracle.assert_stats(tmp_path / "text", days)

    def values(form):
        centers = json.loads((tmp_path / form / "clusters/kmeans.json").read_text())["centers"]
        table = pq.read_table(tmp_path / form / "crit_parquet")
        return table, centers, contents(tmp_path / form, ["transform", "stats.json"])

    assert values("text") == values("gzip") == values("hub")


@pytest.mark.slow
def test_one_two_and_three_workers_write_identical_files(tmp_path):
    path = write_text(tmp_path / "day_0", ROWS)
    for workers in 1, 2, 3:
        clickmill.run(
            path, base_dir=tmp_path / str(workers), workers=workers, part_rows=150, labels=True
        )
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "3")
    oracle.assert_workspace(tmp_path / "1", ROWS)


def test_constant_missing_and_nearly_constant_columns(mill, base):
    rows = ROWS.copy()
    rows["I1"], rows["I2"], rows["C1"], rows["C2"] = 7, -3, "00000000", "ffffffff"
    rows["I3"] = 25304793 + np.arange(len(rows)) % 3 - 1
    rows.loc[:, ["I4", "C3", "C26"]] = pd.NA
    rows["I5"] = pd.array([5] * (len(rows) - 1) + [None], "Int64")
    write(base / "crit_orig/day_0", as_text(rows)[:-1])
    mill.run(part_rows=200)
    oracle.assert_workspace(base, rows)
    oracle.assert_stats(base, {"day_0": rows})
    found = pd.read_parquet(base / "crit_parquet")[["I1", "I2", "I4", "C1", "C2", "C3"]]
    assert found.drop_duplicates().to_numpy().tolist() == [[0, 0, 0, 3, 3, 1]]


def test_single_row(mill, base):
    write_text(base / "crit_orig/day_0", ROWS[:1])
    with pytest.raises(DataError, match="8 clusters need at least as many rows, and there are 1"):
        mill.run(min_count=1)
    oracle.assert_workspace(base, ROWS[:1], min_count=1)
    oracle.assert_stats(base, {"day_0": ROWS[:1]})
    assert mill.run(k=1).cluster.inertia == 0


def test_max_vocab_counts_the_reserved_ids(mill, base, tmp_path):
    rows = ROWS[:25].assign(C1=pd.array(["00000001", None, "00000003", "00000004", "00000003"] * 5))
    write_text(base / "crit_orig/day_0", rows)
    write_text(base / "crit_orig/day_1", rows[:1].assign(C1="00000009"))
    mill.prepare(min_count=1, max_vocab=4, fit_days=0)
    assert pd.read_parquet(base / "crit_parquet")["C1"].tolist() == [2, 1, 3, 2, 3] * 5 + [2]


def test_fit_days_fits_on_some_and_applies_to_all(mill, base):
    for number in range(3):
        write_text(base / f"crit_orig/day_{number}", ROWS[number * 300 :][:300])
    assert mill.prepare(fit_days="0-1", min_count=3).fit_days == ("day_0", "day_1")
    oracle.assert_workspace(base, ROWS, fit=ROWS[:600], min_count=3)
    with pytest.raises(UsageError, match="7 names no day"):
        mill.prepare(fit_days="7")


def test_given_transform_is_applied_kept_and_can_be_left(mill, base, tmp_path, client):
    first = tmp_path / "first"
    clickmill.prepare(
        write_text(tmp_path / "day_0", ROWS[:500]), base_dir=first, client=client, min_count=2
    )
    mill.prepare(write_text(tmp_path / "day_1", ROWS[500:700]), transform=first / "transform")
    assert contents(base, ["transform"]) == contents(first, ["transform"])
    (first / "transform").rename(tmp_path / "elsewhere")
    mill.prepare(write_text(tmp_path / "day_2", ROWS[700:]))
    oracle.assert_workspace(base, ROWS[500:], fit=ROWS[:500], min_count=2)
    assert mill.prepare(min_count=4).transform_source is None
    oracle.assert_workspace(base, ROWS[500:], min_count=4)


def test_own_transform_freezes_the_fit(mill, base, tmp_path):
    mill.prepare(write_text(tmp_path / "day_0", ROWS[:500]))
    mill.prepare(write_text(tmp_path / "day_1", ROWS[500:]), transform=base / "transform")
    oracle.assert_workspace(base, ROWS, fit=ROWS[:500])
    assert mill.prepare().reused


def test_days_without_labels_stay_out_of_the_fit(mill, base):
    unlabelled = ROWS[600:].drop(columns="label")
    write_text(base / "crit_orig/test", unlabelled)
    mill.prepare()
    oracle.assert_workspace(base, unlabelled)
    write_text(base / "crit_orig/train", ROWS[:600])
    assert mill.run().cluster.rows == 600
    oracle.assert_workspace(base, ROWS[:600])
    found = pq.read_table(base / "crit_parquet_unlabelled")
    oracle.assert_prepared(found, oracle.prepared(unlabelled, ROWS[:600]))
    oracle.assert_stats(base, {"test": unlabelled, "train": ROWS[:600]})


def test_output_folder_opens_as_it_is_everywhere(mill, base):
    write_text(base / "crit_orig/day_10", ROWS[500:])
    write_gzip(base / "crit_orig/day_2.gz", ROWS[:500])
    folder = mill.prepare(part_rows=250).parquet
    names = sorted(path.name for path in folder.iterdir())
    assert names[:3] == [
        "day_000002-000000.parquet",
        "day_000002-000001.parquet",
        "day_000010-000000.parquet",
    ]
    expected = pq.read_table(folder).to_pandas()
    for found in (
        pd.read_parquet(folder),
        pl.read_parquet(folder).to_pandas(),
        duckdb.execute("from read_parquet(?)", [f"{folder}/*"]).df(),
        dd.read_parquet(folder).compute().reset_index(drop=True),
    ):
        pd.testing.assert_frame_equal(found, expected)


def test_first_bad_line_is_reported_and_nothing_looks_finished(mill, base, tmp_path):
    good = write_text(tmp_path / "day_0", ROWS)
    bad = write(tmp_path / "day_1", with_cell(ROWS, 400, "C7", b"oops") + b"junk\n" * 5000)
    with pytest.raises(DataError, match="day_1, line 400, column C7"):
        mill.run([good, bad], part_rows=100)
    assert {path.name for path in base.iterdir()} == {".clickmill", "runs"}


@pytest.mark.parametrize("content", [b"", b"\n\n", gzip.compress(b"", mtime=0), None])
def test_empty_input_gets_a_plain_error(mill, base, content):
    if content is None:
        write_hub(base / "crit_orig/day_0", ROWS[:0])
    else:
        write(base / "crit_orig/day_0", content)
    with pytest.raises(DataError, match="day_0 is empty"):
        mill.prepare()


def test_all_bad_options_are_reported_together(mill):
    with pytest.raises(UsageError) as error:
        mill.run(
            min_count=0,
            max_vocab=2,
            k=1.5,
            memory_limit="lots",
            colour=1,
            tol=-1,
            backend="tpu",
        )
    assert len(str(error.value).splitlines()) == 7
    with pytest.raises(UsageError, match="--min-count would have no effect"):
        mill.prepare(transform="t", min_count=3)
    with pytest.raises(DataError, match="There are no days"):
        mill.run()


def test_new_part_size_also_applies_to_a_very_short_counted_day(mill, base, tmp_path):
    mill.prepare(write_text(tmp_path / "day_0", make_rows(2)))
    mill.prepare(write_text(tmp_path / "day_1", make_rows(4, seed=1)), part_rows=1)
    assert [pq.read_metadata(path).num_rows for path in base.glob("crit_parquet/*")] == [1] * 6
