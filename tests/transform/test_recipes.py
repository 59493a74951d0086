"""Built-in and custom recipes give the rows that they define, and invalid ones are refused."""

import json
import re
import shutil

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, Transform, UsageError
from clickmill.criteo import CRITEO
from clickmill.transform.recipe import built_in_recipe, built_in_recipes, parse_recipe
from tests.support import oracle, recipes
from tests.support.commands import clickmill_command, contents, last_log
from tests.support.rows import as_table, make_rows, write, write_gzip, write_text

ROWS = make_rows(900)
# These two hashes are equal modulo DLRM's table size, and the larger one appears first.
ROWS.loc[[3, 700], "C4"] = f"{40_000_777:08x}", f"{777:08x}"


@pytest.fixture
def days(tmp_path):
    return [
        write_text(tmp_path / "day_2", ROWS[:400]),
        write_gzip(tmp_path / "day_10.gz", ROWS[400:]),
    ]


def prepared(base):
    table = pq.read_table(base / "crit_parquet")
    assert Transform.load(base / "transform").apply(as_table(ROWS)).equals(table)
    return table.to_pandas()


@pytest.mark.parametrize("name", recipes.REFERENCES)
def test_built_in_recipe_equals_its_definition(mill, base, days, name):
    result = mill.prepare(days, recipe=name, part_rows=260)
    fit = ROWS[:400] if name == "nvtabular" else ROWS
    recipes.assert_rows(prepared(base), recipes.REFERENCES[name](ROWS, fit))
    assert (result.recipe, len(result.fit_days)) == (name, 1 + (name != "nvtabular"))
    assert mill.prepare().reused


def test_raw_keeps_types_and_nulls_and_can_be_prepared_again(mill, base, client, tmp_path):
    rows = ROWS.assign(C2=pd.array([None] * len(ROWS), "string"))
    mill.prepare(write_text(tmp_path / "day_0", rows), recipe="raw", min_count=5, max_vocab=3)
    [path] = (base / "crit_parquet").iterdir()
    expected = {name: pa.array(rows[name], pa.int32()) for name in ["label", *oracle.DENSE]}
    expected |= {n: pa.array(recipes.hashes(rows[n]), pa.uint32()) for n in oracle.CATEGORICAL}
    applied = Transform.load(base / "transform").apply(as_table(rows))
    readers = pl.read_parquet(path).to_arrow(), duckdb.read_parquet(str(path)).to_arrow_table()
    for table in pq.read_table(path), applied, *readers:
        assert table.schema.types == pa.table(expected).schema.types
        assert table.to_pydict() == pa.table(expected).to_pydict()
    clickmill.prepare(path, base_dir=tmp_path / "again", client=client)
    oracle.assert_workspace(tmp_path / "again", rows)


@pytest.mark.slow
def test_first_seen_order_after_another_recipe_with_a_threshold_and_a_new_day(mill, base, days):
    mill.prepare(days[1], min_count=2)
    mill.prepare(recipe="torchrec")
    assert "--min-count 2 was for the earlier recipe" in last_log(base)
    mill.prepare(days[0], min_count=3)
    recipes.assert_rows(prepared(base), recipes.torchrec(ROWS, ROWS, 3))
    mill.prepare(fit_days=10)
    recipes.assert_rows(prepared(base), recipes.torchrec(ROWS, ROWS[400:], 3))
    assert mill.prepare(recipe="dlrm").fit_days == ("day_10",)
    recipes.assert_rows(prepared(base), recipes.dlrm(ROWS, ROWS[400:]))


