"""Describes the clusters of either algorithm, for the JSON document and the report.

Everything but the map covers all rows.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.clustering.scores import wilson_interval
from clickmill.jobs.cluster.matching import Numbering
from clickmill.jobs.cluster.profile_columns import summarize_columns
from clickmill.jobs.cluster.profile_map import ClusterMap, project_sample
from clickmill.jobs.cluster.profile_tasks import Grouping
from clickmill.jobs.cluster.profile_traits import GroupComparison, TypicalValue
from clickmill.jobs.cluster.sample import Sample, check_precision
from clickmill.jobs.cluster.source import RowSource
from clickmill.jobs.cluster.tallies import ClusterTotals
from clickmill.jobs.session import Session
from clickmill.transform.segments.model import NOISE
from clickmill.transform.segments.space import ClusterSpace
from clickmill.units import format_names

MAX_PROFILES = 100
"""Only this many of the largest clusters get a profile, and any others that have a name."""
DISTINCTIVE_COLUMNS = 3
"""A profile names this many of the columns in which the center stands out most."""
TOP_VALUES = 3
"""A profile lists this many of the commonest values of each clustered category."""


class DistinctiveColumn(msgspec.Struct, frozen=True):
    """A numeric column in which a cluster's center differs from the mean of all rows."""

    column: str
    deviation: float
    """The center minus the column's mean, in standard deviations of the column."""


class RowSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The figures of some rows. The field names are keys in the JSON document."""

    size: int
    clicks: int | None
    """This field and the next two are None if the rows do not say which were clicked."""
    click_rate: float | None
    click_rate_interval: tuple[float, float] | None
    columns: dict[str, dict[str, Any]]
    """By column, the share of missing cells, and the median and quartiles or the top values."""


class ClusterProfile(RowSummary, frozen=True, kw_only=True):
    """The description of one cluster. The field names are keys in the JSON document."""

    cluster: int
    name: str | None
    description: str
    is_missing_pattern: bool
    lift: float | None
    """The cluster's click rate divided by that of all rows."""
    center: dict[str, float]
    """The center by numeric column, in the units of the raw logs where those are known."""
    distinctive: list[DistinctiveColumn]
    categories: list[TypicalValue] | None
    """This is None if another tool prepared the rows, since the meaning of its ids is unknown."""
    days: dict[str, float]
    """For each day, the fraction of its rows that are in the cluster."""


class ClusterDescription(msgspec.Struct, frozen=True, kw_only=True):
    """The fields of the JSON document that describe the clusters."""

    overall: RowSummary
    profiles: list[ClusterProfile]
    noise_profile: ClusterProfile | None
    profile_sample_rows: int
    map: ClusterMap


@dataclass(frozen=True, kw_only=True)
class LabelledRows:
    """What is known once every row has its final cluster."""

    source: RowSource
    space: ClusterSpace
    numbering: Numbering
    label_folder: Path
    """The scratch folder with the label of each row."""
    totals: ClusterTotals
    centers: Array
    """Each cluster's center or mean, and then the mean of any noise."""
    moments: tuple[Array, Array]
    """The mean and the standard deviation of each coordinate, over all rows."""
    sample: Sample


def describe_clusters(session: Session, rows: LabelledRows) -> ClusterDescription:
    """Returns the profiles of the largest clusters, and a map of a sample of the rows."""
    source, sizes = rows.source, rows.totals.sizes
    if source.table.is_external:  # Another tool's numbers may be wider than float32.
        check_precision(session, source.table, rows.space.columns, rows.sample)
    if days := source.days_without_raw_numbers:
        session.progress.warn(
            f"The profiles leave out the numeric columns, because the raw files of "
            f"{format_names(days)} are gone, and the prepared rows do not say which cells were "
            "missing."
        )
    largest = np.argsort(-sizes[:-1], kind="stable")[:MAX_PROFILES].tolist()
    clusters = [*sorted({*largest, *list(rows.numbering.names)[:MAX_PROFILES]}), NOISE]
    groups = np.full(len(sizes), len(clusters), np.uint8)
    groups[clusters] = np.arange(len(clusters))
    grouping = Grouping(rows.label_folder, groups, len(clusters) + 1)
    summaries = summarize_columns(session, source, rows.space, grouping)

    row_count = int(sizes.sum())
    clicks = None if rows.totals.clicks is None else int(rows.totals.clicks.sum())
    overall = _summarize(GroupComparison(-1, row_count, row_count, *summaries), clicks, rows.space)
    profiles = [
        _profile(
            rows,
            cluster,
            GroupComparison(group, int(sizes[cluster]), row_count, *summaries),
            overall,
        )
        for group, cluster in enumerate(clusters if sizes[NOISE] else clusters[:-1])
    ]
    return ClusterDescription(
        overall=overall,
        profiles=[profile for profile in profiles if profile.cluster != NOISE],
        noise_profile=profiles[-1] if sizes[NOISE] else None,
        profile_sample_rows=len(rows.sample.labels),
        map=project_sample(rows.sample, rows.space.layout),
    )


