"""report.html shows every section correctly in a real browser."""

import contextlib
import shutil

import pytest

from tests.support import shop
from tests.support.rows import make_rows, write_text

AWKWARD = '<img src=x onerror="console.error(1)"> <b>$style&amp;'
LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 800}


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if not path:
        pytest.skip("needs chromium on the PATH")
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)


@contextlib.contextmanager
def opened(browser, path, **options):
    assert path.stat().st_size < 5_000_000
    page, faults, requests = browser.new_page(offline=True, **options), [], []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    page.wait_for_selector("body[data-drawn]")
    assert page.locator(".chart").count() == page.locator(".chart > .plot-container").count()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    text = page.inner_text("main")
    assert not [word for word in ("undefined", "NaN", "null\n") if word in text]
    yield page
    assert faults == []
    assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
    page.close()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("viewport", "scheme"),
    [(LAPTOP, "light"), pytest.param(PHONE, "dark", marks=pytest.mark.extended)],
)
def test_every_section_is_drawn_and_the_table_sorts(browser, mill, base, viewport, scheme):
    mill.synth(days="0-23", rows=400)
    mill.run(k="2-4", embedding_budget="1MB")
    mill.cluster(algorithm="dbscan", sample=2000)
    with opened(browser, mill.report().path, viewport=viewport, color_scheme=scheme) as page:
        assert page.locator("section").count() == 8
        for chart in page.locator(".chart").all():
            assert chart.locator(".trace, .hm").count()
        text_color = page.evaluate("getComputedStyle(document.body).color")
        assert (text_color == "rgb(232, 234, 237)") == (scheme == "dark")
        assert "9,600 synthetic rows in 24 days" in page.inner_text("main")
        assert "approximate, since the fit used a sample of 2,000 rows" in page.inner_text(
            "#dbscan"
        )

        def distinct():
            page.click("#columns th:has-text('Distinct')")
            cells = page.locator("#columns tbody td:nth-child(5)").all_inner_texts()
            return [int(cell.replace(",", "")) for cell in cells]

        descending = distinct()
        assert descending == sorted(descending, reverse=True) == distinct()[::-1]
        assert len(set(descending)) > 30
        page.click("#columns td:text-is('C9')")
        page.wait_for_selector("#columns .xtitle:has-text('C9: most frequent values')")
        page.select_option("#days select", "unseen")


@pytest.mark.slow
def test_names_stay_text_for_days_without_labels(browser, mill, tmp_path):
    rows = make_rows(60).drop(columns="label")
    names = AWKWARD, "<!--<script>", "7", "__proto__"
    days = [write_text(tmp_path / name, rows[: 60 - 17 * n]) for n, name in enumerate(names)]
    with opened(browser, mill.run(days).report.path, viewport=PHONE) as page:
        assert set(page.locator("#days tbody td:first-child").all_inner_texts()) == set(names)
        assert page.locator("main img, main b").count() == 0
        assert "no labels" in page.inner_text("main")


@pytest.mark.slow
def test_page_does_not_depend_on_criteos_column_names(browser, mill, base, tmp_path):
    mill.stats([write_text(tmp_path / f"day_{day}", make_rows(20, day)) for day in range(2)])
    renamed = tmp_path / "renamed.html"
    renamed.write_bytes(mill.report().path.read_bytes().replace(b'"I1"', b'"price"'))
    with opened(browser, renamed) as page:
        assert page.locator("#columns td:text-is('price')").count() == 1
        first, second = page.locator("#days tbody td:nth-child(5)").all_inner_texts()
        assert first == "\N{EN DASH}"
        assert float(second) > 0


@pytest.mark.slow
def test_one_day_without_clusters(browser, mill, base, tmp_path):
    mill.stats(write_text(tmp_path / "day_0", make_rows(2)))
    with opened(browser, mill.report().path) as page:
        assert "Drift needs a second day." in page.inner_text("#days")
        assert page.locator("#kmeans").count() == 0
    assert mill.report().reused
    assert not mill.run(k=1).report.reused
    assert mill.run().report.reused


@pytest.mark.slow
@pytest.mark.usefixtures("training")
def test_models_are_compared(browser, mill, base):
    for number in range(2):
        write_text(base / f"crit_orig/day_{number}", make_rows(300, number))
    mill.prepare(recipe="dlrm")  # Only a benchmark's recipe keeps a fit on the validation rows.
    first = mill.report()
    results = [mill.train(model=kind, valid_days=1, epochs=2) for kind in ("fm", "lr", "lr")]
    (results[1].path / "metrics.json").write_text("{}")
    assert not mill.report().reused
    with opened(browser, first.path, viewport=LAPTOP) as page:
        cells = page.locator("#models tbody td:nth-child(-n+3)").all_inner_texts()
        assert cells == [
            "fm/1",
            "fm",
            f"{results[0].auc:.4f}",
            "lr/2",
            "lr",
            f"{results[2].auc:.4f}",
        ]
        assert "The Transform was fitted on these rows too" in page.inner_text("#models")


@pytest.mark.slow
def test_own_schema_with_awkward_names_and_values(browser, mill, tmp_path):
    names = {"country": AWKWARD, "price": "<b>__proto__"}
    rows = [
        {names.get(name, name): cell.replace("NA", AWKWARD) for name, cell in row.items()}
        for row in shop.make_rows(600)
    ]
    days = [shop.write_csv(tmp_path / f"day_{day}.csv", rows[day::2]) for day in range(2)]
    with opened(browser, mill.run(days, label="clicked").report.path) as page:
        shown = page.locator("#columns tbody td:first-child").all_inner_texts()
        assert set(shown) >= {*names.values(), "history", "time_hour"}
        page.locator("#columns tbody tr").nth(shown.index(AWKWARD)).click()
        page.wait_for_selector("#columns .xtitle:has-text('<b>$style&amp;: most frequent values')")
        assert AWKWARD[:10] in page.inner_text("#columns") + page.text_content("#columns")
        assert page.locator("main img, main b").count() == 0
        assert "Criteo" not in page.inner_text("main")
