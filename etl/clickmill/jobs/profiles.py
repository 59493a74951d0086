"""Profiles of clusters: exact sizes, clicks and days, and from a sample, categories and a map."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from clickmill.clustering.observing import COMMON_IDS, Glimpse, glimpse
from clickmill.errors import WorkspaceError
from clickmill.jobs.session import Session
from clickmill.jobs.table import Table
from clickmill.schema import CRITEO, Array
from clickmill.sources.parquet import open_parquet
from clickmill.transform.description import FILE_NAME, Description, read_description
from clickmill.transform.steps import undo_steps
from clickmill.transform.vocabulary import vocabulary_files
from clickmill.workspace.layout import TRANSFORM

SAMPLE_ROWS, SAMPLE_DAYS, MAP_ROWS = 100_000, 6, 2000
"""A row out of the middle of a file costs all 40 columns of it, so the sample is of first rows."""
MOST_PROFILES = 100
DISTINCTIVE_COLUMNS, NOTED_VALUES = 3, 5
LEAST_Z = 4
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
    centres: Array,
    tallies: Sequence[list[list[int]]],
    label: Callable[[Array], Array],
    moments: tuple[Array, Array],
) -> dict[str, Any]:
    """`moments` is each column's mean and deviation over all rows. `label` runs on the workers."""
    days, clicks = count_tallies(table, tallies, len(centres))
    sizes = np.sum(list(days.values()), axis=0)
    clusters = np.sort(np.argsort(-sizes[:-1], kind="stable")[:MOST_PROFILES])
    glimpses = _glimpses(session, table, columns, label, clusters)
    ids = np.sum([each.ids for each in glimpses], axis=0) if table.scales else None
    fit = fit_of(session, table)
    values = _common_values(session, fit) if fit else []
    overall = int(clicks.sum()) / table.rows if clicks is not None else None
    # Rounded as the rows are, since sums of floats differ a little with the parts.
    centres, means, spreads = (
        each.astype(np.float32).astype(float) for each in (centres, *moments)
    )
    profiles = []
    for place, cluster in enumerate(clusters.tolist()):
        size, centre = int(sizes[cluster]), centres[cluster]
        rate = int(clicks[cluster]) / size if size and clicks is not None else None
        deviations = (centre - means) / np.where(spreads, spreads, 1)
        profiles.append(
            {
                "cluster": cluster,
                "size": size,
                "clicks": None if clicks is None else int(clicks[cluster]),
                "click_rate": rate,
                "lift": rate / overall if overall and rate is not None else None,
                "center": {
                    n: _raw(fit, n, x) for n, x in zip(columns, centre.tolist(), strict=True)
                },
                "distinctive": [
                    {"column": columns[at], "deviation": float(deviations[at])}
                    for at in np.argsort(-np.abs(deviations), kind="stable")[:DISTINCTIVE_COLUMNS]
                ],
                "categories": None if ids is None else _over_represented(ids, place, values),
                "days": {day: int(n[cluster]) / int(n.sum() or 1) for day, n in days.items()},
            }
        )
    sample_rows = sum(each.rows for each in glimpses)
    return {"profiles": profiles, "profile_sample_rows": sample_rows, "map": _map(glimpses)}


def fit_of(session: Session, table: Table) -> Description | None:
    """Profiles undo the Transform, so a fit should not start without it."""
    if not table.scales:
        return None
    folder = session.layout.root / TRANSFORM
    fit = read_description(folder) if (folder / FILE_NAME).is_file() else None
    for name in [vocabulary_files(column)[0] for column in fit.categorical] if fit else [FILE_NAME]:
        if not (folder / name).is_file():
            raise WorkspaceError(f"{folder / name} is missing.\n`clickmill run` rebuilds it.")
    return fit


def _raw(fit: Description | None, column: str, value: float) -> float:
    """In the units of the logs, unless the recipe made buckets of them."""
    if not fit or column in fit.rules.categorical:
        return value
    raw = undo_steps(fit.rules.dense[column].steps, value, fit.dense[column])
    return value if raw is None else raw


def _glimpses(
    session: Session,
    table: Table,
    columns: Sequence[str],
    label: Callable[[Array], Array],
    clusters: Array,
) -> list[Glimpse]:
    """All rows of a small table. Of a large one, the first rows of days that are evenly spread."""
    days, wanted = list(dict.fromkeys(table.days)), SAMPLE_ROWS
    if table.rows > SAMPLE_ROWS:
        count = min(len(days), SAMPLE_DAYS)
        days = [days[round(at)] for at in np.linspace(0, len(days) - 1, count)]
        wanted = SAMPLE_ROWS // count
    heads, taken = [], dict.fromkeys(days, 0)
    for file, day in zip(table.files, table.days, strict=True):
        if day in taken and (rows := min(file.rows, wanted - taken[day])):
            heads.append((file, rows))
            taken[day] += rows
    step = -(-sum(taken.values()) // MAP_ROWS)
    look = partial(glimpse, columns=columns, step=step, label=label, clusters=clusters)
    runtime, together = session.runtime, -(-len(heads) // session.runtime.capacity().slots)
    futures = [
        runtime.submit(_each, look, tuple(heads[at : at + together]))
        for at in range(0, len(heads), together)
    ]
    return [each for found in runtime.gather(futures) for each in found]


def _each(function: Callable[..., Any], items: Sequence[Any]) -> list[Any]:
    return [function(*item) for item in items]


def _common_values(session: Session, fit: Description) -> list[dict[int, str | None]]:
    """For each column, by id. None is missing. What counts as rare changes, so that is left out."""
    found: list[dict[int, str | None]] = []
    for column in CRITEO.categorical:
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


def _over_represented(ids: Array, place: int, values: list[dict[int, str | None]]) -> list[Any]:
    """A column's one value that gains most share in the cluster, for the columns that gain most."""
    size, usual = int(ids[place, 0].sum()), ids.sum(axis=0) / ids[:, 0].sum()
    shares, found = ids[place] / max(size, 1), []
    gains = shares - usual
    is_clear = gains > LEAST_Z * np.sqrt(usual * (1 - usual) / max(size, 1))
    for column, named in enumerate(values):
        if clear := [id_ for id_ in named if is_clear[column, id_]]:
            id_ = max(clear, key=lambda each: gains[column, each])
            share, lift = (
                float(shares[column, id_]),
                float(shares[column, id_] / usual[column, id_]),
            )
            entry = {
                "column": CRITEO.categorical[column],
                "value": named[id_],
                "share": share,
                "lift": lift,
            }
            found.append((-gains[column, id_], column, entry))
    return [entry for *_, entry in sorted(found, key=lambda each: each[:2])[:NOTED_VALUES]]


def _map(glimpses: Sequence[Glimpse]) -> dict[str, Any]:
    """The rows along their two principal components."""
    cells = np.concatenate([each.cells for each in glimpses]).astype(np.float64)
    cells = np.pad(cells - cells.mean(axis=0), [(0, 0), (0, 1)])  # One column has no second axis.
    variances, axes = np.linalg.eigh(cells.T @ cells)
    axes = axes[:, :-3:-1]
    axes *= np.sign(axes[np.abs(axes).argmax(axis=0), [0, 1]])
    x, y = ((cells @ axes).round(3) + 0).T.tolist()
    return {
        "variance_share": round(float(variances[-2:].sum() / (variances.sum() or 1)), 4),
        "x": x,
        "y": y,
        "cluster": np.concatenate([each.labels for each in glimpses]).tolist(),
    }
