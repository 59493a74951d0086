"""What released versions stored. Each archive is a workspace of synthetic days, made by one."""

import tarfile
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

from clickmill import Transform
from clickmill.transform.description import read_description
from tests.support import oracle
from tests.support.commands import contents
from tests.support.rows import as_table


@pytest.fixture
def transform_1(base):
    """After `synth --days 0-1 --rows 60` and `run --min-count 2 --max-vocab 9 -k 2`."""
    with tarfile.open(Path(__file__).with_name("transform-1.tar.xz")) as archive:
        archive.extractall(base, filter="data")
    return pd.concat(map(oracle.read_text, sorted((base / "crit_orig").glob("day_*"))))


def test_workspace_with_transform_1_is_up_to_date_and_usable(transform_1, mill, base, tmp_path):
    before, rows = contents(base), pq.read_table(base / "crit_parquet")
    assert Transform.load(base / "transform").apply(as_table(transform_1)).equals(rows)
    for day in (base / "crit_orig").glob("day_*"):
        day.unlink()
    result = mill.run()
    assert (result.prepare.reused, result.stats.reused, result.cluster.reused) == (True,) * 3
    mill.export(format="parquet", out=tmp_path / "out")
    assert pq.read_table(tmp_path / "out").equals(rows)
    assert contents(base) == before


def test_fitting_again_gives_the_rows_of_transform_1(transform_1, mill, base):
    before, rows = (
        contents(base, ["transform/vocab", "transform/lookup"]),
        pq.read_table(base / "crit_parquet"),
    )
    released = read_description(base / "transform")
    (base / "transform/transform.json").unlink()
    next((base / "crit_parquet").iterdir()).unlink()
    mill.prepare()
    assert contents(base).items() >= before.items()
    assert pq.read_table(base / "crit_parquet").equals(rows)
    fitted = read_description(base / "transform")
    # NumPy's logarithms differ between types of CPU, in the last bit.
    assert fitted.dense == {
        name: pytest.approx(each, rel=1e-14) for name, each in released.dense.items()
    }
    assert replace(fitted, dense=released.dense).fingerprint == released.fingerprint
