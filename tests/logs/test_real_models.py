"""With default settings, Wide & Deep does as well on real logs as a logistic regression."""

import gzip
import re
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytestmark = pytest.mark.slow

MANUAL = Path(__file__).parents[2] / "docs/schemas.md"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("name", "label", "header_lines", "min_auc"),
    [("avazu_train.csv.gz", "click", 1, 0.705 - 0.018), ("frappe.libfm.gz", "1", 0, 0.915 - 0.005)],
)
def test_the_last_fifth_is_predicted(jobs, real_data, tmp_path, name, label, header_lines, min_auc):
    lines = gzip.decompress((real_data / "own" / name).read_bytes()).splitlines(keepends=True)
    header, rows = lines[:header_lines], lines[header_lines:]
    cut = len(rows) * 4 // 5
    (tmp_path / "log.train.txt").write_bytes(b"".join(header + rows[:cut]))
    (tmp_path / "log.test.txt").write_bytes(b"".join(header + rows[cut:]))
    jobs.prepare(sorted(tmp_path.glob("log.*")), label=label)
    assert jobs.train(model="wdl", valid_days="log.test").auc >= min_auc


def test_the_manuals_wide_and_deep_example(jobs, real_data, tmp_path):
    schema = re.search(r"```toml\n(# adult\.toml\n.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    (tmp_path / "adult.toml").write_text(schema)
    files = [real_data / "own" / name for name in ("adult.data.gz", "adult.test.gz")]
    assert jobs.prepare(files, schema=tmp_path / "adult.toml").rows == 32_561 + 16_281
    assert jobs.train(model="wdl", valid_days="adult.test").auc >= 0.906 - 0.005