OWN = """
[dense]
steps = [{ op = "fill", value = -1 }, { op = "clip", min = -1, max = 500 }, { op = "min-max" }]
[categorical]
min_count = 2
rare_buckets = 4
[columns]
I1 = { steps = [{ op = "log", offset = 3 }, { op = "standardize" }, { op = "fill" }] }
I2 = { missing_flag = true }
I4 = { steps = [{ op = "quantiles", buckets = 4 }, { op = "fill", value = 9 }], type = "int32" }
I7 = { steps = [], keep_nulls = true }
C1 = { order = "first-seen", max_vocab = 11, rare_buckets = 1 }
C2 = { order = "value", modulus = 50, min_count = 1, rare_buckets = 1 }
C3 = { order = "none", modulus = 7 }
[columns.I5]
steps = [{ op = "clip", max = 6 }]
type = "category"
order = "first-seen"
rare_buckets = 1
"""


def test_own_recipe_does_each_step_and_outlives_its_file(mill, base, days, tmp_path):
    file = write(tmp_path / "my.toml", OWN.encode())
    mill.prepare(days, recipe=file, part_rows=260)
    found, floats = prepared(base), ROWS[oracle.DENSE].astype(float)

    def check(name, expected):
        np.testing.assert_allclose(found[name], expected, 1e-6, 1e-6, err_msg=name)

    logs = np.log((floats["I1"] + 3).clip(lower=1))
    check("I1", ((logs - logs.mean()) / logs.std()).fillna(0))
    check("I2", (floats["I2"].fillna(-1).clip(-1, 500) + 1) / 501)
    check("I2_missing", floats["I2"].isna())
    edges = np.unique(np.nanquantile(floats["I4"], [0.25, 0.5, 0.75], method="inverted_cdf"))
    check("I4", [9 if np.isnan(x) else (edges < x).sum() for x in floats["I4"]])
    clipped = floats["I5"].clip(upper=6)
    ids = recipes.by_first_row(clipped.dropna().tolist(), 3, 2)
    check("I5", [1 if np.isnan(x) else ids.get(x, 2) for x in clipped])
    check("I7", floats["I7"])
    values = recipes.hashes(ROWS["C1"])
    commonest = list(recipes.by_frequency(values, 0))[:8]
    ids = recipes.by_first_row([value for value in values if value in commonest], 3)
    check("C1", [1 if value is None else ids.get(value, 2) for value in values])
    values = [None if value is None else value % 50 for value in recipes.hashes(ROWS["C2"])]
    kept = sorted(set(values) - {None})
    check("C2", [1 if value is None else 3 + kept.index(value) for value in values])
    check("C3", [1 if v is None else 3 + v % 7 for v in recipes.hashes(ROWS["C3"])])
    values = recipes.hashes(ROWS["C6"])
    ids = recipes.by_frequency(values, 6, 2)
    check("C6", [1 if value is None else ids.get(value, 2 + value % 4) for value in values])
    assert list(found.columns) == [*oracle.NAMES, "I2_missing"]
    sizes = json.loads((base / "transform/transform.json").read_text())["categorical"]
    assert (sizes["C1"]["ids"], sizes["C6"]["ids"]) == (11, 6 + len(ids))

    file.write_text("")
    assert mill.prepare().reused
    assert "my.toml has changed" in last_log(base)
    mill.prepare(recipe=file)
    oracle.assert_workspace(base, ROWS)


@pytest.mark.parametrize("name", built_in_recipes())
def test_a_row_is_finite_and_the_same_in_any_file(mill, base, tmp_path, name):
    rows = ROWS[:40].assign(I2=-1, I3=None, I4=7)
    other = pd.concat([rows[:1], rows[1:3].assign(I2=[-3, -(2**31)], I5=2**31 - 1)])
    write_text(base / "crit_orig/day_0", rows)
    write_text(base / "crit_orig/day_1", other)
    mill.prepare(recipe=name)
    table = pq.read_table(base / "crit_parquet")
    assert table[:1].equals(table[40:41])
    assert all(np.isfinite(column.drop_null().to_numpy()).all() for column in table.columns)


