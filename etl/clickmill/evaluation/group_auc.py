"""This module computes the AUC within groups of rows, such as users or requests.

Only a group with both a click and an unclicked row has an AUC. The intervals treat each such group
as one observation, since the rows of a group are seldom independent.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.evaluation.estimates import Estimate
from clickmill.evaluation.scored_rows import (
    BATCH_CELLS,
    GROUP,
    LABEL,
    ScoredRows,
    clicks_of,
    scores_of,
)
from clickmill.evaluation.sorted_scores import (
    SCORE_BITS,
    SortedScores,
    count_below,
    run_starts,
    sort_file,
    sort_keys,
)
from clickmill.storage.arrow import arrow_values

# These index the totals of a group. Each model's correctly ordered pairs follow them.
_CLICKS, _PAIRS, _FIRST_MODEL = range(3)


@dataclass(frozen=True)
class GroupMetrics:
    """The means of the groups' AUCs, for all models."""

    groups: int
    """The number of groups that have an AUC."""
    weighted: Estimate
    """The mean in which each group counts by its rows."""
    unweighted: Estimate


def group_metrics(rows: ScoredRows) -> GroupMetrics:
    """Returns the AUC within groups. It leaves out the rows whose group is missing."""
    numbers = _number_groups(rows)

    def batches(model: int) -> Iterator[tuple[Array, Array]]:
        start = 0
        for batch in _grouped(rows, LABEL, models=[model]):
            keys = sort_keys(numbers[start : start + len(batch)], scores_of(batch, model))
            yield keys, clicks_of(batch)
            start += len(batch)

    sorted_scores = [
        SortedScores(rows.folder / f"sorted-{model}", batches(model))
        for model in range(rows.model_count)
    ]
    weighted, unweighted = _WeightedMean(rows.model_count), _WeightedMean(rows.model_count)
    for totals in _group_totals(sorted_scores):
        with_pairs = totals[:, totals[_PAIRS] > 0]
        clicks, pairs = with_pairs[_CLICKS], with_pairs[_PAIRS]
        aucs = with_pairs[_FIRST_MODEL:] / pairs
        weighted.add(aucs, clicks + pairs / clicks)
        unweighted.add(aucs, np.ones_like(clicks))
    return GroupMetrics(weighted.count, weighted.estimate(), unweighted.estimate())


def _grouped(rows: ScoredRows, *names: str, models: Sequence[int] = ()) -> Iterator[pa.RecordBatch]:
    for batch in rows.batches(GROUP, *names, models=models):
        yield batch.drop_null() if batch[GROUP].null_count else batch


def _number_groups(rows: ScoredRows) -> Array:
    """Returns each row's group as a number that fits in a sort key: the rank of its hash."""
    hashes_path, numbers_path = rows.folder / "hashes", rows.folder / "groups"
    with hashes_path.open("wb") as file:
        for batch in _grouped(rows):
            file.write(arrow_values(batch[GROUP], np.uint64).data)
    sorted_hashes = sort_file(hashes_path)
    if not len(sorted_hashes):
        return sorted_hashes
    with numbers_path.open("wb") as file:
        for batch in _grouped(rows):
            hashes, indices = np.unique(arrow_values(batch[GROUP], np.uint64), return_inverse=True)
            file.write(sorted_hashes.searchsorted(hashes).astype(np.uint64)[indices].data)
    hashes_path.unlink()
    return np.memmap(numbers_path, np.uint64, "r")


def _group_totals(sorted_scores: Sequence[SortedScores]) -> Iterator[Array]:
    """Yields matrices with a column of totals for each group that has a click.

    Every model has the same groups at the same positions of its sorted clicks.
    """
    first_model = sorted_scores[0].clicks
    batch_rows = BATCH_CELLS // len(sorted_scores)
    carried = np.zeros(_FIRST_MODEL + len(sorted_scores))
    for start in range(0, len(first_model), batch_rows):
        stop = min(start + batch_rows, len(first_model))
        by_click = np.ones((len(carried), stop - start))
        for model, scores in enumerate(sorted_scores):
            counts = count_below(scores.others, scores.clicks[start:stop])
            by_click[_FIRST_MODEL + model], by_click[_PAIRS] = counts
        groups = first_model[start:stop] >> SCORE_BITS
        totals = np.add.reduceat(by_click, run_starts(groups), axis=1)
        totals[:, 0] += carried
        if stop < len(first_model) and first_model[stop] >> SCORE_BITS == groups[-1]:
            carried, totals = totals[:, -1], totals[:, :-1]  # The next batch continues this group.
        else:
            carried = np.zeros_like(carried)
        yield totals


class _WeightedMean:
    """The sums from which a weighted mean of the groups' AUCs and its covariances follow."""

    def __init__(self, model_count: int) -> None:
        self.count = 0
        self._sums = np.zeros(1 + model_count)
        """The sum of the weights, and then each model's sum of weighted AUCs."""
        self._products = np.zeros((1 + model_count, 1 + model_count))

    def add(self, aucs: Array, weights: Array) -> None:
        """Adds groups. `aucs` has the shape (models, groups)."""
        terms = np.vstack([weights, aucs * weights])
        self.count += len(weights)
        self._sums += terms.sum(axis=1)
        self._products += terms @ terms.T

    def estimate(self) -> Estimate:
        """Returns the means. A group's residual is its weight times (its AUC - the mean)."""
        total = self._sums[0] or np.nan
        means = self._sums[1:] / total
        to_residuals = np.column_stack([-means, np.eye(len(means))])
        correction = self.count / (self.count - 1) if self.count > 1 else np.nan
        covariance = to_residuals @ self._products @ to_residuals.T * correction / total**2
        return Estimate(means, covariance, "logit", self.count)
