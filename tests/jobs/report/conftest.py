"""The tests in each module of this folder share one Chromium."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    if not path:
        pytest.skip("needs chromium on the PATH")
    playwright = pytest.importorskip("playwright.sync_api", reason="needs the dev extra")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=path)
