"""Turns estimates into the fields of the result."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from clickmill.evaluation.estimates import Estimate, Figure
from clickmill.evaluation.group_auc import GroupMetrics
from clickmill.evaluation.row_metrics import RowMetrics
from clickmill.evaluation.slices import Slice
from clickmill.jobs.evaluate.result import (
    GROUP_METRIC_NAMES,
    METRIC_NAMES,
    Difference,
    Metrics,
    SliceMetrics,
)

Estimates = Mapping[str, Estimate]
"""The estimates by the names that `Metrics` has for them."""


def named_estimates(metrics: RowMetrics, groups: GroupMetrics | None = None) -> Estimates:
    """Returns the estimates of one set of rows."""
    estimates = {name: getattr(metrics, name) for name in METRIC_NAMES}
    if groups:
        estimates.update(zip(GROUP_METRIC_NAMES, [groups.weighted, groups.unweighted], strict=True))
    return estimates


def model_fields(estimates: Estimates, model: int) -> dict[str, Any]:
    """Returns the fields of `Metrics` for one model."""
    return _fields(estimates, lambda estimate: estimate.of_model(model))


def difference_fields(
    estimates: Estimates, models: Sequence[int], baselines: Sequence[int]
) -> dict[str, Any]:
    """Returns the fields of `Metrics` for the mean of some models minus the mean of others."""
    return _fields(estimates, lambda estimate: estimate.difference_of_means(models, baselines))


def all_differences(estimates: Estimates, names: Sequence[str]) -> tuple[Difference, ...]:
    """Returns the difference of each pair of models. Those with the first model come first."""
    return _differences(estimates, names, itertools.combinations(range(len(names)), 2))


def describe_slice(of_slice: Slice, names: Sequence[str]) -> SliceMetrics:
    """Returns each model's metrics in a slice, and its difference from the first model."""
    estimates = named_estimates(of_slice.metrics)
    return SliceMetrics(
        value=of_slice.value,
        is_rest=of_slice.is_rest,
        rows=of_slice.metrics.rows,
        clicks=of_slice.metrics.clicks,
        models={
            name: Metrics(**model_fields(estimates, index)) for index, name in enumerate(names)
        },
        differences=_differences(estimates, names, ((0, each) for each in range(1, len(names)))),
    )


def _differences(
    estimates: Estimates, names: Sequence[str], pairs: Iterable[tuple[int, int]]
) -> tuple[Difference, ...]:
    return tuple(
        Difference(
            model=names[model],
            baseline=names[baseline],
            **difference_fields(estimates, [model], [baseline]),
        )
        for baseline, model in pairs
    )


def _fields(estimates: Estimates, figure_of: Callable[[Estimate], Figure]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for name, estimate in estimates.items():
        fields[name], fields[f"{name}_interval"] = figure_of(estimate)
    return fields
