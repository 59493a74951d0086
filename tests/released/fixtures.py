"""This module locates the release's fixtures, and compares stored rows and files."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa

RELEASE = Path(__file__).with_name("da5fbbe")
DIGESTS = json.loads((RELEASE / "digests.json").read_text())
SURFACE = json.loads((RELEASE / "surface.json").read_text())
RECIPES = [name.removeprefix("recipes/") for name in DIGESTS if name.startswith("recipes/")]


def assert_same_rows(found, expected):
    """Checks that two Arrow tables are equal, apart from rounding in float columns.

    Floats may differ in the last bit, as NumPy's logarithms do between types of CPU.
    """
    assert found.schema.equals(expected.schema)
    for field in expected.schema:
        values, wanted = found[field.name], expected[field.name]
        if pa.types.is_floating(field.type):
            np.testing.assert_allclose(values, wanted, rtol=1e-6, atol=1e-7, err_msg=field.name)
        else:
            assert values.equals(wanted), field.name


def write_times(base):
    """Returns the inode and modification time of each file of raw days, results and counts.

    Writing a file changes them.
    """
    names = "crit_orig", "crit_parquet", "transform", "clusters", "stats.json"
    tops = [base / name for name in (*names, ".clickmill/counts", ".clickmill/described.json")]
    files = [path for top in tops for path in (top, *top.rglob("*")) if path.is_file()]
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}
