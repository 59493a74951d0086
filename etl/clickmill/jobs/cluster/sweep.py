"""Compares the fits of a sweep over k, and suggests one of them."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np

from clickmill.arrays import Array
from clickmill.clustering import scores
from clickmill.clustering.lloyd import FitMetrics, KMeansState, ShardedRows
from clickmill.clustering.sampling import draw_rows
from clickmill.jobs.cluster.options import ClusterSettings
from clickmill.jobs.cluster.tallies import ClusterTotals
from clickmill.jobs.cluster.wording import percent
from clickmill.jobs.session import Session
from clickmill.prepared.table import ParquetTable

SILHOUETTE_ROWS = 5000
"""The silhouette, and the agreement between fits, are computed on a sample of this many rows."""
RESAMPLES = 5
"""Stability compares the fits to this many bootstrap samples."""
MAX_DAYS = 6
"""Stability across days compares the fits to at most this many days, which are evenly spaced."""
RESAMPLE_ROWS = 20_000
MIN_ROWS_PER_CLUSTER = 10
"""A resample has at least this many rows for each cluster, and a day with fewer is not compared."""
MIN_STABILITY = 0.75
"""Below this adjusted Rand index, other rows would give clearly other clusters."""
SILHOUETTE_MARGIN = 0.02
"""Silhouettes that differ by less than this are alike in practice, whatever their intervals."""
MIN_SHARE = 0.01
"""The range of click rates leaves out smaller clusters, whose rates are mostly chance."""
CHANCE_DEVIATIONS = 3
"""Click rates differ only by what exceeds the spread of chance by this many standard deviations."""
ENOUGH_SPREAD = 0.9
"""The smallest k that reaches this fraction of the best spread of click rates is preferred."""


class SweepEntry(msgspec.Struct, frozen=True, kw_only=True):
    """The fit for one k of a sweep. The field names are keys in the JSON document."""

    k: int
    inertia: float
    davies_bouldin: float | None
    """This score and the next are None where they are not defined, as for a single cluster."""
    silhouette: float | None
    silhouette_interval: tuple[float, float] | None = None
    stability: float | None = None
    """The mean adjusted Rand index between fits to different resamples."""
    stability_across_days: float | None = None
    """The same between fits to different days, or None if there are not two days to compare."""
    click_rate_range: tuple[float, float] | None = None
    click_rate_spread: float | None = None
    """The standard deviation of the clusters' click rates over all rows, less what chance gives."""
    iterations: int
    converged: bool
    centers: list[list[float]]


class Sweep(msgspec.Struct, frozen=True, kw_only=True):
    """A comparison of several values of k. The field names are keys in the JSON document."""

    suggested_k: int | None
    """This is None if no k has a silhouette."""
    candidates: list[int] = []
    """The values of k that the stability and the silhouette do not separate."""
    verdict: str = ""
    silhouette_rows: int
    fits: list[SweepEntry]


def compare_fits(
    session: Session,
    settings: ClusterSettings,
    table: ParquetTable,
    rows: ShardedRows,
    fits: Sequence[tuple[KMeansState, FitMetrics, ClusterTotals]],
) -> Sweep:
    """Gathers the evidence for each k, and draws the conclusion."""
    runtime = session.runtime
    all_centers = tuple(state.centers.astype(np.float32) for state, _, _ in fits)
    sample = rows.take(draw_rows(rows.count, SILHOUETTE_ROWS, settings.seed))
    silhouettes = runtime.submit(scores.silhouettes, sample, all_centers, rows.layout)
    resamples, day_samples = _draw_resamples(table, settings)
    samples = [rows.take(indices) for indices in (*resamples, *day_samples)]
    refits = rows.fit_samples(
        settings.all_k, samples, settings.seed, settings.max_iter, settings.tol
    )

    entries = []
    for (state, metrics, totals), centers, silhouette, others in zip(
        fits, all_centers, runtime.gather([silhouettes])[0], refits, strict=True
    ):
        by_day = others[len(resamples) :]
        entry = SweepEntry(
            k=len(centers),
            inertia=metrics.inertia,
            davies_bouldin=scores.davies_bouldin(centers, metrics.sizes, metrics.distance_sums),
            silhouette=silhouette and silhouette.mean,
            silhouette_interval=silhouette and (silhouette.low, silhouette.high),
            stability=scores.mean_agreement(sample, others[: len(resamples)], rows.layout),
            stability_across_days=(
                scores.mean_agreement(sample, by_day, rows.layout) if by_day else None
            ),
            click_rate_range=_click_rate_range(totals),
            click_rate_spread=_click_rate_spread(totals),
            iterations=state.iterations,
            converged=state.converged,
            centers=centers.tolist(),
        )
        entries.append(entry)
    # A fit with an empty cluster only repeats one with a smaller k.
    full = [
        entry for entry, (_, metrics, _) in zip(entries, fits, strict=True) if metrics.sizes.all()
    ]
    suggested_k, candidates, verdict = suggest_k(full or entries[:1])
    return Sweep(
        suggested_k=suggested_k,
        candidates=candidates,
        verdict=verdict,
        silhouette_rows=len(sample),
        fits=entries,
    )


