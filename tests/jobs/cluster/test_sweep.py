"""A sweep gives evidence for each k, and says when that does not separate them."""

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from clickmill.clustering.scores import adjusted_rand_index
from clickmill.jobs.cluster.sweep import SweepEntry, suggest_k
from tests.support import oracle
from tests.support.rows import write_text
from tests.support.segments import CATEGORIES, document_of, full_rows, planted_rows


def test_planted_k_is_stable_and_clearly_the_best(mill, tmp_path):
    days = [planted_rows(600, seed, shares=[0.25] * 4)[0] for seed in range(2)]
    mill.prepare([write_text(tmp_path / f"day_{n}", rows) for n, rows in enumerate(days)])
    result = mill.cluster(k="2,4,7", columns=["I1", *CATEGORIES])
    found, raw = document_of(result), pd.concat(days)
    assert (result.k, found["sweep"]["candidates"]) == (4, [4])
    assert result.verdict.startswith("k = 4 has clearly the best silhouette")
    merged, planted, split = found["sweep"]["fits"]
    for score in "stability", "stability_across_days":
        assert planted[score] > 0.99 > max(merged[score], split[score])
    rows = full_rows(raw, found)
    for fit in merged, planted, split:
        labels, _ = oracle.nearest(rows, fit["centers"])
        scores = metrics.silhouette_samples(rows, labels)
        margin = 1.96 * scores.std(ddof=1) / len(rows) ** 0.5
        expected = [scores.mean() - margin, scores.mean() + margin]
        assert fit["silhouette_interval"] == pytest.approx(expected, abs=1e-5)
        rates = raw["label"].groupby(labels).mean()
        assert fit["click_rate_range"] == pytest.approx([rates.min(), rates.max()])


def entry(k, silhouette, spread, stability=0.9, days=None):
    return SweepEntry(
        k=k,
        inertia=0,
        davies_bouldin=0,
        silhouette=silhouette,
        silhouette_interval=(silhouette - 0.003, silhouette + 0.003),
        stability=stability,
        stability_across_days=days,
        click_rate_spread=spread,
        iterations=1,
        converged=True,
        centers=[],
    )


def test_click_rates_decide_between_fits_that_are_about_as_good():
    close = [entry(2, 0.191, 0.02), entry(6, 0.182, 0.09), entry(7, 0.18, 0.095)]
    others = [
        entry(8, 0.12, 0.2),
        entry(9, 0.3, 0.2, stability=0.5),
        entry(10, 0.19, 0.2, days=0.4),
    ]
    suggested, candidates, verdict = suggest_k(close + others)
    assert (suggested, candidates) == (6, [2, 6, 7, 10])
    assert verdict.startswith("The evidence does not separate k = 2, 6, 7 and 10")
    assert suggest_k([entry(2, 0.18, None), entry(3, 0.19, None)])[:2] == (3, [2, 3])
    assert "No k is stable" in suggest_k([entry(2, 0.2, 0, 0.3), entry(3, 0.1, 0, 0.2)])[2]


def test_adjusted_rand_index_equals_scikit_learns():
    random = np.random.default_rng(0)
    for left_count, right_count in (1, 1), (1, 4), (3, 5), (40, 2):
        left = random.integers(left_count, size=300)
        right = np.where(random.random(300) < 0.5, left, random.integers(right_count, size=300))
        assert adjusted_rand_index(left, right) == pytest.approx(
            metrics.adjusted_rand_score(left, right)
        )
