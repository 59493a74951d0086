"""These helpers open report.html in Chromium, and read its figures as a person would see them."""

import contextlib
import json
import re

import pytest
from scipy import stats

LAPTOP, PHONE = {"width": 1280, "height": 800}, {"width": 375, "height": 800}
DASH = "\N{EN DASH}"

_READ_TABLE = """(table) => {
  const titles = [...table.tHead.rows[0].cells].map((cell) => cell.innerText.trim());
  return [...table.tBodies[0].rows].map((row) => titles.map((title, index) =>
    [title, row.cells[index].innerText.trim()]));
}"""


@contextlib.contextmanager
def opened(browser, path, fragment="", **options):
    """Yields the page, and checks that it is whole, fits the screen and needs no network."""
    assert path.stat().st_size < 5_000_000
    page, faults, requests = browser.new_page(offline=True, **options), [], []
    page.on("console", lambda message: faults.append(message.text))
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri() + fragment)
    assert_whole(page)
    yield page
    assert faults == []
    assert {url for url in requests if not url.startswith("data:")} == {path.as_uri()}
    page.close()


def assert_whole(page):
    page.wait_for_selector("body[data-drawn]")
    assert page.locator(".chart").count() == page.locator(".chart > .plot-container").count()
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not re.findall(r"undefined|NaN|Infinity|\[object|\bnull\b(?!-)", page.inner_text("main"))


def visit(page, fragment):
    """Changes the URL's fragment as the address bar does, and waits for the page to follow."""
    page.evaluate(
        """(fragment) => new Promise((done) => {
          if (location.hash === fragment) done();
          addEventListener("hashchange", done, { once: true });
          location.hash = fragment;
        })""",
        fragment,
    )
    page.wait_for_selector("body[data-drawn]")


def read_table(page, key):
    """Returns a table's visible rows by their names, each with its cells by their headings."""
    rows = page.eval_on_selector(f'[data-key="{key}"] table', _READ_TABLE)
    return {row[0][1]: dict(row) for row in rows}


def read_facts(page, key):
    """Returns the single figures of a panel by their titles."""
    script = (
        "(facts) => facts.map(({ children }) => [children[0].innerText, children[1].innerText])"
    )
    return dict(page.eval_on_selector_all(f'[data-key="{key}"] .facts > div', script))


def read_traces(page, title):
    """Returns the data of the chart that has this accessible name."""
    return page.get_by_role("img", name=title, exact=True).evaluate("(chart) => chart.data")


def numbers(text):
    """Returns the numbers in a text. A percentage becomes a fraction."""
    found = re.findall(r"(?<![\w.])(-?\d[\d,]*\.?\d*)(%?)", text)
    return [float(digits.replace(",", "")) / (100 if sign else 1) for digits, sign in found]


def assert_share(text, expected):
    """Asserts that a text starts with a percentage, which may be rounded to one decimal."""
    assert numbers(text)[0] == pytest.approx(expected, abs=0.001 if text[0] in "<>" else 0.000501)


def assert_click_rate(text, labels):
    """Asserts that a text has the click rate of these labels, and then its Wilson interval."""
    interval = stats.binomtest(int(sum(labels)), len(labels)).proportion_ci(method="wilson")
    assert numbers(text) == pytest.approx([sum(labels) / len(labels), *interval], abs=0.000051)


def embedded_results(path):
    """Returns the results that a small page embeds, for tests that need no browser."""
    return json.loads(re.search(r'id="results">(.*?)</script>', path.read_text())[1])
