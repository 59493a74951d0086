"""`synth` writes the same seeded rows in each format, and keeps them apart from real days."""

import gzip
import json

import pyarrow.parquet as pq
import pytest

import clickmill
from clickmill import DataError, WorkspaceError
from tests.support import oracle
from tests.support.commands import contents, write_times
from tests.support.rows import as_table, make_rows, write_text


def test_each_format_holds_the_same_seeded_rows(mill, base):
    raw = base / "crit_orig"
    mill.synth(days="0,3", rows=33_000)
    text = (raw / "day_3").read_bytes()
    rows = oracle.read_text(raw / "day_3")
    assert len(rows) == len(rows.drop_duplicates()) == 33_000
    assert text != (raw / "day_0").read_bytes()
    mill.synth(days=3, rows=33_000, format="gzip")
    assert gzip.decompress((raw / "day_3.gz").read_bytes()) == text
    mill.synth(days=3, rows=33_000, format="parquet")
    [part] = raw.glob("day=2015-02-18/part-*.snappy.parquet")
    assert pq.ParquetFile(part).read().equals(as_table(rows))
    assert sorted(path.name for path in raw.glob("day*")) == ["day=2015-02-18", "day_0"]
    mill.synth(days=3, rows=33_000, seed=1)
    assert (raw / "day_3").read_bytes() != text
    before = write_times(raw)
    assert mill.synth(days=3, rows=33_000, seed=1).reused
    assert write_times(raw) == before


@pytest.mark.parametrize("form", ["text", "parquet"])
def test_every_output_says_synthetic_in_any_workspace(mill, base, tmp_path, client, form):
    folder = clickmill.synth(
        base_dir=tmp_path / "other", client=client, rows=300, format=form
    ).folder
    assert mill.run(folder).synthetic
    for name in "stats.json", "clusters/kmeans.json", "transform/transform.json":
        assert json.loads((base / name).read_text())["synthetic"] is True
    assert pq.read_table(base / "crit_parquet").schema.metadata[b"clickmill.synthetic"] == b"true"


def test_synthetic_and_real_days_are_never_mixed(mill, base, tmp_path):
    mill.synth(days=0, rows=100)
    with pytest.raises(DataError, match="day_0 is synthetic and day_1 is not"):
        mill.prepare(write_text(tmp_path / "day_1", make_rows(50)))
    write_text(base / "crit_orig/day_0", make_rows(50))
    before = contents(base, ["crit_orig"])
    with pytest.raises(WorkspaceError, match="has the real day day_0"):
        mill.synth(days=0, rows=100)
    assert contents(base, ["crit_orig"]) == before
    assert not mill.stats().synthetic
