"""This module computes the metrics that treat each row as one observation.

Each metric is a smooth function of means over the rows. So its covariances follow from the sums and
the cross-products of three numbers for each row and model: the loss, the score, and the placement.
For the AUC that is the method of DeLong et al. (1988), and for the ratios it is the delta method.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from clickmill.arrays import Array
from clickmill.evaluation.estimates import Estimate
from clickmill.evaluation.scored_rows import LABEL, SLICE, ScoredRows, clicks_of, scores_of
from clickmill.evaluation.sorted_scores import SortedScores, run_starts, sort_keys

MIN_PROBABILITY = float(np.finfo(np.float32).eps)
"""The loss clips scores to this distance from 0 and 1, as scikit-learn does for float32."""
# These index the three numbers of a row.
_LOSS, _SCORE, _PLACEMENT = _NUMBERS = range(3)

SliceNumbers = Callable[[pa.Array], Array]
"""A function from the column of slices to each row's slice, counted from 0."""


@dataclass(frozen=True)
class RowMetrics:
    """The metrics of all models on one set of rows."""

    rows: int
    clicks: int
    auc: Estimate
    log_loss: Estimate
    normalized_entropy: Estimate
    """The log loss, divided by that of predicting these rows' click rate for each of them."""
    calibration: Estimate
    """The predicted clicks, divided by the observed ones."""


def overall_metrics(rows: ScoredRows) -> RowMetrics:
    """Returns the metrics of all rows together."""
    [metrics] = metrics_by_slice(rows, None, 1)
    return metrics


def metrics_by_slice(
    rows: ScoredRows, slice_numbers: SliceNumbers | None, slice_count: int
) -> list[RowMetrics]:
    """Returns the metrics of each slice."""
    names = [LABEL, SLICE] if slice_numbers else [LABEL]
    models = range(rows.model_count)

    def numbers_of(batch: pa.RecordBatch) -> Array | None:
        return slice_numbers(batch[SLICE]) if slice_numbers else None

    def sort_model(model: int) -> SortedScores:
        batches = (
            (sort_keys(numbers_of(batch), scores_of(batch, model)), clicks_of(batch))
            for batch in rows.batches(*names, models=[model])
        )
        return SortedScores(rows.folder / f"sorted-{model}", batches)

    sorted_scores = [sort_model(model) for model in models]
    moments = _Moments(slice_count, rows.model_count)
    for batch in rows.batches(*names, models=models):
        is_click, numbers = clicks_of(batch), numbers_of(batch)
        classes = is_click.astype(np.uint16) if numbers is None else 2 * numbers + is_click
        order = classes.argsort(kind="stable")
        values = np.empty((len(_NUMBERS), rows.model_count, len(batch)))
        for model in models:
            scores = scores_of(batch, model)
            placements = sorted_scores[model].placements(sort_keys(numbers, scores), is_click)
            values[_PLACEMENT, model] = placements[order]
            values[_SCORE, model] = scores[order]
        clipped = values[_SCORE].clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)
        values[_LOSS] = -np.log(np.where(is_click[order], clipped, 1 - clipped))
        moments.add(classes[order], values)
    return [moments.metrics(index) for index in range(slice_count)]


class _Moments:
    """The counts, sums and cross-products of each class of rows. A class is a slice and a label."""

    def __init__(self, slice_count: int, model_count: int) -> None:
        self._counts = np.zeros((slice_count, 2))
        self._sums = np.zeros((slice_count, 2, len(_NUMBERS), model_count))
        self._products = np.zeros((slice_count, 2, len(_NUMBERS), model_count, model_count))

    def add(self, classes: Array, values: Array) -> None:
        """Adds rows that are sorted by class. `values` has the shape (numbers, models, rows)."""
        starts = run_starts(classes)
        for start, stop in zip(starts, [*starts[1:], len(classes)], strict=True):
            index = divmod(int(classes[start]), 2)
            of_class = values[:, :, start:stop]
            self._counts[index] += stop - start
            self._sums[index] += of_class.sum(axis=2)
            self._products[index] += of_class @ of_class.transpose(0, 2, 1)

    def metrics(self, index: int) -> RowMetrics:
        """Returns the metrics of one slice. Whatever would divide by 0 becomes NaN."""
        others, clicks = self._counts[index]
        rows = others + clicks
        sums, products = self._sums[index], self._products[index]
        with np.errstate(divide="ignore", invalid="ignore"):
            rate = clicks / rows if clicks else np.float64("nan")
            entropy = -rate * np.log(rate) - (1 - rate) * np.log(1 - rate)
            loss, score, _ = sums.sum(axis=0) / rows
            calibration = score / rate
            entropy_slope = np.log((1 - rate) / rate)
            loss_covariance = self._covariance(index, _LOSS, np.zeros_like(loss))
            entropy_covariance = self._covariance(index, _LOSS, loss / entropy * entropy_slope)
            auc_covariance = sum(
                _covariance_of_mean(count, sums[label, _PLACEMENT], products[label, _PLACEMENT])
                for label, count in enumerate([others, clicks])
            )
            auc = sums[1, _PLACEMENT] / (clicks if others else np.nan)
            return RowMetrics(
                rows=int(rows),
                clicks=int(clicks),
                auc=Estimate(auc, np.asarray(auc_covariance), "logit", int(min(others, clicks))),
                log_loss=Estimate(loss, loss_covariance, "log"),
                normalized_entropy=Estimate(loss / entropy, entropy_covariance / entropy**2, "log"),
                calibration=Estimate(
                    calibration, self._covariance(index, _SCORE, calibration) / rate**2, "log"
                ),
            )

    def _covariance(self, index: int, number: int, slopes: Array) -> Array:
        """Returns the covariances of the means of (a row's number - its model's slope * label)."""
        clicks = self._counts[index, 1]
        sums = self._sums[index, :, number]
        mixed = np.outer(sums[1], slopes)
        products = self._products[index, :, number].sum(axis=0) - mixed - mixed.T
        products += clicks * np.outer(slopes, slopes)
        rows = self._counts[index].sum()
        return _covariance_of_mean(rows, sums.sum(axis=0) - clicks * slopes, products)


def _covariance_of_mean(count: float, sums: Array, products: Array) -> Array:
    if count <= 1:
        return np.full_like(products, np.nan)
    return np.asarray((products - np.outer(sums, sums) / count) / (count * (count - 1)))