def _profile(
    rows: LabelledRows, cluster: int, comparison: GroupComparison, overall: RowSummary
) -> ClusterProfile:
    totals, space = rows.totals, rows.space
    clicks = None if totals.clicks is None else int(totals.clicks[cluster])
    summary = _summarize(comparison, clicks, space)
    rate, overall_rate = summary.click_rate, overall.click_rate
    click_rates = None if rate is None or overall_rate is None else (rate, overall_rate)
    description, is_missing_pattern = comparison.describe(set(space.columns), click_rates)

    count = len(space.numbers)
    center, means, stds = (
        _round_like_rows(values[:count]) for values in (rows.centers[cluster], *rows.moments)
    )
    deviations = (center - means) / np.where(stds == 0, 1, stds)
    return ClusterProfile(
        **msgspec.structs.asdict(summary),
        cluster=cluster,
        name=rows.numbering.names.get(cluster),
        description=description,
        is_missing_pattern=is_missing_pattern,
        lift=rate / overall_rate if rate is not None and overall_rate else None,
        center={
            axis.name: _raw_value(rows.source, axis.name, axis.to_prepared(value))
            for axis, value in zip(space.numbers, center.tolist(), strict=True)
        },
        distinctive=[
            DistinctiveColumn(space.numbers[index].name, float(deviations[index]))
            for index in np.argsort(-np.abs(deviations), kind="stable")[:DISTINCTIVE_COLUMNS]
        ],
        categories=comparison.typical_values() if rows.source.transform else None,
        days={
            day: int(sizes[cluster]) / max(int(sizes.sum()), 1)
            for day, sizes in totals.sizes_by_day.items()
        },
    )


def _summarize(comparison: GroupComparison, clicks: int | None, space: ClusterSpace) -> RowSummary:
    group, size = comparison.group, comparison.size
    columns: dict[str, dict[str, Any]] = {}
    for name, numbers in comparison.numbers.items():
        low, median, high = numbers.quartiles[group].tolist()
        has_cells = numbers.missing[group] < size
        columns[name] = {
            "missing": int(numbers.missing[group]) / max(size, 1),
            "median": median if has_cells else None,
            "quartiles": (low, high) if has_cells else None,
        }
    for axis in space.categories:
        category = comparison.categories[axis.name]
        shares = dict(
            zip(category.values, (category.rows[group] / max(size, 1)).tolist(), strict=True)
        )
        missing = shares.pop(None)
        top = sorted(shares.items(), key=lambda item: -item[1])[:TOP_VALUES]
        columns[axis.name] = {
            "missing": missing,
            "top": [{"value": value, "share": share} for value, share in top if share],
        }
    has_rate = clicks is not None and size > 0
    return RowSummary(
        size=size,
        clicks=clicks,
        click_rate=(clicks or 0) / size if has_rate else None,
        click_rate_interval=wilson_interval(clicks or 0, size) if has_rate else None,
        columns=columns,
    )


def _round_like_rows(values: Array) -> Array:
    """Rounds to float32, which hides that sums of floats vary a little with the part size."""
    return values.astype(np.float32).astype(float)


def _raw_value(source: RowSource, column: str, value: float) -> float:
    """Returns the value in the units of the raw logs, or unchanged if that cannot be done.

    It cannot be done if, for example, the recipe put the column's values into buckets.
    """
    decode = source.decoder(column)
    raw_value = float(decode.undo(np.array([value]))[0]) if decode else np.nan
    return value if np.isnan(raw_value) else raw_value
