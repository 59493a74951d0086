"""In Chromium, report.html shows the figures that pandas computes from the raw rows."""

import json
import re
import shlex
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

import clickmill
from tests.support import oracle
from tests.support.browser import (
    DASH,
    LAPTOP,
    PHONE,
    assert_click_rate,
    assert_share,
    assert_whole,
    numbers,
    opened,
    read_facts,
    read_table,
    read_traces,
    visit,
)
from tests.support.rows import make_rows, write_text
from tests.support.training import TINY, in_this_process

pytestmark = pytest.mark.slow
close = pytest.approx
DAY_ROWS = 600


@dataclass
class Study:
    """A workspace with three days, three clusterings and three models, and its raw rows."""

    base: Path
    rows: pd.DataFrame
    clusters: dict[str, np.ndarray]


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    pytest.importorskip("torch", reason="needs the train extra")
    base = tmp_path_factory.mktemp("study")
    rows = make_rows(3 * DAY_ROWS).assign(day=np.repeat(range(3), DAY_ROWS))
    random = np.random.default_rng(1)
    rows["I4"] = pd.array(random.choice([None, 0, 7], len(rows), p=[0.75, 0.2, 0.05]), "Int64")
    rows["label"] = (random.random(len(rows)) < np.where(rows["I4"].isna(), 0.15, 0.6)).astype(int)
    rows.loc[rows["day"] == 2, "I6"] = rows["I6"].clip(0, 10**6) * 50
    for day, own in rows.groupby("day"):
        write_text(base / f"crit_orig/day_{day}", own[oracle.NAMES])
    here = {"base_dir": base}
    clickmill.prepare(**here, recipe="default", fit_days="0-1")
    clickmill.stats(**here, embedding_budget="30KB")
    kmeans = clickmill.cluster(**here, k="2-4", seed=3, columns="I1,I2,I4", labels=True)
    dbscan = clickmill.cluster(**here, algorithm="dbscan", seed=9, columns="I4,I5", labels=True)
    mixed = {"columns": "I4,I7,C2", "missing": "flag", "k": 3, "labels": True}
    named = clickmill.cluster(**here, name="mixé", **mixed)
    clickmill.cluster(**here, name="mixé", rename={1: "<b>Loyal"})
    with in_this_process():
        clickmill.train(**here, model="lr", valid_days=2, epochs=2)
        deep = {"model": "deepfm", "learning_rate": 0.004, "segments": "mixé", **TINY}
        clickmill.train(**here, valid_days=2, **deep)
        clickmill.train(**here, model="fm", train_days=0, valid_days=2, holdout_rows=0, epochs=1)
    clickmill.report(**here)
    fits = {"kmeans": kmeans, "dbscan": dbscan, "mixé": named}
    labels = {name: pd.read_parquet(fit.labels)["cluster"].to_numpy() for name, fit in fits.items()}
    return Study(base, rows, labels)


@pytest.fixture(scope="module")
def open_page(browser, study):
    with opened(browser, study.base / "report.html", viewport=LAPTOP) as page:
        yield page


@pytest.fixture
def page(open_page):
    """Returns the shared page, as it is without any choice in its URL."""
    visit(open_page, "#findings")
    return open_page


def test_each_share_is_of_what_its_heading_says(page, study):
    shown = read_table(page, "columns")
    assert list(shown) == oracle.DENSE + oracle.CATEGORICAL
    for name, cells in shown.items():
        column = study.rows[name]
        assert_share(cells["Missing, of all rows"], column.isna().mean())
        if name in oracle.DENSE:
            assert_share(cells["Zero, of all rows"], (column == 0).sum() / len(column))
        covered = column.value_counts().cumsum().to_numpy()
        needed = np.argmax(10 * covered >= 9 * column.count()) + 1
        assert numbers(cells["Values for 90% of filled cells"]) == [needed]
    last, earlier = study.rows.query("day == 2"), study.rows.query("day < 2")
    for name, cells in read_table(page, "day-columns").items():
        is_new = ~last[name].dropna().isin(earlier[name].dropna())
        assert_share(cells["New values, of filled cells"], is_new.mean())
        assert_share(cells["Missing, of the day's rows"], last[name].isna().mean())
        assert_share(cells["Missing, of earlier rows"], earlier[name].isna().mean())


