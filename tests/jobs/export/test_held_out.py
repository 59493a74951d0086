"""A split's Transform is fitted on its training rows, and those are kept apart from the others."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, Transform, UsageError
from tests.support import oracle
from tests.support.commands import contents
from tests.support.rows import as_table, make_rows, write, write_gzip, write_hub, write_text

ROWS = make_rows(600)
ROWS.loc[400:, "C1"] = "abcdef01"
DAYS = {"day_0": ROWS[:250], "day_1": ROWS[250:400], "day_2": ROWS[400:]}
OWN_RECIPE = b"""
[dense]
steps = [{ op = "clip", min = 0 }, { op = "log" }, { op = "min-max" }]
keep_nulls = true
[categorical]
order = "first-seen"
min_count = 3
missing = "zero"
rare_buckets = 4
[columns.I2]
steps = [{ op = "fill" }, { op = "clip", min = 0 }, { op = "log" }, { op = "standardize" }]
keep_nulls = false
missing_flag = true
[columns.C2]
order = "none"
missing = "null"
[columns.C3]
order = "none"
modulus = 50
"""


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def prepare(mill, base):
    def prepared(days=DAYS, **options):
        for name, rows in days.items():
            write_text(base / "crit_orig" / name, rows)
        mill.prepare(**options)

    return prepared


def drawn_rows(tmp_path, client, **options):
    """Returns the raw rows of each split, identified by row numbers that the recipe `raw` keeps."""
    base, out = tmp_path / "numbered", tmp_path / "numbers"
    day = write_text(tmp_path / "all", ROWS.assign(I1=range(len(ROWS))))
    clickmill.prepare(day, base_dir=base, client=client, recipe="raw")
    clickmill.export(base_dir=base, format="parquet", out=out, **options)
    return {each.name: ROWS.loc[pd.read_parquet(each)["I1"]] for each in out.iterdir()}


@pytest.mark.parametrize("has_raw_files", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_split_by_day_is_fitted_on_the_training_days(mill, prepare, base, out, has_raw_files):
    prepare(min_count=2, part_rows=120)
    if not has_raw_files:
        shutil.rmtree(base / "crit_orig")
    before = contents(base)
    mill.export(format="parquet", out=out, split="day", shuffle=True)
    valid = pq.read_table(out / "valid")
    oracle.assert_prepared(valid, oracle.prepared(ROWS[400:], ROWS[:400], min_count=2))
    assert set(valid["C1"].to_pylist()) == {2}
    assert len(pq.read_table(out)) == len(ROWS)
    applied = Transform.load(out / "_transform").apply(as_table(ROWS[400:]))
    np.testing.assert_allclose(applied.to_pandas(), valid.to_pandas(), atol=1e-6)
    assert contents(base) == before
    assert not list(base.glob(".clickmill/**/*.parquet"))
    assert mill.export(format="parquet", out=out, split="day", shuffle=True).reused


@pytest.mark.slow
def test_halves_equal_those_after_fit_days(mill, prepare, base, out, tmp_path):
    prepare()
    day = base / "crit_orig/day_1"
    write(day.with_suffix(".gz"), gzip.compress(day.read_bytes()))
    day.unlink()
    mill.prepare(part_rows=100)
    mill.decompress()  # The day's parts now differ from those of its prepared files.
    mill.export(format="csv", out=out, split="halves")
    mill.prepare(fit_days="0-1")
    mill.export(format="csv", out=tmp_path / "expected", split="halves")
    shutil.copytree(base / "transform", tmp_path / "expected/_transform")
    assert contents(out, ["."]) == contents(tmp_path / "expected", ["."])


@pytest.mark.parametrize(
    ("recipe", "has_raw_files"),
    [
        ("default", False),
        pytest.param("own", True, marks=pytest.mark.slow),
        pytest.param("own", False, marks=pytest.mark.slow),
        pytest.param("bars-x4", False, marks=pytest.mark.slow),
    ],
)
def test_drawn_split_equals_a_fit_on_its_training_rows(
    mill, prepare, base, out, tmp_path, client, recipe, has_raw_files
):
    recipe = write(tmp_path / "own.toml", OWN_RECIPE) if recipe == "own" else recipe
    prepare(recipe=recipe)
    if not has_raw_files:
        shutil.rmtree(base / "crit_orig")
    mill.export(format="parquet", out=out, split="8:1:1", seed=3)
    splits, other = drawn_rows(tmp_path, client, split="8:1:1", seed=3), tmp_path / "other"
    training = write_text(tmp_path / "training", splits["train"])
    clickmill.prepare(training, base_dir=other, client=client, recipe=recipe)
    for name, rows in splits.items():
        expected = Transform.load(other / "transform").apply(as_table(rows)).to_pandas()
        found = pd.read_parquet(out / name)
        pd.testing.assert_frame_equal(found, expected, check_exact=has_raw_files, atol=1e-6)
    assert contents(out / "_transform", ["vocab"]) == contents(other / "transform", ["vocab"])
    ours, theirs = (
        json.loads((folder / "transform.json").read_text())["categorical"]["C5"]
        for folder in (out / "_transform", other / "transform")
    )
    assert ours["rare_rows"] + ours["missing_rows"] == theirs["rare_rows"] + theirs["missing_rows"]


@pytest.mark.parametrize("split", ["day", "9:1"])
@pytest.mark.slow
def test_values_that_only_the_raw_files_had_are_never_guessed(mill, prepare, base, out, split):
    prepare(max_vocab=4, min_count=1)  # day_2's value pushes C1's commonest out of the vocabulary.
    shutil.rmtree(base / "crit_orig")
    with pytest.raises(DataError, match="raw files of day_0, day_1, day_2 are gone"):
        mill.export(format="parquet", out=out, split=split)
    assert not out.exists()


def test_the_same_fraction_validates_with_or_without_a_test_split(tmp_path, client):
    three, two = (drawn_rows(tmp_path, client, split=split) for split in ("8:1:1", "9:1"))
    assert list(three["valid"].index) == list(two["valid"].index)


def test_a_day_named_test_goes_to_the_test_split(mill, prepare, out):
    prepare({"test": ROWS[400:], "train": ROWS[:300], "valid": ROWS[300:400]})
    mill.export(format="parquet", out=out, split="day")
    for name, rows in ("train", ROWS[:300]), ("valid", ROWS[300:400]), ("test", ROWS[400:]):
        oracle.assert_prepared(pq.read_table(out / name), oracle.prepared(rows, ROWS[:300]))
    result = mill.export(format="parquet", out=out, split="8:1:1")
    assert result.split_rows == {"train": 320, "valid": 40, "test": 240}
    assert "abcdef01" not in pd.read_parquet(out / "_transform/vocab/C1.parquet")["value"].tolist()
    result = mill.export(format="parquet", out=out, valid_days="test")
    assert result.split_rows == {"train": 400, "valid": 200}
    with pytest.raises(UsageError, match="test goes to the test split"):
        mill.export(format="parquet", out=out, valid_days="train,valid")


def test_a_copy_of_training_rows_is_refused_in_any_format(mill, tmp_path, out):
    first = write_text(tmp_path / "day_0", ROWS)
    copies = [
        (write_gzip(tmp_path / "day_1.gz", ROWS), "hold the same rows"),
        (write_hub(tmp_path / "day_2", ROWS[::-1], [100]), "hold the same rows"),
        (write_text(tmp_path / "day_3", ROWS[:80]), "day_3 is largely a copy: about 100%"),
    ]
    mill.prepare([first, *(path for path, _ in copies)], recipe="raw")
    for day, (_, message) in enumerate(copies, 1):
        with pytest.raises(DataError, match=message):
            mill.export(format="parquet", out=out, valid_days=day)
    with pytest.raises(DataError, match="hold the same rows"):
        mill.export(format="parquet", out=out, split="9:1")


def test_a_validation_day_that_holds_a_training_day_is_refused(mill, prepare, out):
    prepare({"day_0": ROWS[:100], "day_1": ROWS[500:], "day_2": ROWS[:500]})
    with pytest.raises(DataError, match=r"day_0 is largely a copy: about 100% .* also in day_2,"):
        mill.export(format="parquet", out=out, valid_days=2)


def test_rows_that_repeat_by_chance_are_no_copy(mill, prepare, out):
    random = np.random.default_rng(0)
    days = {f"day_{n}": ROWS.loc[random.integers(0, 300, 300)] for n in range(2)}
    prepare(days, recipe="raw")
    assert mill.export(format="parquet", out=out, split="day").split_rows["valid"] == 300