@pytest.mark.parametrize("name", ["dlrm", "bars-x4", "raw"])
@pytest.mark.slow
def test_run_clusters_and_reports_under_other_recipes(mill, base, days, name):
    centers = shutil.copy(mill.run(days, k=2).cluster.path, base / "centers.json")
    result = mill.run(recipe=name)
    assert (sum(result.cluster.sizes), result.cluster.reused) == (len(ROWS), False)
    with pytest.raises(DataError, match="another fit"):
        mill.cluster(centers=centers)


def test_a_given_transform_brings_its_recipe(mill, base, client, days, tmp_path):
    fitted = clickmill.prepare(days[0], base_dir=tmp_path / "fit", client=client, recipe="dlrm")
    assert mill.prepare(days, transform=fitted.transform).recipe == "dlrm"
    recipes.assert_rows(prepared(base), recipes.dlrm(ROWS, ROWS[:400]))
    for options in {"transform": fitted.transform, "recipe": "hash"}, {"engine": "nvtabular"}:
        with pytest.raises(UsageError, match="dlrm"):
            mill.prepare(**options)
    mill.prepare(recipe="default")
    oracle.assert_workspace(base, ROWS)


def test_printed_recipe_gives_the_built_in_rows(mill, base, days, tmp_path):
    assert built_in_recipe("default", CRITEO).rules == parse_recipe("", "", CRITEO).rules
    printed = clickmill_command("recipe", "bars-x4").stdout
    mill.prepare(days, recipe="bars-x4")
    before = contents(base, ["crit_parquet"])
    mill.prepare(recipe=write(tmp_path / "copy.toml", printed.encode("utf-8-sig")))
    assert contents(base, ["crit_parquet"]) == before


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[dense", "is not valid TOML"),
        ("format = 2", "format must be 1, not 2"),
        ("[sparse]", 'no key "sparse". The keys are: format, description, fit_days, dense'),
        ("dense = 1", "dense must be a table"),
        ("categorical.treshold = 2", "The keys are: order, min_count, max_vocab, modulus"),
        (
            'categorical.order = "count"',
            '"frequency", "none" or "value", not "count"',
        ),
        ("categorical.min_count = 0", "min_count must be a whole number from 1"),
        ("categorical.rare = true", 'rare must be a whole number from 0 to 1,000,000, or "last"'),
        ("categorical.missing = 3", "column C1 and 25 more: missing must be below first_id"),
        ("categorical = { rare = 0, rare_buckets = 2 }", "would take the id of missing"),
        (
            'categorical = { first_id = 0, rare = 0, missing = "zero", rare_buckets = 2 }',
            "buckets need",
        ),
        ('dense = { steps = [], type = "category", keep_nulls = true }', "not by keep_nulls"),
        ("categorical.max_vocab = 2", "leaves no id"),
        ('dense.steps = ["log"]', "a list of tables"),
        ('dense.steps = [{ op = "ln" }]', 'steps 1: op must be "fill", "clip", "log"'),
        ('dense.steps = [{ op = "log", base = 2 }]', "The keys are: offset, float32"),
        ('dense.steps = [{ op = "fill", value = nan }]', "value must be a number from"),
        ('dense.steps = [{ op = "log" }]', "missing cells need a step"),
        ('dense.steps = [{ op = "clip", min = 2, max = 1 }]', "above its max"),
        ("columns.C27 = {}", "The columns are I1 to I13 and C1 to C26"),
        ("columns.C2.steps = []", '[columns.C2]: there is no key "steps"'),
        ("columns.I2 = 5", "this must be a table"),
    ],
)
def test_a_wrong_recipe_is_told_what_is_valid(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse_recipe(text, "my.toml", CRITEO)


def test_a_wrong_recipe_leaves_nothing_behind(mill, days, tmp_path):
    mill.prepare(days)
    wrong = write(tmp_path / "wrong.toml", b"a = 1\nb = 2")
    for recipe, message in (wrong, '(?s)"a".*"b"'), ("dlmr", "dlrm, hash"), ("no.toml", "no such"):
        with pytest.raises(UsageError, match=message):
            mill.prepare(recipe=recipe)
    assert mill.prepare().reused