def test_columns_view_has_its_range_mean_and_spread(page, study):
    visit(page, "#columns?column=I3")
    values = study.rows["I3"].dropna().astype(float)
    shown = read_facts(page, "column")
    expected = {
        "Minimum": values.min(),
        "Maximum": values.max(),
        "Mean": values.mean(),
        "Standard deviation": values.std(),
        "Lower quartile": np.quantile(values, 0.25, method="inverted_cdf"),
    }
    assert {title: numbers(shown[title])[0] for title in expected} == close(expected, rel=1e-5)
    assert sum(read_traces(page, "I3: rows by value")[0]["y"]) == len(values)

    visit(page, "#columns?column=C1")
    value, cells = next(iter(read_table(page, "values").items()))
    has_value = (study.rows["C1"] == value).fillna(False)
    assert_share(cells["Share of filled cells"], has_value.sum() / study.rows["C1"].count())
    assert_click_rate(cells["Click rate"], study.rows["label"][has_value])


def test_page_opens_with_the_drift_and_the_days_name_its_column(page, study):
    first, *others = page.locator("#findings ol li").all_inner_texts()
    assert "The last day, day_2, differs" in first
    assert "moved in I6." in first
    [contrast] = [text for text in others if "varies with I4" in text]
    assert_share(contrast.split(", and ")[1], study.rows["label"][study.rows["I4"].isna()].mean())
    days = read_table(page, "days")
    assert days["day_0"]["Highest drift (PSI)"] == DASH
    assert days["day_2"]["Highest drift (PSI)"].endswith(" in I6")
    for day, own in study.rows.groupby("day"):
        assert_click_rate(days[f"day_{day}"]["Click rate"], own["label"])


def test_planner_sizes_the_embeddings_of_train_and_gives_the_command(page, study):
    counts = np.concatenate([study.rows[name].value_counts() for name in oracle.CATEGORICAL])

    def size(min_count, dim):
        return ((counts >= min_count).sum() + 3 * 26) * dim * 4

    for fragment, dim in ("#vocabulary", 16), ("#vocabulary?dim=32", 32):
        visit(page, fragment)
        shown = read_table(page, "plans")["5"]["Size"]
        assert shown == f"{float(f'{size(5, dim) / 1000:.3g}'):g} KB"
        prepare, train = map(shlex.split, page.locator("#vocabulary pre").all_inner_texts())
        assert prepare[:3] == ["clickmill", "prepare", "--min-count"]
        assert size(int(prepare[3]), dim) <= 30_000 < size(int(prepare[3]) - 1, dim)
        assert train[train.index("--embedding-dim") + 1] == str(dim)


def test_models_name_their_rows_and_their_calibration_error(page, study, client, tmp_path):
    out = tmp_path / "scores.parquet"
    day = study.base / "crit_orig/day_2"
    clickmill.predict(day, model="lr", out=out, base_dir=study.base, client=client)
    scores = pd.read_parquet(out)["score"].to_numpy(float)
    labels = study.rows.query("day == 2")["label"].to_numpy()
    tenths = np.split(np.argsort(scores), 10)
    error = 100 * np.mean([abs(scores[each].mean() - labels[each].mean()) for each in tenths])

    shown = read_table(page, "models1")["lr/1"]
    assert numbers(shown["Log loss"]) == close([log_loss(labels, scores)], abs=1e-4)
    constant = log_loss(labels, np.full(len(labels), labels.mean()))
    assert numbers(shown["Log loss without a model"]) == close([constant], abs=1e-4)
    auc, low, high = numbers(shown["AUC"])
    assert auc == close(roc_auc_score(labels, scores), abs=2e-4)
    draws = np.random.default_rng(0).integers(len(labels), size=(200, len(labels)))
    spread = np.std([roc_auc_score(labels[each], scores[each]) for each in draws])
    assert high - low == close(2 * 1.96 * spread, rel=0.25)
    assert numbers(shown["Calibration error"]) == close([error], abs=0.1)

    text = page.inner_text("#models")
    assert f"validation rows: 600 rows ({labels.sum()} clicks) of day_2" in text
    assert f"lr/1: error {shown['Calibration error']}" in text
    assert len(read_traces(page, "Log loss on the holdout rows during training")) == 2
    title = "Log loss on a sample of the validation rows during training"
    assert len(read_traces(page, title)) == 1


