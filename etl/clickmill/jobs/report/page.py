"""This module renders report.html, one self-contained file of results, scripts and plotly.js.

The results are embedded only as JSON, and the scripts insert them only as text, so no name in the
data is ever read as markup. plotly.js comes from Plotly's Python package. It is embedded with gzip,
since it would otherwise use up the page's size limit of 5 MB by itself.
"""

import base64
from importlib.util import find_spec
from pathlib import Path
from string import Template
from typing import Any

from isal import isal_zlib

from clickmill.errors import ResourceError
from clickmill.storage import documents

FORMAT = 1
"""The version of the page's format. It is part of the report's cache key."""
ASSETS = Path(__file__).parent / "assets"
SCRIPTS = "elements.js", "charts.js", "columns.js", "days.js", "clusters.js", "models.js", "main.js"
"""These files are joined in this order into one script, so they share their top-level names."""
MAX_DAYS = 200
"""To bound the page's size, it has daily metrics for only this many of the latest days."""
SIGNIFICANT_DIGITS = 6
"""Floats are rounded to this many digits, which also keeps the page small."""
GZIP_LEVEL = 3
"""This is ISA-L's highest level of compression."""
GZIP_WBITS = 31
"""This value of `wbits` selects the gzip container and a 32 KB window."""


def embedded_plotly() -> str:
    """Returns plotly.js as the page holds it. This takes most of a report's time."""
    return base64.b64encode(isal_zlib.compress(_read_plotly(), GZIP_LEVEL, GZIP_WBITS)).decode()


def render(content: dict[str, Any], plotly: str) -> bytes:
    """Returns the page for these results, as UTF-8. `plotly` comes from `embedded_plotly`.

    The page does not show the centers of a KMeans sweep, and they are deleted from `content`.
    """
    stats = content["stats"]
    latest_days = dict(list(stats["daily"].items())[-MAX_DAYS:])
    results = content | {"stats": stats | {"daily": latest_days}}
    # The order of days needs a list, since a JavaScript object puts numeric keys first.
    results["days"] = list(stats["days"])
    if sweep := results.get("kmeans", {}).get("sweep"):
        for fit in sweep.get("fits", ()):
            del fit["centers"]
    # Every "<" is escaped, so that no name in the data can end the script element.
    results_json = documents.encode(_round_floats(results)).decode().replace("<", "\\u003c")
    page = Template(_read_asset("page.html")).substitute(
        style=_read_asset("page.css"),
        script="\n".join(map(_read_asset, SCRIPTS)),
        results=results_json,
        plotly=plotly,
    )
    return page.encode()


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


def _round_floats(value: Any) -> Any:
    """Returns a copy of a JSON document, with every float rounded to SIGNIFICANT_DIGITS."""
    if isinstance(value, dict):
        return {key: _round_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_round_floats(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.{SIGNIFICANT_DIGITS}g}")
    return value
