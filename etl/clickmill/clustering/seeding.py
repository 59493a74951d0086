"""One trial start: greedy k-means++ on a sample, then Lloyd iterations on that sample."""

import math
from dataclasses import dataclass

import numpy as np

from clickmill.arrays import Array
from clickmill.backends import backend, host
from clickmill.backends.matrices import Matrix, Seeding
from clickmill.backends.tiles import TILE_ROWS
from clickmill.clustering.fixed_point import Grid


@dataclass(frozen=True)
class Trial:
    clusters: int
    seed: tuple[int, ...]
    max_iter: int
    tolerance: float
    """On the squared movement of all centers together."""
    sampled_share: float


def run_trial(
    trial: Trial, found: list[list[Array]], outliers: Array | None
) -> tuple[float, Array]:
    """The estimated inertia and the centers.

    `outliers` are rows too few for the sample to show. Each stands for itself alone, where a
    sampled row stands for many.
    """
    sample = np.concatenate([rows for shard in found for rows in shard])
    on_host, weights = host().matrix(host().tile(sample.T)), np.ones(len(sample), sample.dtype)
    matrix = everything = backend().load_matrix(on_host)
    if outliers is not None:
        everything = _matrix(np.concatenate([sample, outliers]))
        weights = np.append(weights, np.full(len(outliers), trial.sampled_share, sample.dtype))
    centers = everything.take(_choose_centers(everything, weights, trial)).astype(np.float64)
    grid, state = Grid.over([(len(sample), on_host.profile)]), None
    for _ in range(trial.max_iter):
        lloyd = backend().lloyd_pass(centers, grid.lines)
        state = lloyd.update(matrix, state)
        before, centers = centers, grid.means(lloyd.sums(), centers)
        if ((centers - before) ** 2).sum() <= trial.tolerance:
            break
    inertia = matrix.nearest(centers).inertia() / trial.sampled_share
    if outliers is not None:
        inertia += _matrix(outliers).nearest(centers).inertia()
    return inertia, centers


def _matrix(rows: Array) -> Matrix:
    return backend().load_matrix(host().matrix(host().tile(rows.T)))


def _choose_centers(matrix: Matrix, weights: Array, trial: Trial) -> Array:
    """Returns the centers' rows. Each is the best of a few, drawn in proportion to their cost."""
    random, seeding = np.random.default_rng(trial.seed), matrix.seeding(weights)
    chosen: list[int] = []
    for _ in range(trial.clusters):
        draws = 2 + int(math.log(trial.clusters)) if chosen else 1
        chosen.append(seeding.add_best(np.minimum(_draw(seeding, draws, random), matrix.rows - 1)))
    return np.array(chosen)


def _draw(seeding: Seeding, count: int, random: np.random.Generator) -> Array:
    """First a tile, then a row in it: a running total over all rows would take longest of all."""
    totals = np.cumsum(seeding.tile_costs(), dtype=np.float64)
    tiles = np.minimum(
        totals.searchsorted(random.random(count) * totals[-1], "right"), len(totals) - 1
    )
    within = np.cumsum(seeding.costs_in(tiles), axis=1, dtype=np.float64)
    lanes = (within <= random.random((count, 1)) * within[:, -1:]).sum(axis=1)
    return tiles * TILE_ROWS + np.minimum(lanes, TILE_ROWS - 1)  # type: ignore[no-any-return]