def test_each_result_is_shown_with_its_own_settings(page):
    def settings(key):
        return {flag: cells["Value"] for flag, cells in read_table(page, key).items()}

    assert settings("kmeans.settings").items() >= {("--seed", "3"), ("--columns", "I1, I2, I4")}
    assert settings("kmeans.settings")["-k"] == "2, 3, 4"
    assert settings("kmeans.settings")["--n-init"] == "chosen automatically"
    assert settings("mixé.settings").items() >= {("--missing", "flag"), ("-k", "3")}
    assert "--eps" not in settings("kmeans.settings")
    assert settings("dbscan.settings").items() >= {("--seed", "9"), ("--columns", "I4, I5")}
    assert settings("dbscan.settings")["--eps"] == "chosen from the rows"
    assert settings("prepare-settings")["--max-vocab"] == "no limit"
    assert "--hidden" not in settings("training")
    visit(page, "#models?model=deepfm/1")
    assert settings("training").items() >= {("--learning-rate", "0.004"), ("--hidden", "8")}
    assert settings("training")["--segments"] == "3 clusters by I4, I7, C2"


@pytest.mark.parametrize("name", ["kmeans", "dbscan"])
def test_clusters_and_noise_have_click_rates_with_intervals(page, study, name):
    shown = read_table(page, f"{name}.clusters")
    assert ("noise" in shown) == (name == "dbscan")
    for title, cells in shown.items():
        cluster = -1 if title == "noise" else numbers(title)[0]
        labels = study.rows["label"][study.clusters[name] == cluster]
        assert numbers(cells["Rows"]) == [len(labels)]
        assert_click_rate(cells["Click rate"], labels)
        if len(labels) < 30:
            assert (cells["Lift"], cells["Against all rows"]) == (DASH, "too few rows")
        else:
            lift = labels.mean() / study.rows["label"].mean()
            assert numbers(cells["Lift"]) == close([lift], abs=0.0051)
    assert not re.search(r"0\.00000\d|\de-\d", page.inner_text(f"#clusters-{name}"))


def test_clusters_view_has_raw_values_beside_the_overall_ones(page, study):
    page.click("a:text-is('cluster 1 (<b>Loyal)')")
    page.reload()
    assert_whole(page)
    assert 0 <= page.locator('[data-key="mixé.cluster"]').bounding_box()["y"] + 1 < LAPTOP["height"]
    own = study.rows[study.clusters["mixé"] == 1]
    for name, cells in read_table(page, "mixé.numeric").items():
        assert_share(cells["Missing, of its rows"], own[name].isna().mean())
        assert_share(cells["Missing, of all rows"], study.rows[name].isna().mean())
        for title, rows in ("Its median", own), ("Overall median", study.rows):
            values = rows[name].dropna().astype(float)
            quartiles = list(values.quantile([0.5, 0.25, 0.75])) if len(values) else []
            assert numbers(cells[title]) == close(quartiles, rel=1e-5)
    counts = own["C2"].value_counts()
    commonest = read_table(page, "mixé.categories")["C2"]["Its commonest values"]
    assert commonest.startswith(f"{counts.index[0]} ({counts.iloc[0] / len(own):.0%})")
    assert "a flag marks it" in page.inner_text("#clusters-mixé")
    assert "Mainly a pattern of missing cells." in page.inner_text("#clusters-mixé")


def test_sweep_shows_its_evidence_and_its_verdict(page, study):
    sweep = json.loads((study.base / "clusters/kmeans.json").read_text())["sweep"]
    assert sweep["verdict"] in page.inner_text("#clusters-kmeans")
    shown = read_table(page, "kmeans.sweep")
    for fit in sweep["fits"]:
        silhouette = [fit["silhouette"], *fit["silhouette_interval"]]
        assert numbers(shown[str(fit["k"])]["Silhouette"]) == close(silhouette, abs=0.00051)
    [chosen] = [cells for cells in shown.values() if "shown above" in cells["Status"]]
    rates = study.rows.groupby(study.clusters["kmeans"])["label"].agg(["mean", "size"])
    assert numbers(chosen["k"]) == [len(rates)]
    large = rates["mean"][rates["size"] >= 0.01 * len(study.rows)]
    assert numbers(chosen["Click rates"]) == close([large.min(), large.max()], abs=0.00051)


