"""This module renders report.html, one self-contained file of results, scripts and plotly.js.

The results are embedded only as JSON, and the scripts insert them only as text, so no name in the
data is ever read as markup. plotly.js comes from Plotly's Python package. It is embedded with gzip,
since it would otherwise take 5 MB by itself.
"""

import base64
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

from isal import isal_zlib

from clickmill.errors import ResourceError
from clickmill.storage import documents

FORMAT = 2
"""The version of the page's format. It is part of the report's cache key."""
ASSETS = Path(__file__).parent / "assets"
SCRIPTS = (
    "formats", "elements", "views", "tables", "charts", "findings", "columns", "column", "days",
    "day", "pairs", "vocabulary", "clusters", "cluster", "cluster_charts", "sweep", "models",
    "model", "settings", "main",
)  # fmt: skip
"""These files are joined in this order into one script, so they share their top-level names."""
MAX_PLAIN_BYTES = 2_000_000
"""Larger results are embedded with gzip, as those of hundreds of columns and days are."""
GZIP_LEVEL = 3
"""This is ISA-L's highest level of compression."""
GZIP_WBITS = 31
"""This value of `wbits` selects the gzip container and a 32 KB window."""


def embedded_plotly() -> str:
    """Returns plotly.js as the page holds it. This takes most of a report's time."""
    return _pack(_read_plotly())


def render(content: dict[str, Any], plotly: str) -> bytes:
    """Returns the page for these results, as UTF-8. `plotly` comes from `embedded_plotly`."""
    results = documents.encode(content)
    if len(results) > MAX_PLAIN_BYTES:
        results_type, results_text = "application/octet-stream", _pack(results)
    else:
        # Every "<" is escaped, so that no name in the data can end the script element.
        results_type, results_text = "application/json", results.decode().replace("<", "\\u003c")
    page = Template(_read_asset("page.html")).substitute(
        style=_read_asset("page.css"),
        script="\n".join(_read_asset(f"{name}.js") for name in SCRIPTS),
        results_type=results_type,
        results=results_text,
        plotly=plotly,
    )
    return page.encode()


def _pack(content: bytes) -> str:
    return base64.b64encode(isal_zlib.compress(content, GZIP_LEVEL, GZIP_WBITS)).decode()


def _read_asset(name: str) -> str:
    return (ASSETS / name).read_text("utf-8")


def _read_plotly() -> bytes:
    """Returns plotly.min.js without importing Plotly, which would take longer than all the rest."""
    spec = find_spec("plotly")
    if spec and spec.origin:
        path = Path(spec.origin).parent / "package_data/plotly.min.js"
        if path.is_file():
            return path.read_bytes()
    raise ResourceError(
        "The report needs plotly.min.js, which was not found.\nInstall the Python package plotly."
    )
