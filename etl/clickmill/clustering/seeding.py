"""This module runs one trial start of KMeans: greedy k-means++ and Lloyd iterations on a sample."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import backend, host
from clickmill.backends.categories import CategoryLayout
from clickmill.backends.matrices import Matrix, Seeding
from clickmill.backends.steps import Backend
from clickmill.backends.tiles import TILE_ROWS
from clickmill.clustering.fixed_point import FixedPointScale
from clickmill.clustering.spectral import embed_categories


@dataclass(frozen=True)
class Trial:
    """The settings of one trial fit to a sample."""

    cluster_count: int
    seed: tuple[int, ...]
    max_iter: int
    tolerance: float
    """The trial has converged when the centers' squared shifts add up to at most this."""
    sample_fraction: float
    """The size of the sample, as a fraction of all rows."""
    layout: CategoryLayout | None = None
    """The layout of the rows, if they have categories."""

    @property
    def starts_from_categories(self) -> bool:
        """Returns whether it starts from clusters of the categories, as every other trial does.

        The second number of the seed counts the trials. The first trial does so only if the rows
        have no numbers.
        """
        return self.layout is not None and self.seed[1] % 2 == (self.layout.number_count > 0)


def run_trial(
    trial: Trial, sample_by_shard: list[list[Array]], outliers: Array | None
) -> tuple[float, Array]:
    """Fits centers to the sample, and returns the estimated inertia of all rows and the centers.

    `outliers` are distant rows that are too rare for the sample to show. Each stands only for
    itself, whereas a sampled row stands for many, so they get a lower weight. They take part in
    k-means++ and in the inertia, but not in the Lloyd iterations.
    """
    sample = np.concatenate([rows for shard in sample_by_shard for rows in shard])
    layout = trial.layout
    host_matrix = host().matrix(sample, layout)
    matrix = backend().load_matrix(host_matrix)

    weights = np.ones(len(sample), sample.dtype)
    if layout and trial.starts_from_categories:
        centers = _centers_from_categories(sample, layout, trial)
    else:
        if outliers is None:
            # k-means++ needs tiles. A GPU's copy of the sample has them, which saves an upload.
            candidates = _load(sample, layout) if matrix is host_matrix else matrix
        else:
            candidates = _load(np.concatenate([sample, outliers]), layout)
            outlier_weights = np.full(len(outliers), trial.sample_fraction, sample.dtype)
            weights = np.append(weights, outlier_weights)
        seeds = candidates.take(_kmeans_plus_plus(candidates, weights, trial)).astype(np.float64)
        centers = layout.as_centers(seeds) if layout else seeds

    scale = FixedPointScale.from_profiles([(len(sample), host_matrix.profile)])
    centers, state = _converge(backend(), matrix, scale, centers, trial)
    inertia = matrix.nearest(centers, state).inertia() / trial.sample_fraction
    if outliers is not None:
        inertia += _load(outliers, layout).nearest(centers).inertia()
    return inertia, centers


def best_of_trials(trials: Sequence[Trial], sample: Array) -> Array:
    """Runs the trials on one sample, and returns the centers with the least inertia."""
    results = [run_trial(trial, [[sample]], None) for trial in trials]
    _, centers = min(results, key=lambda result: result[0])
    return centers


def _converge(
    kernels: Backend, matrix: Matrix, scale: FixedPointScale, centers: Array, trial: Trial
) -> tuple[Array, Any]:
    """Runs Lloyd iterations, and returns the last centers and the state of the last pass."""
    state = None
    for _ in range(trial.max_iter):
        lloyd = kernels.lloyd_pass(centers, scale.scaling, trial.layout)
        state = lloyd.update(matrix, state)
        old_centers = centers
        centers = scale.centers_from(lloyd.sums(), old_centers)
        if ((centers - old_centers) ** 2).sum() <= trial.tolerance:
            break
    return centers, state


def _centers_from_categories(sample: Array, layout: CategoryLayout, trial: Trial) -> Array:
    """Clusters the principal components of the categories alone, and returns those clusters' means.

    This runs on the CPU, since a GPU would compile its kernels again for each number of components.
    """
    count = trial.cluster_count
    points = embed_categories(sample, layout, max(1, count - 1), np.random.default_rng(trial.seed))
    tiled = host().matrix(host().tile(points.T))
    seeds = tiled.take(_kmeans_plus_plus(tiled, np.ones(len(points), np.float32), trial))
    matrix = host().matrix(points)
    scale = FixedPointScale.from_profiles([(len(points), matrix.profile)])
    centers, state = _converge(
        host(), matrix, scale, seeds.astype(np.float64), replace(trial, layout=None)
    )
    return layout.cluster_means(sample, matrix.nearest(centers, state).labels(), count)


def _load(rows: Array, layout: CategoryLayout | None) -> Matrix:
    """Copies the rows to where the current backend's kernels run."""
    return backend().load_matrix(host().matrix(rows if layout else host().tile(rows.T), layout))


def _kmeans_plus_plus(matrix: Matrix, weights: Array, trial: Trial) -> Array:
    """Returns the indices of the rows that greedy k-means++ chooses as centers.

    Each center after the first is the best of 2 + ln(k) candidates, as in scikit-learn.
    """
    random = np.random.default_rng(trial.seed)
    seeding = matrix.seeding(weights)
    chosen: list[int] = []
    for _ in range(trial.cluster_count):
        candidate_count = 2 + int(math.log(trial.cluster_count)) if chosen else 1
        candidates = _draw_candidates(seeding, candidate_count, random)
        # If every cost is 0, a draw can land in the padding after the last row.
        chosen.append(seeding.add_best(np.minimum(candidates, matrix.rows - 1)))
    return np.array(chosen)


def _draw_candidates(seeding: Seeding, count: int, random: np.random.Generator) -> Array:
    """Draws row indices with a probability in proportion to each row's cost.

    It draws a tile first, and then a row in that tile, because a cumulative sum over all rows
    would be the slowest step of k-means++.
    """
    tile_totals = np.cumsum(seeding.tile_costs(), dtype=np.float64)
    tiles = tile_totals.searchsorted(random.random(count) * tile_totals[-1], "right")
    tiles = np.minimum(tiles, len(tile_totals) - 1)
    lane_totals = np.cumsum(seeding.costs_in(tiles), axis=1, dtype=np.float64)
    lanes = (lane_totals <= random.random((count, 1)) * lane_totals[:, -1:]).sum(axis=1)
    rows: Array = tiles * TILE_ROWS + np.minimum(lanes, TILE_ROWS - 1)
    return rows