def test_terms_are_explained_in_their_sections_and_charts_have_names(page):
    explanations = {
        "PSI": "population stability index",
        "[Ii]nertia": "squared distances",
        "Lift": "click rate divided by",
        "Silhouette": "nearer a row is",
        r"\beps\b": "within a distance of",
        "AUC": "scored above",
        "[Ee]ntropy": "How varied",
    }
    sections = page.locator("section").all_inner_texts()
    for term, explanation in explanations.items():
        assert {explanation in text for text in sections if re.search(term, text)} == {True}, term
    names = page.eval_on_selector_all(".chart[role=img]", "(all) => all.map((x) => x.ariaLabel)")
    assert all(names)
    assert len(set(names)) == page.locator(".chart").count() > 12
    assert page.locator(".chart:not(:has(.trace, .hm))").count() == 0


def test_url_restores_the_view_and_the_history_leads_back(page):
    def chosen():
        page.wait_for_selector("body[data-drawn]")
        keys = "column", "day", "model"
        return [page.input_value(f"[data-key={key}] select") for key in keys]

    start = chosen()
    page.click("[data-key=columns] a:text-is('C9')")
    page.select_option("[data-key=model] select", "fm/1")
    page.click("[data-key=days] a:text-is('day_1')")
    page.fill("[data-key=day-columns] input", "c2")
    page.click("[data-key=day-columns] th:has-text('Column')")
    page.reload()
    assert chosen() == ["C9", "day_1", "fm/1"]
    assert list(read_table(page, "day-columns")) == ["C2", *(f"C{n}" for n in range(20, 27))]
    assert 0 <= page.locator("[data-key=day-columns]").bounding_box()["y"] + 1 < LAPTOP["height"]
    page.go_back()
    page.wait_for_selector("h3:has-text('day_2: all columns')")
    page.go_back()
    page.wait_for_selector("h3:has-text('Settings of lr/1')")
    assert chosen() == ["C9", *start[1:]]
    page.go_forward()
    page.wait_for_selector("h3:has-text('Settings of fm/1')")

    visit(page, "#columns?column=gone&columns.sort=-Distinct+values&day-columns.page=99")
    assert "“gone”, which is not in this report" in page.inner_text("#columns")
    distinct = [numbers(row["Distinct values"]) for row in read_table(page, "columns").values()]
    assert distinct == sorted(distinct, reverse=True)
    assert "Showing 31 to 39 of 39" in page.inner_text("#days")


def test_phone_keeps_the_row_names_in_view(page):
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    page.wait_for_function("() => document.querySelector('.chart').layout.width < 375")
    assert_whole(page)
    moves = page.eval_on_selector_all(
        ".scroll",
        """(all) => all.map((scroller) => {
          scroller.scrollLeft = scroller.scrollWidth;
          const name = scroller.querySelector("tbody th").getBoundingClientRect();
          return [scroller.scrollLeft, name.left, name.right];
        })""",
    )
    assert sum(scrolled > 0 for scrolled, _, _ in moves) > 5
    assert all(0 <= left < right < PHONE["width"] / 2 for _, left, right in moves)
    assert page.evaluate("getComputedStyle(document.body).color") == "rgb(232, 234, 237)"
    page.set_viewport_size(LAPTOP)
    page.emulate_media(color_scheme="light")


def test_printing_shows_every_row_and_column(page):
    assert len(read_table(page, "day-columns")) < 39
    page.emulate_media(media="print")
    page.wait_for_selector(".printing")
    assert len(read_table(page, "day-columns")) == 39
    is_clipped = "(x) => x.scrollWidth > x.clientWidth || x.scrollHeight > x.clientHeight"
    assert not page.eval_on_selector_all(".scroll", f"(all) => all.some({is_clipped})")
    page.emulate_media(media="null")
    page.wait_for_selector(".printing", state="detached")

    # If rows went away while Chromium counts the pages, it would leave out the last pages.
    page.evaluate("""() => {
      window.seen = [];
      const record = () => seen.push(document.querySelectorAll("tr").length);
      window.media = Object.assign(matchMedia("print"), { onchange: record });
      addEventListener("beforeprint", record);
      addEventListener("afterprint", () => { media.onchange = null; });
    }""")
    page.pdf(page_ranges="1")
    page.wait_for_selector(".printing", state="detached")
    [while_printing] = set(page.evaluate("seen"))
    assert while_printing > page.locator("tr").count()
