"""Profiles of clusters: exact sizes, clicks and days, and from a sample, categories and a map."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.clustering.lloyd import ShardedRows
from clickmill.clustering.sampling import draw_rows
from clickmill.errors import WorkspaceError
from clickmill.jobs.cluster.observations import COMMON_IDS
from clickmill.jobs.cluster.profile_sample import (
    Sample,
    check_precision,
    count_sampled_ids,
    draw_sample,
)
from clickmill.jobs.session import Session
from clickmill.prepared.table import Table
from clickmill.schema import Schema
from clickmill.sources.readers.parquet import open_parquet
from clickmill.transform.metadata import FILE_NAME, TransformMetadata, read_metadata
from clickmill.transform.steps import undo_steps
from clickmill.transform.vocabulary import vocabulary_files
from clickmill.workspace.layout import TRANSFORM

MAP_ROWS = 2000
MAX_PROFILES = 100
DISTINCTIVE_COLUMNS, NOTED_VALUES = 3, 5
MIN_Z = 4
"""Standard errors by which a value must be over-represented."""


def count_tallies(table: Table, tallies: Sequence[list[list[int]]], clusters: int) -> Any:
    """By day, then clicks if every file has them: each for every cluster, and last for noise."""
    days = {day: np.zeros(clusters + 1, np.int64) for day in table.days}
    clicks: Array | None = np.zeros(clusters + 1, np.int64)
    for day, (present, rows, *clicked) in zip(table.days, tallies, strict=True):
        if present:
            days[day][present] += rows
            if clicked and clicks is not None:
                clicks[present] += clicked[0]
            else:
                clicks = None
    return days, clicks


def describe_clusters(
    session: Session,
    table: Table,
    columns: Sequence[str],
    centers: Array,
    tallies: Sequence[list[list[int]]],
    label: Callable[[Array], Array],
    moments: tuple[Array, Array],
    loaded: ShardedRows | None = None,
) -> dict[str, Any]:
    """`moments` is each column's mean and deviation over all rows. `label` runs on the workers.

    Where the workers hold the rows, `loaded` spares reading them again.
    """
    days, clicks = count_tallies(table, tallies, len(centers))
    sizes = np.sum(list(days.values()), axis=0)
    clusters = np.sort(np.argsort(-sizes[:-1], kind="stable")[:MAX_PROFILES])
    sample, ids = draw_sample(session, table, columns, label, loaded), None
    if table.scales:
        ids = count_sampled_ids(session, table, sample, clusters)
    else:  # Another tool's categories may be hashes, and its numbers wider than float32.
        check_precision(session, table, columns, sample)
    fit = fit_of(session, table)
    values = _common_values(session, fit) if fit else []
    overall = int(clicks.sum()) / table.rows if clicks is not None else None
    # Rounded as the rows are, since sums of floats differ a little with the parts.
    centers, means, spreads = (
        each.astype(np.float32).astype(float) for each in (centers, *moments)
    )
    profiles = []
    for place, cluster in enumerate(clusters.tolist()):
        size, center = int(sizes[cluster]), centers[cluster]
        rate = int(clicks[cluster]) / size if size and clicks is not None else None
        deviations = (center - means) / np.where(spreads, spreads, 1)
        profiles.append(
            {
                "cluster": cluster,
                "size": size,
                "clicks": None if clicks is None else int(clicks[cluster]),
                "click_rate": rate,
                "lift": rate / overall if overall and rate is not None else None,
                "center": {
                    n: _raw(fit, n, x) for n, x in zip(columns, center.tolist(), strict=True)
                },
                "distinctive": [
                    {"column": columns[at], "deviation": float(deviations[at])}
                    for at in np.argsort(-np.abs(deviations), kind="stable")[:DISTINCTIVE_COLUMNS]
                ],
                "categories": None
                if ids is None
                else _over_represented(ids, place, values, table.schema),
                "days": {day: int(n[cluster]) / int(n.sum() or 1) for day, n in days.items()},
            }
        )
    return {"profiles": profiles, "profile_sample_rows": len(sample.labels), "map": _map(sample)}


def fit_of(session: Session, table: Table) -> TransformMetadata | None:
    """Profiles undo the Transform, so a fit should not start without it."""
    if not table.scales:
        return None
    folder = session.layout.root / TRANSFORM
    fit = read_metadata(folder) if (folder / FILE_NAME).is_file() else None
    for name in [vocabulary_files(column)[0] for column in fit.categorical] if fit else [FILE_NAME]:
        if not (folder / name).is_file():
            raise WorkspaceError(f"{folder / name} is missing.\n`clickmill run` rebuilds it.")
    return fit


def _raw(fit: TransformMetadata | None, column: str, value: float) -> float:
    """In the units of the logs, unless the recipe made buckets of them."""
    if not fit or column in fit.rules.categorical:
        return value
    raw = undo_steps(fit.rules.dense[column].steps, value, fit.dense[column])
    return value if raw is None else raw


def _common_values(session: Session, fit: TransformMetadata) -> list[dict[int, str | None]]:
    """For each column, by id. None is missing. What counts as rare changes, so that is left out."""
    found: list[dict[int, str | None]] = []
    for column in fit.schema.categorical:
        rules, named = fit.rules.categorical[column], dict[int, str | None]()
        if isinstance(rules.missing, int) and (rules.has_vocabulary or rules.modulus):
            named[rules.missing] = None
        if rules.has_vocabulary and not rules.modulus:
            with open_parquet(
                session.layout.root / TRANSFORM / vocabulary_files(column)[0]
            ) as file:
                first = next(
                    file.iter_batches(COMMON_IDS, columns=["value"], use_threads=False), None
                )
            named.update(enumerate(first[0].to_pylist() if first else [], rules.start))
        found.append({id_: value for id_, value in named.items() if id_ < COMMON_IDS})
    return found


def _over_represented(
    ids: Array, place: int, values: list[dict[int, str | None]], schema: Schema
) -> list[Any]:
    """A column's one value that gains most share in the cluster, for the columns that gain most."""
    size, usual = int(ids[place, 0].sum()), ids.sum(axis=0) / ids[:, 0].sum()
    shares, found = ids[place] / max(size, 1), []
    gains = shares - usual
    is_clear = gains > MIN_Z * np.sqrt(usual * (1 - usual) / max(size, 1))
    for column, named in enumerate(values):
        if clear := [id_ for id_ in named if is_clear[column, id_]]:
            id_ = max(clear, key=lambda each: gains[column, each])
            share, lift = (
                float(shares[column, id_]),
                float(shares[column, id_] / usual[column, id_]),
            )
            entry = {
                "column": schema.categorical[column],
                "value": named[id_],
                "share": share,
                "lift": lift,
            }
            found.append((-gains[column, id_], column, entry))
    return [entry for *_, entry in sorted(found, key=lambda each: each[:2])[:NOTED_VALUES]]


def _map(sample: Sample) -> dict[str, Any]:
    """Places some of the sample's rows along their two principal components."""
    shown = draw_rows(len(sample.labels), MAP_ROWS)
    cells = sample.cells[shown].astype(np.float64)
    cells = np.pad(cells - cells.mean(axis=0), [(0, 0), (0, 1)])  # One column has no second axis.
    variances, axes = np.linalg.eigh(cells.T @ cells)
    axes = axes[:, :-3:-1]
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    x, y = ((cells @ axes).round(3) + 0).T.tolist()
    return {
        "variance_share": round(float(variances[-2:].sum() / (variances.sum() or 1)), 4),
        "x": x,
        "y": y,
        "cluster": sample.labels[shown].tolist(),
    }
