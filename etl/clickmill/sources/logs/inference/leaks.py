"""Finds columns that give the label away, most likely because they are known only afterwards."""

from functools import lru_cache

import numpy as np

from clickmill.arrays import Array

MIN_CLASS_ROWS = 10
"""With fewer rows of either label, a column may predict it by chance."""
MIN_LEAK_AUC = 0.99
MAX_CHANCE = 1e-9
"""A column's rows must be less likely than this to all have the label 1 by chance."""
FOLDS = 5


def describe_leak(indices: Array, numbers: Array | None, labels: Array) -> str | None:
    """Returns a clause that says how a column gives the label away, or None if it does not.

    `indices` has each row's distinct value, or 0 if it is missing. `numbers` has each row's number
    if the column is numeric.
    """
    click_count = int(labels.sum())
    if min(click_count, len(labels) - click_count) < MIN_CLASS_ROWS:
        return None
    auc = _auc(_click_rates_of_other_rows(indices, labels), labels)
    if numbers is not None:
        rank_auc = _auc(np.nan_to_num(numbers, nan=-np.inf), labels)
        auc = max(auc, rank_auc, 1 - rank_auc)
    if auc >= MIN_LEAK_AUC:
        return f"alone, it predicts the label with an AUC of {auc:.3f}"

    # A purchase or a dwell time has one value, or none, until there is a click.
    is_unusual = indices != np.bincount(indices).argmax()
    chance = (click_count / len(labels)) ** int(is_unusual.sum())
    if labels[is_unusual].all() and chance < MAX_CHANCE:
        return "every row in which it differs from its usual value has the label 1"
    return None


def _click_rates_of_other_rows(indices: Array, labels: Array) -> Array:
    """Returns the click rate of each row's value in the other folds. So ids predict nothing."""
    folds = _folds(len(labels))
    groups = indices.astype(np.int64) * FOLDS + folds
    size = (int(indices.max()) + 1) * FOLDS

    def in_other_folds(weights: Array | None) -> Array:
        sums = np.bincount(groups, weights, size).reshape(-1, FOLDS)
        return np.asarray((sums.sum(axis=1, keepdims=True) - sums).ravel()[groups])

    return np.asarray((in_other_folds(labels) + labels.mean()) / (in_other_folds(None) + 1))


@lru_cache(maxsize=1)
def _folds(row_count: int) -> Array:
    return np.random.default_rng(0).permutation(row_count) % FOLDS


def _auc(scores: Array, labels: Array) -> float:
    _, ranks = np.unique(scores, return_inverse=True)
    clicks = np.bincount(ranks, labels)
    others = np.bincount(ranks) - clicks
    pairs_in_order = clicks @ (np.cumsum(others) - others / 2)
    return float(pairs_in_order / (clicks.sum() * others.sum()))
