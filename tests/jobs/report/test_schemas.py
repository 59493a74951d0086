"""In Chromium, report.html stays true for own schemas, odd names, long logs and old files."""

import tarfile

import numpy as np
import pandas as pd
import pytest

import clickmill
from clickmill.jobs.report import page as report_page
from tests.released.fixtures import RELEASE
from tests.support import oracle, shop
from tests.support.browser import (
    PHONE,
    assert_click_rate,
    assert_share,
    assert_whole,
    numbers,
    opened,
    read_facts,
    read_table,
    read_traces,
)
from tests.support.rows import make_rows, write_text

AWKWARD = '<img src=x onerror="console.error(1)"> <b>$style&amp;'


def choose(page, key, value):
    page.select_option(f"[data-key={key}] select", value)
    assert_whole(page)


@pytest.mark.slow
def test_lists_floats_and_awkward_names(browser, base, tmp_path):
    names = {"country": AWKWARD, "price": "<b>__proto__"}
    raw = shop.make_rows(600)
    rows = [
        {names.get(name, name): cell.replace("NA", AWKWARD) for name, cell in row.items()}
        for row in raw
    ]
    days = [shop.write_csv(tmp_path / f"day_{day}.csv", rows[day::2]) for day in range(2)]
    path = clickmill.run(days, label="clicked", base_dir=base).report.path
    with opened(browser, path, viewport=PHONE) as page:
        assert "a row whose label, clicked, is positive" in page.inner_text("main")
        page.get_by_role("link", name=AWKWARD, exact=True).first.click()
        page.reload()
        assert_whole(page)
        labels = [int(row["clicked"]) for row in raw if row["country"] == "NA"]
        assert_click_rate(read_table(page, "values")[AWKWARD]["Click rate"], labels)
        assert AWKWARD[:9] in page.text_content("[data-key=column] figure:nth-child(2) .chart")
        assert page.locator("main img, main b").count() == 0

        choose(page, "column", "history")
        items = [item for row in raw for item in row["history"].split("^") if item]
        shown = read_facts(page, "column")
        assert numbers(shown["Items"]) == [len(items)]
        assert_share(shown["Missing, of all rows"], np.mean([not row["history"] for row in raw]))
        share = read_table(page, "values")["1"]["Share of items"]
        assert_share(share, items.count("1") / len(items))

        choose(page, "column", names["price"])
        prices = np.array([float(row["price"]) for row in raw if row["price"]])
        shown = read_facts(page, "column")
        assert numbers(shown["Minimum"]) == [prices.min()]
        assert_share(shown["Negative, of all rows"], (prices < 0).sum() / len(raw))


@pytest.mark.slow
@pytest.mark.extended
def test_days_without_labels_and_with_awkward_names(browser, base, tmp_path):
    rows = make_rows(60).drop(columns="label")
    names = AWKWARD, "<!--<script>", "7", "__proto__"
    days = [write_text(tmp_path / name, rows[: 60 - 17 * n]) for n, name in enumerate(names)]
    with opened(browser, clickmill.run(days, base_dir=base).report.path, viewport=PHONE) as page:
        shown = read_table(page, "days")
        assert [shown[name]["Rows"] for name in names] == ["60", "43", "26", "9"]
        assert "Click rate" not in shown["7"]
        assert "The rows have no labels" in page.inner_text("main")
        assert page.locator("main img, main b").count() == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cells", "has_planner"),
    [(["a", "b", ""], True), pytest.param([0.5, 2.5, 1e-9], False, marks=pytest.mark.extended)],
)
def test_one_day_of_one_column_without_clicks(browser, base, tmp_path, cells, has_planner):
    pd.DataFrame({"clicked": 0, "only": cells * 20}).to_csv(tmp_path / "log.csv", index=False)
    role = "category" if has_planner else "numeric"
    columns = f'clicked = {{ role = "label" }}\nonly = {{ role = "{role}" }}\n'
    (tmp_path / "log.toml").write_text(f"format = 1\n[columns]\n{columns}")
    clickmill.stats(tmp_path / "log.csv", schema=tmp_path / "log.toml", base_dir=base)
    with opened(browser, clickmill.report(base_dir=base).path) as page:
        first, second = page.locator("#findings li").all_inner_texts()
        assert "No labelled row is a click" in first
        assert "drift could not be checked" in second
        assert "PSI" not in page.inner_text("main")
        assert page.locator("#vocabulary").count() == has_planner


@pytest.mark.slow
@pytest.mark.extended
def test_every_day_and_column_of_a_long_wide_log_can_be_found(browser, base, tmp_path):
    random = np.random.default_rng(0)
    days = [str(day.date()) for day in pd.date_range("2025-01-01", periods=365)]
    columns = [f"x{number}" for number in range(55)]
    for day in days:
        rows = pd.DataFrame(random.normal(size=(80, len(columns))).round(1), columns=columns)
        rows["x54"] += 9 * (day == days[30])
        rows.assign(clicked=np.arange(80) % 2).to_csv(tmp_path / f"{day}.csv", index=False)
    clickmill.stats(sorted(tmp_path.glob("*.csv")), label="clicked", base_dir=base)
    with opened(browser, clickmill.report(base_dir=base).path) as page:
        assert f"1 earlier day crossed a limit: {days[30]}." in page.inner_text("#findings")
        shown = read_table(page, "days")
        while page.is_enabled(button := "[data-key=days] button:text('Next')"):
            page.click(button)
            shown |= read_table(page, "days")
        assert list(shown) == days[::-1]
        assert shown[days[30]]["Highest drift (PSI)"].endswith(" in x54")
        [heatmap] = read_traces(page, "Drift (PSI), by column and day")
        assert (len(heatmap["z"][0]), np.argmax(heatmap["z"][0])) == (364, 29)
        assert "x54" not in read_table(page, "columns")
        page.fill("[data-key=columns] input", "x54")
        assert list(read_table(page, "columns")) == ["x54"]


@pytest.mark.slow
def test_clusterings_of_format_1_show_no_center(browser, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "MAX_PLAIN_BYTES", 0)  # This tests compressed results too.
    with tarfile.open(RELEASE / "stored.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    base = tmp_path / "workspace"
    rows = pd.concat(map(oracle.read_text, sorted(base.glob("crit_orig/day_*"))))
    clusters = pd.read_parquet(base / "clusters/kmeans-labels")["cluster"].to_numpy()
    with opened(browser, clickmill.report(base_dir=base).path) as page:
        shown = read_table(page, "kmeans.clusters")
        for cluster, labels in rows["label"].groupby(clusters):
            assert_click_rate(shown[f"cluster {cluster}"]["Click rate"], labels)
        assert list(shown["cluster 0"])[-2:] == ["Against all rows", "Typical values"]
        assert "without medians or shares of missing cells" in page.inner_text("#clusters-kmeans")
        assert read_table(page, "dbscan.settings")["--eps"]["Value"] == "3"
