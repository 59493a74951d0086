"""Describes the clusters of either algorithm, for the JSON document and the report.

Sizes, clicks and days are exact. The typical categories and the map come from a sample.
"""

from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.clustering.lloyd import ShardedRows
from clickmill.errors import WorkspaceError
from clickmill.jobs.cluster.profile_categories import TypicalValue, find_typical_values
from clickmill.jobs.cluster.profile_map import ClusterMap, project_sample
from clickmill.jobs.cluster.profile_sample import check_precision, draw_sample
from clickmill.jobs.cluster.tallies import ClusterTotals
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable
from clickmill.transform.metadata import FILE_NAME, TransformMetadata, read_metadata
from clickmill.transform.steps import undo_steps
from clickmill.workspace.layout import TRANSFORM

MAX_PROFILES = 100
"""Only this many of the largest clusters get a profile."""
DISTINCTIVE_COLUMNS = 3
"""A profile names this many of the columns in which the cluster stands out most."""


class DistinctiveColumn(msgspec.Struct, frozen=True):
    """A dense column in which a cluster differs from the rows as a whole."""

    column: str
    deviation: float
    """The center minus the column's mean, in standard deviations of the column."""


class ClusterProfile(msgspec.Struct, frozen=True, kw_only=True):
    """The description of one cluster. The field names are keys in the JSON document."""

    cluster: int
    size: int
    clicks: int | None
    """This field and the next two are None if the rows do not say which were clicked."""
    click_rate: float | None
    lift: float | None
    """The cluster's click rate divided by that of all rows."""
    center: dict[str, float]
    """The center by column, in the units of the raw logs where those are known."""
    distinctive: list[DistinctiveColumn]
    categories: list[TypicalValue] | None
    """This is None if another tool prepared the rows, since the meaning of its ids is unknown."""
    days: dict[str, float]
    """For each day, the fraction of its rows that are in the cluster."""


class ClusterDescription(msgspec.Struct, frozen=True, kw_only=True):
    """The last fields of kmeans.json and of dbscan.json."""

    profiles: list[ClusterProfile]
    profile_sample_rows: int
    map: ClusterMap


def describe_clusters(
    session: Session,
    table: ParquetTable,
    columns: Sequence[str],
    *,
    centers: Array,
    totals: ClusterTotals,
    moments: tuple[Array, Array],
    label_rows: Callable[[Array], Array],
    loaded_rows: ShardedRows | None = None,
) -> ClusterDescription:
    """Returns the profiles of the largest clusters, and a map of a sample of the rows.

    `moments` holds each column's mean and standard deviation over all rows. `label_rows` runs on
    the workers, and returns the cluster of each row. If the workers hold the rows already,
    `loaded_rows` saves reading them again.
    """
    largest = np.sort(np.argsort(-totals.sizes[:-1], kind="stable")[:MAX_PROFILES])
    sample = draw_sample(session, table, columns, label_rows, loaded_rows)
    transform = table_transform(session, table)
    if transform:
        categories = find_typical_values(session, table, transform, sample, largest)
    else:  # Another tool's categories may be hashes, and its numbers wider than float32.
        categories = {}
        check_precision(session, table, columns, sample)

    centers = _round_like_rows(centers)
    means, stds = map(_round_like_rows, moments)
    deviations = (centers - means) / np.where(stds == 0, 1, stds)
    profiles = []
    for cluster in largest.tolist():
        clicks, click_rate, lift = _click_metrics(totals, cluster)
        profile = ClusterProfile(
            cluster=cluster,
            size=int(totals.sizes[cluster]),
            clicks=clicks,
            click_rate=click_rate,
            lift=lift,
            center={
                column: _raw_value(transform, column, value)
                for column, value in zip(columns, centers[cluster].tolist(), strict=True)
            },
            distinctive=_distinctive_columns(columns, deviations[cluster]),
            categories=categories.get(cluster),
            days={
                day: int(sizes[cluster]) / max(int(sizes.sum()), 1)
                for day, sizes in totals.sizes_by_day.items()
            },
        )
        profiles.append(profile)
    return ClusterDescription(
        profiles=profiles, profile_sample_rows=len(sample.labels), map=project_sample(sample)
    )


def table_transform(session: Session, table: ParquetTable) -> TransformMetadata | None:
    """Returns the metadata of the transform that prepared the rows, or None if another tool did.

    Profiles undo the transform, so this raises a WorkspaceError if a file that they need is
    missing. Jobs call it before they fit, in order to fail early.
    """
    if not table.scales:
        return None
    folder = session.layout.root / TRANSFORM

    def require(file_name: str) -> None:
        if not (folder / file_name).is_file():
            raise WorkspaceError(f"{folder / file_name} is missing.\n`clickmill run` rebuilds it.")

    require(FILE_NAME)
    transform = read_metadata(folder)
    for column in transform.categorical:
        require(transform.vocabulary_files(column).table)
    return transform


def _round_like_rows(values: Array) -> Array:
    """Rounds to float32, which hides that sums of floats vary a little with the part size."""
    return values.astype(np.float32).astype(float)


def _click_metrics(
    totals: ClusterTotals, cluster: int
) -> tuple[int | None, float | None, float | None]:
    """Returns a cluster's clicks, click rate and lift, with None for any that is not defined."""
    if totals.clicks is None:
        return None, None, None
    clicks = int(totals.clicks[cluster])
    size = int(totals.sizes[cluster])
    if size == 0:
        return clicks, None, None
    click_rate = clicks / size
    overall_rate = int(totals.clicks.sum()) / int(totals.sizes.sum())
    return clicks, click_rate, click_rate / overall_rate if overall_rate else None


def _distinctive_columns(columns: Sequence[str], deviations: Array) -> list[DistinctiveColumn]:
    order = np.argsort(-np.abs(deviations), kind="stable")
    return [
        DistinctiveColumn(columns[index], float(deviations[index]))
        for index in order[:DISTINCTIVE_COLUMNS]
    ]


def _raw_value(transform: TransformMetadata | None, column: str, value: float) -> float:
    """Returns the value in the units of the raw logs, or unchanged if that cannot be done.

    It cannot be done if, for example, the recipe put the column's values into buckets.
    """
    if transform is None or column in transform.rules.categorical:
        return value
    raw_value = undo_steps(transform.rules.dense[column].steps, value, transform.dense[column])
    return value if raw_value is None else raw_value
