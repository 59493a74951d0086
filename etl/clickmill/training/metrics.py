"""AUC, log loss and calibration from histograms, which add up across batches and ranks."""

from typing import Any

import numpy as np

from clickmill.arrays import Array

LOGIT_LIMIT = 20
FINE_BINS, COARSE_BINS = 1 << 20, 1 << 15
"""Rows in one bin count as tied. With FINE_BINS, their odds differ by under 0.004%."""
GROUPS = 10
ROWS, CLICKS, PREDICTED, LOSS = range(4)


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


class Tally:
    def __init__(self, bins: int) -> None:
        self.sums = np.zeros((4, bins))

    def add(self, logits: Array, labels: Array) -> None:
        logits, count = logits.astype(np.float64), self.sums.shape[1]
        places = (np.nan_to_num(logits) + LOGIT_LIMIT) * (count / (2 * LOGIT_LIMIT))
        bins = places.clip(0, count - 1).astype(np.intp)
        with np.errstate(invalid="ignore"):  # The loss then shows it.
            figures: tuple[Array | float, ...] = (
                1.0,
                labels.astype(np.float64),
                sigmoid(logits),
                np.logaddexp(0, logits) - labels * logits,
            )
        for sums, values in zip(self.sums, figures, strict=True):
            np.add.at(sums, bins, values)

    def figures(self) -> dict[str, Any]:
        """AUC needs both clicks and other rows, and calibration needs clicks."""
        rows, clicks, predicted, loss = self.sums.sum(axis=1).tolist()
        others = self.sums[ROWS] - self.sums[CLICKS]
        # A sum rather than a dot product, which would wake BLAS's threads beside torch's.
        ordered = float((self.sums[CLICKS] * (np.cumsum(others) - others / 2)).sum())
        return {
            "auc": ordered / (clicks * (rows - clicks)) if 0 < clicks < rows else None,
            "log_loss": loss / rows,
            "calibration": predicted / clicks if clicks else None,
            "rows": round(rows),
            "clicks": round(clicks),
        }

    def reliability(self) -> list[dict[str, Any]]:
        """For each tenth of the rows by score, the predicted and the observed click rate."""
        before = np.cumsum(self.sums[ROWS]) - self.sums[ROWS]
        groups = (before * GROUPS // self.sums[ROWS].sum()).astype(np.intp)
        totals = np.array([np.bincount(groups, sums) for sums in self.sums]).T.tolist()
        return [
            {"rows": round(rows), "predicted": predicted / rows, "observed": clicks / rows}
            for rows, clicks, predicted, _ in totals
            if rows
        ]
