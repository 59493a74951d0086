"""Every metric equals scikit-learn's, however the rows are cut into files and batches."""

import numpy as np
import pytest
from scipy import stats

from clickmill.evaluation import group_auc, scored_rows, slices
from clickmill.evaluation.estimates import Estimate, student_quantile
from clickmill.evaluation.group_auc import group_metrics
from clickmill.evaluation.row_metrics import overall_metrics
from clickmill.evaluation.slices import slice_metrics
from tests.support.scored_rows import expected_group_aucs, expected_metrics, write_scored

RANDOM = np.random.default_rng(0)
TRUTH = RANDOM.beta(1, 3, 600)
LABELS = RANDOM.random(600) < TRUTH
SCORES = np.float32(
    [
        TRUTH,
        TRUTH.round(1),  # These have many ties, and some are exactly 0 or 1.
        np.full(600, 0.25),
        0.5 + TRUTH * 1e-5,  # These differ only in their last bits.
    ]
)


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(scored_rows, "BATCH_CELLS", 200)
    monkeypatch.setattr(group_auc, "BATCH_CELLS", 28)


def assert_metrics(metrics, labels, scores):
    assert (metrics.rows, metrics.clicks) == (len(labels), labels.sum())
    for model, of_model in enumerate(scores):
        expected = expected_metrics(labels, of_model)
        actual = {name: getattr(metrics, name).of_model(model).value for name in expected}
        assert actual == pytest.approx(expected)


def test_overall_metrics_equal_scikit_learns(tmp_path):
    assert_metrics(overall_metrics(write_scored(tmp_path, LABELS, SCORES, files=3)), LABELS, SCORES)


def test_auc_covariances_equal_delongs_from_all_pairs(tmp_path):
    clicks, others = SCORES[:, LABELS, None], SCORES[:, None, ~LABELS]
    wins = (clicks > others) + 0.5 * (clicks == others)
    expected = np.cov(wins.mean(2)) / LABELS.sum() + np.cov(wins.mean(1)) / (~LABELS).sum()
    actual = overall_metrics(write_scored(tmp_path, LABELS, SCORES, files=2)).auc.covariance
    np.testing.assert_allclose(actual, expected, atol=1e-15)


def test_slices_have_the_metrics_of_their_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(slices, "MAX_SLICES", 4)
    values = np.array(["a"] * 300 + [None] * 200 + ["", "b"] * 5 + [str(n) for n in range(90)])
    labels = LABELS.copy()
    labels[values == "b"], labels[values == ""] = False, True
    found = slice_metrics(write_scored(tmp_path, labels, SCORES[:2], slices=values, files=2))
    names = [("a", False), (None, False), ("", False), ("b", False), (None, True)]
    assert [(each.value, each.is_rest) for each in found] == names
    for each in found:
        rows = np.arange(600) >= 510 if each.is_rest else values == each.value
        assert_metrics(each.metrics, labels[rows], SCORES[:2, rows])


def test_group_auc_is_the_mean_of_each_groups_own(tmp_path):
    groups = np.random.default_rng(1).integers(-1, 25, 600)
    groups[:200] = 3  # This group spans many batches.
    metrics = group_metrics(write_scored(tmp_path, LABELS, SCORES, groups, files=3))
    for model in 0, 1:
        sizes, aucs = expected_group_aucs(LABELS, SCORES[model], np.where(groups < 0, None, groups))
        assert metrics.groups == len(aucs)
        assert metrics.weighted.values[model] == pytest.approx(np.average(aucs, weights=sizes))
        assert metrics.unweighted.values[model] == pytest.approx(aucs.mean())
        assert metrics.unweighted.covariance[model, model] == pytest.approx(stats.sem(aucs) ** 2)


@pytest.mark.parametrize("groups", [np.arange(600), np.full(600, -1)], ids=["single", "missing"])
def test_groups_without_both_labels_give_no_auc(tmp_path, groups):
    metrics = group_metrics(write_scored(tmp_path, LABELS, SCORES, groups))
    assert (metrics.groups, *metrics.weighted.of_model(0)) == (0, None, None)


def test_few_rows_give_a_wide_interval_or_none(tmp_path):
    labels = np.array([0, 0, 0, 1, 1], bool)
    perfect = overall_metrics(write_scored(tmp_path, labels, [np.linspace(0.1, 0.9, 5)]))
    assert perfect.auc.of_model(0) == (1, pytest.approx((0.025**0.5, 1)))
    one_row = overall_metrics(write_scored(tmp_path, labels[:1], [np.array([0.5])]))
    assert one_row.log_loss.of_model(0) == (pytest.approx(np.log(2)), None)


def test_difference_of_means_widens_by_students_interval_over_seeds():
    estimate = Estimate(np.array([0.1, 0.3, 0.2, 0.7]), np.zeros((4, 4)))
    expected = stats.ttest_1samp([0.1, 0.3, 0.2], 0).confidence_interval()
    interval = estimate.difference_of_means([0, 1, 2], [3]).interval
    assert interval == pytest.approx((expected.low - 0.7, expected.high - 0.7), abs=1e-4)
    for degrees in range(1, 100):
        assert student_quantile(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), abs=0.01)
