"""Count and target encoding give the contract's values, and no row's target sees its own label."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

import clickmill
from clickmill import Transform, UsageError
from tests.support.commands import contents

SCHEMA = '[columns]\ny = { role = "label" }\nitem = { role = "category" }'
RECIPE = '[columns.item]\nadd = ["count", "target"]\nsmoothing = 5'


def make_day(seed, count=2000, items=300, effect=1):
    random = np.random.default_rng(seed)
    item = random.integers(items, size=count)
    y = (random.random(count) < 0.3 + effect * 0.5 * (item % 2)).astype(int)
    return pd.DataFrame({"y": y, "item": [f"i{each}" if each else None for each in item]})


@pytest.fixture
def prepare(tmp_path):
    (tmp_path / "schema.toml").write_text(SCHEMA)
    (tmp_path / "recipe.toml").write_text(RECIPE)

    def prepare(name, *days, **options):
        paths = [tmp_path / f"{name}-days/day_{number}.csv" for number in range(len(days))]
        paths[0].parent.mkdir(exist_ok=True)
        for path, day in zip(paths, days, strict=True):
            day.to_csv(path, index=False)
        if "transform" not in options:
            options |= {"schema": tmp_path / "schema.toml", "recipe": tmp_path / "recipe.toml"}
        clickmill.prepare(paths, base_dir=tmp_path / name, **options)
        return pd.read_parquet(tmp_path / name / "crit_parquet")

    return prepare


def expected_outside_fit(fitted, rows, column, label, smoothing):
    groups = fitted.fillna("").groupby(column)[label].agg(["size", "sum"])
    counts = groups.reindex(rows[column].fillna(""), fill_value=0).reset_index()
    targets = (counts["sum"] + smoothing * fitted[label].mean()) / (counts["size"] + smoothing)
    return counts["size"], targets


def test_values_outside_the_fit(prepare, tmp_path):
    fitted, later = make_day(0), make_day(1, items=400)
    rows = prepare("work", fitted, later, fit_days="0")[len(fitted) :]
    applied = Transform.load(tmp_path / "work/transform").apply(pa.Table.from_pandas(later))
    counts, targets = expected_outside_fit(fitted, later, "item", "y", 5)
    for actual in rows, applied.to_pandas():
        assert list(actual.columns) == ["y", "item", "item_count", "item_target"]
        assert list(actual.dtypes[2:]) == [np.float32] * 2
        np.testing.assert_array_equal(actual["item_count"], counts)
        np.testing.assert_allclose(actual["item_target"], targets, rtol=1e-6)


def test_a_rows_own_label_does_not_change_its_target(prepare):
    day = make_day(0)
    before = prepare("before", day)["item_target"]
    for row in 0, 777, 1999:
        flipped = day.copy()
        flipped.loc[row, "y"] ^= 1
        after = prepare(f"after-{row}", flipped)["item_target"]
        assert after[row] == before[row]
        assert (after != before).any()
    assert roc_auc_score(day["y"], before) > 0.65


def test_a_tree_cannot_recover_random_labels_from_the_target(prepare):
    rows = prepare("work", make_day(0, count=6000, items=4, effect=0))
    features = rows[["item", "item_target"]]
    model = HistGradientBoostingClassifier(max_iter=20).fit(features[::2], rows["y"][::2])
    assert roc_auc_score(rows["y"][1::2], model.predict_proba(features[1::2])[:, 1]) < 0.55


def test_targets_do_not_depend_on_parts_or_on_how_the_files_came_to_be(prepare, tmp_path):
    days = make_day(0), make_day(1)
    whole = prepare("whole", *days)
    pd.testing.assert_frame_equal(prepare("parts", *days, part_rows=300), whole)
    assert contents(tmp_path / "parts", ["transform"]) == contents(
        tmp_path / "whole", ["transform"]
    )
    given = prepare("given", *days, transform=tmp_path / "whole/transform", part_rows=700)
    pd.testing.assert_frame_equal(given, whole)
    sorted((tmp_path / "parts/crit_parquet").iterdir())[3].unlink()
    clickmill.prepare(base_dir=tmp_path / "parts")
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "parts/crit_parquet"), whole)


def test_an_export_keeps_validation_labels_out_of_all_targets(prepare, tmp_path):
    def export(name, day):
        prepare(name, day)
        out = tmp_path / f"{name}-out"
        clickmill.export(base_dir=tmp_path / name, format="parquet", split="8:1:1", out=out)
        return [pd.read_parquet(out / split) for split in ("train", "valid")]

    day = make_day(0).assign(item=lambda rows: rows["item"].fillna("none"))
    (tmp_path / "schema.toml").write_text(SCHEMA + '\nrow = { role = "id", type = "int64" }')
    day["row"] = day.index
    train, valid = export("first", day)
    day.loc[valid["row"], "y"] ^= 1
    for before, after in zip((train, valid), export("second", day), strict=True):
        np.testing.assert_array_equal(before["item_target"], after["item_target"])


def test_criteos_columns_take_encodings_too(jobs, base, tmp_path):
    jobs.synth(days="0-1", rows=2000)
    (tmp_path / "recipe.toml").write_text('[columns.C3]\nadd = ["target", "count"]')
    jobs.prepare(recipe=tmp_path / "recipe.toml", fit_days="0")
    fitted, later = (
        pd.read_csv(path, sep="\t", header=None, dtype={16: str})[[0, 16]]
        for path in sorted((base / "crit_orig").glob("day_*"))
    )
    counts, targets = expected_outside_fit(fitted, later, 16, 0, 20)
    rows = pd.read_parquet(base / "crit_parquet")[2000:]
    np.testing.assert_array_equal(rows["C3_count"], counts)
    np.testing.assert_allclose(rows["C3_target"], targets, rtol=1e-6)

    (tmp_path / "recipe.toml").write_text('[columns.I3]\nadd = ["count"]')
    with pytest.raises(UsageError, match='there is no key "add"'):
        jobs.prepare(recipe=tmp_path / "recipe.toml")
