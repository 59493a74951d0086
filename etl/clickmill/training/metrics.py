"""This module computes AUC, log loss and calibration from a histogram of logits.

Histograms add up across batches and ranks, so no score has to be kept or sorted.
"""

from typing import Any

import numpy as np

from clickmill.arrays import Array

MAX_LOGIT = 20
"""The bins cover the logits from -20 to 20. Any logit beyond that goes into the outermost bin."""
FINE_BINS = 1 << 20
"""The final metrics use this many bins. Rows in one bin tie, and their odds are within 0.004%."""
COARSE_BINS = 1 << 15
"""The learning curve uses this many bins, since it is measured many times."""
RELIABILITY_GROUPS = 10
BISECTION_STEPS = 30
# These index the rows of `MetricHistogram.sums`.
ROWS, CLICKS, PREDICTED, LOSS = range(4)


class MetricHistogram:
    """A histogram of logits, from which the metrics of a set of predictions are computed.

    `sums` has a column for each bin. It holds the number of rows, the number of clicks, the sum of
    the predicted probabilities and the sum of the log losses.
    """

    def __init__(self, bin_count: int) -> None:
        self.sums = np.zeros((4, bin_count))

    def add(
        self, logits: Array, labels: Array, weights: Array | None = None, negative_rate: float = 1
    ) -> None:
        """Adds a batch of predictions, whose labels are 0 or 1. A row counts as its weight.

        An unclicked row also counts for those that `negative_rate` has dropped.
        """
        counts = 1.0 if weights is None else weights.astype(np.float64)
        if negative_rate < 1:
            counts = counts * np.where(labels == 1, 1, 1 / negative_rate)
        logits = logits.astype(np.float64)
        bin_count = self.sums.shape[1]
        positions = (np.nan_to_num(logits) + MAX_LOGIT) * (bin_count / (2 * MAX_LOGIT))
        bins = positions.clip(0, bin_count - 1).astype(np.intp)
        # A logit that is not finite needs no warning, since the caller sees it in the loss.
        with np.errstate(invalid="ignore"):
            probabilities = _sigmoid(logits)
            losses = np.logaddexp(0, logits) - labels * logits
        np.add.at(self.sums[ROWS], bins, counts)
        np.add.at(self.sums[CLICKS], bins, labels.astype(np.float64) * counts)
        np.add.at(self.sums[PREDICTED], bins, probabilities * counts)
        np.add.at(self.sums[LOSS], bins, losses * counts)

    def metrics(self) -> dict[str, Any]:
        """Returns the AUC, the log loss, the calibration and the numbers of rows and clicks.

        Calibration is predicted clicks over observed clicks, and is None if there are no clicks.
        The AUC is None unless there are both clicks and non-clicks.
        """
        rows, clicks, predicted, loss = self.sums.sum(axis=1).tolist()
        # The AUC is the fraction of (click, non-click) pairs in which the click scores higher. A
        # pair within one bin counts as half.
        non_clicks = self.sums[ROWS] - self.sums[CLICKS]
        non_clicks_below = np.cumsum(non_clicks) - non_clicks / 2
        # This is a sum, because a dot product would wake BLAS's threads beside torch's.
        correct_pairs = float((self.sums[CLICKS] * non_clicks_below).sum())
        return {
            "auc": correct_pairs / (clicks * (rows - clicks)) if 0 < clicks < rows else None,
            "log_loss": loss / rows if rows else 0.0,
            "calibration": predicted / clicks if clicks else None,
            "rows": round(rows),
            "clicks": round(clicks),
        }

    def final_metrics(self) -> dict[str, Any]:
        """Returns `metrics` and the reliability."""
        return self.metrics() | {"reliability": self.reliability()}

    def calibrating_shift(self, click_rate: float) -> float:
        """Returns the constant to add to the logits so that the mean score is `click_rate`.

        The clicks among these rows count for the share `click_rate` of that mean, however many
        there are. That removes the sample's largest source of noise.
        """
        clicks = self.sums[CLICKS]
        non_clicks = self.sums[ROWS] - clicks
        if not clicks.any() or not non_clicks.any():
            return 0
        shares = click_rate * clicks / clicks.sum()
        shares += (1 - click_rate) * non_clicks / non_clicks.sum()
        bins = np.flatnonzero(shares)
        logits = (bins + 0.5) * (2 * MAX_LOGIT / len(shares)) - MAX_LOGIT
        low, high = -2.0 * MAX_LOGIT, 2.0 * MAX_LOGIT
        for _ in range(BISECTION_STEPS):
            shift = (low + high) / 2
            if (shares[bins] * _sigmoid(logits + shift)).sum() < click_rate:
                low = shift
            else:
                high = shift
        return (low + high) / 2

    def reliability(self) -> list[dict[str, Any]]:
        """Returns the predicted and the observed click rate for each decile of the scores."""
        rows_below = np.cumsum(self.sums[ROWS]) - self.sums[ROWS]
        group_of_bin = (rows_below * RELIABILITY_GROUPS // self.sums[ROWS].sum()).astype(np.intp)
        group_sums = np.array([np.bincount(group_of_bin, weights=sums) for sums in self.sums])
        return [
            {"rows": round(rows), "predicted": predicted / rows, "observed": clicks / rows}
            for rows, clicks, predicted, _ in group_sums.T.tolist()
            if rows
        ]


class ClassCounts:
    """The sums from which the metrics of predictions among several classes are computed."""

    def __init__(self) -> None:
        self.sums = np.zeros((3, 1))
        """The number of predictions, the number of right ones, and the sum of the log losses."""

    def add(self, logits: Array, labels: Array) -> None:
        """Adds a batch, which has a row of logits and a class for each prediction."""
        with np.errstate(invalid="ignore"):  # The caller sees such a logit in the loss.
            losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
        right = np.count_nonzero(logits.argmax(axis=1) == labels)
        self.sums[:, 0] += np.array([len(labels), right, losses.sum(dtype=np.float64)])

    def metrics(self) -> dict[str, Any]:
        """Returns the accuracy and the log loss."""
        count, right, loss = self.sums[:, 0].tolist()
        return {"accuracy": right / count, "log_loss": loss / count}


def _sigmoid(logits: Array) -> Array:
    """Returns the probability for each logit, in a form that cannot overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))