def suggest_k(entries: Sequence[SweepEntry]) -> tuple[int | None, list[int], str]:
    """Returns the suggested k, the candidates that it was chosen from, and the reasons.

    The candidates are the stable fits whose silhouette is about as good as the best one's.
    """
    scored = [entry for entry in entries if entry.silhouette is not None]
    if not scored:
        return None, [], "No value of k has a silhouette score, so the smallest was chosen."
    stable = [entry for entry in scored if (entry.stability or 0) >= MIN_STABILITY]
    best = max(stable or scored, key=lambda entry: entry.silhouette or 0)
    candidates = [entry for entry in stable or scored if _is_about_as_good(entry, best)]
    kind = "stable fits" if stable and len(stable) < len(scored) else "fits"
    sentences = []
    if not stable:
        sentences.append("No k is stable: other samples of the rows give clearly other clusters.")

    chosen = best
    if len(candidates) == 1:
        sentences.append(f"k = {best.k} has clearly the best silhouette of the {kind}.")
    else:
        listed = ", ".join(str(entry.k) for entry in candidates[:-1])
        sentences.append(
            f"The evidence does not separate k = {listed} and {candidates[-1].k}: they are the "
            f"{kind} with about the best silhouette."
        )
        chosen, reason = _break_tie(candidates)
        sentences.append(reason)
    if chosen.click_rate_range:
        lowest, highest = map(percent, chosen.click_rate_range)
        sentences.append(f"Its click rates range from {lowest} to {highest}.")
    if _varies_by_day(chosen):
        sentences.append("Fits to single days give clearly different clusters for this k.")
    return chosen.k, [entry.k for entry in candidates], " ".join(sentences)


def _break_tie(candidates: Sequence[SweepEntry]) -> tuple[SweepEntry, str]:
    """Returns the most useful of several fits that are about as good, and the reason."""
    lasting = [entry for entry in candidates if not _varies_by_day(entry)] or list(candidates)
    which = "of them" if len(lasting) == len(candidates) else "of those that hold across days"
    best_spread = max(entry.click_rate_spread or 0 for entry in lasting)
    if best_spread:
        enough = ENOUGH_SPREAD * best_spread
        chosen = next(entry for entry in lasting if (entry.click_rate_spread or 0) >= enough)
        reason = f"the smallest {which} that separates the click rates about as well as any"
    else:
        chosen = max(lasting, key=lambda entry: entry.silhouette or 0)
        reason = f"the one {which} with the highest silhouette"
    return chosen, f"k = {chosen.k} is suggested, as {reason}."


def _varies_by_day(entry: SweepEntry) -> bool:
    return entry.stability_across_days is not None and entry.stability_across_days < MIN_STABILITY


def _is_about_as_good(entry: SweepEntry, best: SweepEntry) -> bool:
    assert entry.silhouette_interval
    assert best.silhouette_interval
    intervals_overlap = entry.silhouette_interval[1] >= best.silhouette_interval[0]
    return intervals_overlap or (best.silhouette or 0) - (entry.silhouette or 0) < SILHOUETTE_MARGIN


def _draw_resamples(
    table: ParquetTable, settings: ClusterSettings
) -> tuple[list[Array], list[Array]]:
    """Returns the ascending row indices of each bootstrap sample, and of each day's sample."""
    min_rows = MIN_ROWS_PER_CLUSTER * max(settings.all_k)
    size = max(RESAMPLE_ROWS, min_rows)
    random = np.random.default_rng(settings.seed)
    resamples = [
        np.sort(random.integers(table.rows, size=min(size, table.rows))) for _ in range(RESAMPLES)
    ]
    days = [day for day, rows in table.rows_by_day.items() if rows >= min_rows]
    if len(days) < 2:
        return resamples, []
    day_samples = []
    for position in np.linspace(0, len(days) - 1, min(len(days), MAX_DAYS)).round().astype(int):
        pairs = zip(table.files, table.file_days, strict=True)
        files = [file for file, day in pairs if day == days[position]]
        ends = np.cumsum([file.rows for file in files])
        in_day = draw_rows(int(ends[-1]), size, settings.seed)
        shifts = np.array([file.first_row + file.rows for file in files]) - ends
        day_samples.append(in_day + shifts[ends.searchsorted(in_day, "right")])
    return resamples, day_samples


def _click_rate_range(totals: ClusterTotals) -> tuple[float, float] | None:
    if totals.clicks is None:
        return None
    is_large = totals.sizes >= min(MIN_SHARE * totals.sizes.sum(), totals.sizes.max() / 2)
    rates = totals.clicks[is_large] / totals.sizes[is_large]
    return float(rates.min()), float(rates.max())


def _click_rate_spread(totals: ClusterTotals) -> float | None:
    if totals.clicks is None:
        return None
    has_rows = totals.sizes > 0
    sizes, clicks = totals.sizes[has_rows], totals.clicks[has_rows]
    rate = clicks.sum() / sizes.sum()
    squares = float((sizes * (clicks / sizes - rate) ** 2).sum())
    # Without real differences, the squares follow a scaled chi-squared distribution.
    degrees = len(sizes) - 1
    chance = rate * (1 - rate) * (degrees + CHANCE_DEVIATIONS * math.sqrt(2 * degrees))
    return math.sqrt(max(squares - chance, 0) / sizes.sum())
