"""Each day's shares of the segments take part in the drift check."""

import json

import numpy as np
import pytest

import clickmill
from tests.support.commands import last_log
from tests.support.rows import as_table, write_text
from tests.support.segments import CATEGORIES, planted_rows


def segment_findings(result):
    findings = json.loads(result.path.read_text())["findings"]
    return {each["day"]: each["text"] for each in findings if each["kind"] == "segments"}


def test_new_days_are_compared_without_a_new_fit_or_labels(mill, base, tmp_path):
    frames = [planted_rows(1500, seed)[0] for seed in range(2)]
    frames.append(planted_rows(1500, 2, shares=(0.1, 0.3, 0.2, 0.4))[0].drop(columns="label"))
    days = [write_text(tmp_path / f"day_{n}", rows) for n, rows in enumerate(frames)]
    result = mill.run(days[:2], k=4, columns=CATEGORIES, name="kinds")
    assert segment_findings(result.stats) == {}
    assert "assign" not in last_log(base)
    assert mill.stats().reused

    stats = mill.stats(days[2])
    [(day, text)] = segment_findings(stats).items()
    assert day == "day_2"
    assert text in stats.crossed
    clusters = clickmill.Clusters.load(result.cluster.path)
    sizes = [np.bincount(clusters.assign(as_table(rows))) for rows in frames]
    drift = stats.segment_drift["kinds"]["days"]
    assert [entry["shares"] for entry in drift.values()] == [list(each / 1500) for each in sizes]
    new, old = sizes[2] / 1500, (sizes[0] + sizes[1]) / 3000
    assert drift["day_2"]["psi"] == pytest.approx(((new - old) * np.log(new / old)).sum(), rel=0.01)
    assert f"cluster {np.abs(new - old).argmax()} went from" in text

    days[2].unlink()  # The day's shares are cached.
    assert segment_findings(mill.stats(max_psi=0.3)).keys() == {"day_2"}
    assert segment_findings(mill.stats(max_psi=5)) == {}


def test_run_checks_the_clusters_that_it_has_just_fitted(mill, tmp_path):
    frames = planted_rows(1000)[0], planted_rows(1000, 1, shares=(0.1, 0.3, 0.2, 0.4))[0]
    days = [write_text(tmp_path / f"day_{n}", rows) for n, rows in enumerate(frames)]
    stats = mill.run(days, k=4, columns=CATEGORIES).stats
    assert segment_findings(stats)["day_1"] in stats.crossed
    assert mill.run().stats.reused
