"""Puts the results, our scripts and plotly.js in one file.

Results go in as JSON alone, and the scripts write them only as text. plotly.js comes from Plotly's
Python package, and is packed, since it would fill the page's 5 MB by itself.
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
FOLDER = Path(__file__).parent / "assets"
SCRIPTS = "elements.js", "charts.js", "columns.js", "days.js", "clusters.js", "models.js", "main.js"
MAX_DAYS = 200
"""The figures of each column in each day are shown for the latest days, to bound the page."""


def render(content: dict[str, Any]) -> bytes:
    stats = content["stats"]
    slim = content | {"stats": stats | {"daily": dict(list(stats["daily"].items())[-MAX_DAYS:])}}
    slim["days"] = list(stats["days"])  # JavaScript would put names that are numbers first.
    for fit in (slim.get("kmeans", {}).get("sweep") or {}).get("fits", ()):
        del fit["centers"]
    page = Template((FOLDER / "page.html").read_text("utf-8")).substitute(
        style=(FOLDER / "page.css").read_text("utf-8"),
        script="\n".join((FOLDER / name).read_text("utf-8") for name in SCRIPTS),
        # No "<", so that no name can end the element.
        results=documents.encode(_rounded(slim)).decode().replace("<", "\\u003c"),
        plotly=base64.b64encode(isal_zlib.compress(_plotly(), 3, 31)).decode(),
    )
    return page.encode()


def _plotly() -> bytes:
    """Without importing the package, which would take longer than all else here."""
    spec = find_spec("plotly")
    path = Path(spec.origin).parent / "package_data/plotly.min.js" if spec and spec.origin else None
    if path is None or not path.is_file():
        raise ResourceError("The report needs plotly.min.js.\nInstall the Python package plotly.")
    return path.read_bytes()


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_rounded, value))
    return float(f"{value:.6g}") if isinstance(value, float) else value
