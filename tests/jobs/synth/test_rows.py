"""Synthetic rows match Criteo's statistics, and hold segments and clicks that can be learned."""

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, roc_auc_score
from sklearn.preprocessing import OneHotEncoder, scale

from clickmill import KMeans
from clickmill.arrays import dense_values
from clickmill.backends import host
from clickmill.criteo import CRITEO
from clickmill.jobs.synth.rows import draw_block

BLOCK, SEGMENTS = draw_block(seed=0, day=0, index=0, rows=100_000)
KEYS = dict(zip(CRITEO.features, BLOCK.keys, strict=True))
MISSING = dict(zip(CRITEO.features, BLOCK.missing, strict=True))


def test_click_rate_and_row_length_are_the_published_ones():
    assert BLOCK.labels.mean() == pytest.approx(0.033, abs=0.003)
    assert len(host().format_lines(BLOCK, CRITEO)) / len(BLOCK) == pytest.approx(253.7, abs=2)


@pytest.mark.parametrize(
    ("names", "share"),
    [
        ("I3 I13", 0.241),
        ("I5 I11", 0.423),
        ("I6 I10", 0.087),
        ("I8 I9 C2", 0),
        ("C1 C10 C11 C20 C21 C22", 0.038),
        ("C14 C16 C17 C23", 0.341),
    ],
)
def test_null_groups_are_the_published_ones(names, share):
    first, *others = (MISSING[name] for name in names.split())
    assert first.mean() == pytest.approx(share, abs=0.005)
    assert all((other == first).all() for other in others)


@pytest.mark.parametrize(
    ("name", "distinct", "top_share"),
    [
        ("C1", 679, 0.327),
        ("C3", 1020, 0.032),
        ("C6", 3, 0.871),
        ("C12", 1049, 0.236),
        ("C18", 76, 0.497),
    ],
)
def test_skew_is_that_of_2009_real_rows(name, distinct, top_share):
    present = ~MISSING[name]
    assert len(set(KEYS[name][:2009][present[:2009]])) == pytest.approx(distinct, rel=0.15)
    _, counts = np.unique(KEYS[name][present], return_counts=True)
    assert counts.max() / counts.sum() == pytest.approx(top_share, abs=0.01)


@pytest.mark.parametrize(
    ("name", "median", "p90"),
    [("I1", 7, 60), ("I2", 211, 1059), ("I5", 5, 40), ("I8", 8, 241), ("I12", 3640, 37_564)],
)
def test_dense_quantiles_are_the_published_ones(name, median, p90):
    values = dense_values(KEYS[name][~MISSING[name]])
    assert np.quantile(values, [0.5, 0.9]) == pytest.approx([median, p90], rel=0.1)


def test_kmeans_finds_the_planted_segments():
    dense = np.where(BLOCK.missing[:13], 0, dense_values(BLOCK.keys[:13])).T
    labels = KMeans(6, random_state=0).fit_predict(scale(np.log1p(dense.clip(0))))
    assert adjusted_rand_score(SEGMENTS, labels) > 0.6


def test_clicks_can_be_learned_from_one_day_and_predicted_on_another():
    def features(block):
        return block.keys[[CRITEO.features.index(name) for name in ("I9", "C2", "C4", "C15")]].T

    other, _ = draw_block(seed=0, day=1, index=0, rows=30_000)
    encoder = OneHotEncoder(handle_unknown="ignore").fit(features(BLOCK))
    model = LogisticRegression(C=0.1).fit(encoder.transform(features(BLOCK)), BLOCK.labels)
    assert (
        roc_auc_score(other.labels, model.decision_function(encoder.transform(features(other))))
        > 0.65
    )
