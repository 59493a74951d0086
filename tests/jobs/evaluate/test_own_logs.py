"""Experiments work on a user's own log, with its filter, joins, lists, weights and ids."""

import numpy as np
import pandas as pd
import pytest

import clickmill
from clickmill import DataError, UsageError
from clickmill.models.stored import Model
from tests.support import shop
from tests.support.learnable import QUICK
from tests.support.scored_rows import expected_group_aucs, expected_metrics

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("training")]

ROWS = [
    [row | {"ignored": f"shop{index % 3}"} for index, row in enumerate(shop.make_rows(500, seed))]
    for seed in range(2)
]


@pytest.fixture
def days(mill, tmp_path):
    paths = [shop.write_csv(tmp_path / f"day_{n}.csv", rows) for n, rows in enumerate(ROWS)]
    mill.prepare(paths, schema=shop.write_schema(tmp_path), min_count=shop.MIN_COUNT)
    return paths


def scored_rows(mill, model, days, tmp_path):
    """Returns the rows of the last day that pass the filter, with `predict`'s scores."""
    out = mill.predict(days[1], model=model, out=tmp_path / "scores.parquet").path
    rows = pd.DataFrame(ROWS[1]).assign(score=pd.read_parquet(out)["score"])
    return rows[rows["quantity"] != "0"].astype({"clicked": int})


def test_any_column_can_group_or_slice(mill, base, days, tmp_path):
    trained = mill.train(valid_days=1, negative_rate=0.5, **QUICK)
    rows = scored_rows(mill, "lr", days, tmp_path)
    rows["time_weekday"] = [str(shop.parse_time(row).weekday()) for row in rows.to_dict("records")]
    for group_by, by in ("item", "ignored"), ("ignored", "time_weekday"), ("item", "country"):
        result = clickmill.evaluate("lr", base_dir=base, part="valid", group_by=group_by, slice=by)
        sizes, aucs = expected_group_aucs(
            rows["clicked"], rows["score"].to_numpy(), rows[group_by].to_numpy()
        )
        assert result.models["lr/1"].group_auc == pytest.approx(np.average(aucs, weights=sizes))
        assert result.models["lr/1"].log_loss == pytest.approx(trained.log_loss, abs=1e-5)
        assert len(result.slices) == rows[by].nunique()
        for each in result.slices:
            own = rows[rows[by] == (each.value or "")]
            expected = expected_metrics(own["clicked"], own["score"])["auc"]
            assert each.models["lr/1"].auc == pytest.approx(expected)
    assert clickmill.evaluate("lr", base_dir=base, days=1, group_by="request").groups == 0
    with pytest.raises(UsageError, match="history holds lists"):
        clickmill.evaluate("lr", base_dir=base, days=1, group_by="history")
    with pytest.raises(DataError, match="--slice names nothing"):
        clickmill.evaluate("lr", base_dir=base, days=1, slice="nothing")


def test_the_gate_compares_versions_with_different_schemas(mill, days, tmp_path):
    mill.train(valid_days=1, **QUICK)
    live = scored_rows(mill, "lr", days, tmp_path)
    lines = shop.SCHEMA.splitlines()
    without_history = "\n".join(line for line in lines if not line.startswith("history"))
    mill.prepare(schema=shop.write_schema(tmp_path, without_history))
    worse = mill.train(valid_days=1, **QUICK)
    assert worse.held_back
    expected = expected_metrics(live["clicked"], live["score"])["log_loss"]
    assert f"log loss {worse.log_loss:.4f} against {expected:.4f}" in worse.comparison
    assert mill.evaluate("lr/1", days=0).models["lr/1"].learned_rows == sum(
        row["quantity"] != "0" for row in ROWS[0]
    )
    assert mill.evaluate("lr/1", part="valid").rows == worse.valid_rows
    with pytest.raises(DataError, match="needs history, which the workspace's schema does not"):
        mill.train(from_model="lr/1", valid_days=1)


def test_the_copy_that_train_keeps_stands_in_for_deleted_raw_files(mill, days):
    first = mill.train(valid_days=1, **QUICK)
    for day in days:
        day.unlink()
    assert not mill.train(valid_days=1, **QUICK).held_back
    found = mill.evaluate("lr/1", part="valid").models["lr/1"]
    assert found.log_loss == pytest.approx(first.log_loss, abs=1e-5)


def test_a_time_is_excluded_with_its_parts_and_a_feature_with_its_encodings(mill, days, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text('[dense]\nmissing_flag = true\n[columns.item]\nadd = ["count", "target"]\n')
    mill.prepare(recipe=recipe)
    version = mill.train(valid_days=1, exclude="time,ITEM,price", **QUICK).path
    inputs = Model(version).shape.inputs
    assert [column.name for column in inputs.dense] == ["unit_price", "unit_price_missing"]
    kept = ["country", "history", "genres", "where_when"]
    assert [column.name for column in inputs.sparse] == kept
