"""`stats` finds the signal and the drift that are planted in synthetic days."""

import json

import numpy as np
import pandas as pd
import pytest

import clickmill
from clickmill.jobs.synth import rows as planted
from clickmill.jobs.synth.shape import NULL_GROUPS
from tests.support import oracle
from tests.support.commands import clickmill_command
from tests.support.rows import make_rows, write_text


def findings(base):
    found = json.loads((base / "stats.json").read_text())["findings"]
    return {(each["day"], each["kind"]): each["columns"] for each in found}


def test_columns_with_signal_rank_above_the_ids_and_groups_are_found(mill, base):
    mill.synth(days="0-1", rows=100_000)
    assert mill.stats().findings == ()
    found = json.loads((base / "stats.json").read_text())
    for figure in "information_value", "mutual_information":
        scores = {name: column[figure] for name, column in found["columns"].items()}
        signal = min(scores[name] for name in (*planted.DENSE_EFFECTS, *planted.CATEGORY_EFFECTS))
        assert signal > 5 * max(scores[name] for name in (*planted.USER_CATEGORIES, "C3", "C12"))
    groups = {tuple(group["columns"]) for group in found["missing_together"]}
    assert groups == {group for group in NULL_GROUPS if len(group) > 1}


@pytest.mark.slow
def test_planted_drift_is_found_and_fails_the_check(mill, base, client):
    mill.synth(days="0-2", rows=8000)
    days = [oracle.read_text(base / f"crit_orig/day_{n}") for n in range(3)]
    for rows in days:
        rows["I7"], rows["C6"] = 5, pd.array([None] * 8000, "string")
    last = days[2][:3000].copy()
    last["I2"] *= 6
    last["C5"] = last["C5"].str[::-1]
    last.loc[:600, "C3"], last.loc[:150, "label"] = pd.NA, 1
    paths = [write_text(base.parent / f"day_{n}", rows) for n, rows in enumerate([*days[:2], last])]

    def check(*arguments, status):
        where = "--base-dir", base.parent / "other", "--scheduler", client.scheduler.address
        return clickmill_command("stats", *arguments, "--check", *where, status=status)

    assert check(*paths[:2], status=0).stdout.startswith("Always missing: C6.")
    assert "Limit crossed: day_2: drift" in check(paths[2], "--quiet", status=3).stderr
    found = findings(base.parent / "other")
    assert set(found.pop(("day_2", "psi"))) == {"I2", "C5", "C3"}
    assert found == {
        (None, "empty"): ["C6"],
        (None, "constant"): ["I7"],
        ("day_2", "small_day"): [],
        ("day_2", "click_rate"): [],
        ("day_2", "nulls"): ["C3"],
        ("day_2", "unseen"): ["C5"],
    }
    limits = "--min-day-share=0", "--max-click-change=9", "--max-null-change=1", "--max-psi=99"
    described = base.parent / "other/.clickmill/described.json"
    before = described.stat().st_mtime_ns
    check(*limits, "--max-unseen=1", status=0)
    assert described.stat().st_mtime_ns == before


def test_small_day_long_ago_hides_no_drift_and_lost_labels_are_found(mill, base, tmp_path):
    days = [make_rows(size, n) for n, size in enumerate([500, 6000, 6000])]
    for n, rows in enumerate(days):
        values = np.arange(len(rows)) % 30
        rows["C1"] = [f"{v % 4 if v < 20 else v + 10 * (n == 2):08x}" for v in values]
    days[2] = days[2].drop(columns="label")
    mill.stats([write_text(tmp_path / f"day_{n}", rows) for n, rows in enumerate(days)])
    assert "C1" in findings(base)["day_2", "psi"]
    assert ("day_2", "no_labels") in findings(base)


def test_tiny_day_raises_no_alarm_by_chance(mill, tmp_path):
    days = [
        write_text(tmp_path / f"day_{n}", make_rows(size, n)) for n, size in enumerate([900, 12])
    ]
    kinds = {kind for _, kind in findings(mill.stats(days).path.parent)}
    assert "small_day" in kinds
    assert not kinds & {"click_rate", "nulls", "psi", "unseen"}


@pytest.mark.parametrize("budget", ["39KB", "41KB", "1GB"])
def test_budget_names_the_threshold_that_prepare_then_keeps_to(mill, base, tmp_path, budget):
    day = write_text(tmp_path / "day_0", make_rows(500))
    min_count = mill.stats(day, embedding_budget=budget).fitting_min_count
    assert (min_count is None, min_count == 1) == (budget == "39KB", budget == "1GB")
    if min_count:
        mill.prepare(min_count=min_count)
        ids = np.sum(pd.read_parquet(base / "crit_parquet")[oracle.CATEGORICAL].max().clip(2) + 1)
        plan = json.loads((base / "stats.json").read_text())["vocabulary"]["budget"]["plan"]
        assert plan["ids"] == ids
    with pytest.raises(clickmill.UsageError, match="--max-psi must be"):
        mill.stats(max_psi=-1)


@pytest.mark.parametrize(("label", "kind"), [(0, "no_clicks"), (1, "only_clicks")])
def test_label_that_never_changes_is_found(mill, base, tmp_path, label, kind):
    result = mill.stats(write_text(tmp_path / "day_0", make_rows(50).assign(label=label)))
    assert findings(base) == {(None, kind): []}
    assert result.crossed == ()


def test_new_measurements_and_a_few_filled_cells_are_not_unseen_values(mill, base, tmp_path):
    random = np.random.default_rng(0)
    for day in range(2):
        rows = pd.DataFrame({"clicked": np.arange(300) % 2, "price": random.random(300)})
        rows["shop"] = [f"shop {day} {row % 3}" for row in range(300)]
        rows["coupon"] = rows["shop"][:20]
        rows.to_csv(tmp_path / f"day_{day}.csv", index=False)
    mill.stats(sorted(tmp_path.glob("*.csv")), label="clicked")
    assert findings(base)["day_1", "unseen"] == ["shop"]
