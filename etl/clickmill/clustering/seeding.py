"""One trial start: greedy k-means++ on a sample, then Lloyd iterations on that sample."""

import math
from dataclasses import dataclass

import numpy as np

from clickmill.backends import CPU, host, using
from clickmill.clustering.grid import Grid
from clickmill.clustering.shards import Piece
from clickmill.schema import TILE_ROWS, Array, Tiles


@dataclass(frozen=True)
class Trial:
    clusters: int
    seed: tuple[int, ...]
    max_iter: int
    tolerance: float
    """On the squared movement of all centres together."""
    sampled_share: float


@using(CPU)  # Its many small steps would each cost a GPU more to start than to do.
def run_trial(
    trial: Trial, found: list[list[Array]], outliers: Array | None
) -> tuple[float, Array]:
    """The estimated inertia and the centres.

    `outliers` are rows too few for the sample to show. Each stands for itself alone, where a
    sampled row stands for many.
    """
    sample = np.concatenate([rows for shard in found for rows in shard])
    piece = Piece(0, host().tile(sample.T))
    everything, weights = piece.tiles, np.ones(len(sample), sample.dtype)
    if outliers is not None:
        everything = host().tile(np.concatenate([sample, outliers]).T)
        weights = np.append(weights, np.full(len(outliers), trial.sampled_share, sample.dtype))
    centres = _choose_centres(everything, weights, trial)
    grid = Grid.over([(len(sample), piece.profile)])
    for _ in range(trial.max_iter):
        before, centres = centres, grid.means(piece.sums(centres, grid.lines), centres)
        if ((centres - before) ** 2).sum() <= trial.tolerance:
            break
    _, distances = host().nearest(everything, centres)
    return float((distances * weights).sum(dtype=np.float64)) / trial.sampled_share, centres


def _choose_centres(tiles: Tiles, weights: Array, trial: Trial) -> Array:
    """Each centre is the best of a few rows, drawn in proportion to their squared distance."""
    random = np.random.default_rng(trial.seed)
    nearest = np.full(tiles.rows, np.inf, weights.dtype)
    chances = np.zeros(tiles.room, weights.dtype)
    chances[: tiles.rows] = weights
    centres: list[Array] = []
    for _ in range(trial.clusters):
        draws = 2 + int(math.log(trial.clusters)) if centres else 1
        candidates = tiles.take(np.minimum(_draw(chances, draws, random), tiles.rows - 1))
        costs = [
            np.minimum(nearest, host().nearest(tiles, row[None])[1] * weights) for row in candidates
        ]
        best = np.argmin([cost.sum() for cost in costs])
        centres.append(candidates[best])
        chances[: tiles.rows] = nearest = costs[best]
    return np.array(centres, np.float64)


def _draw(chances: Array, count: int, random: np.random.Generator) -> Array:
    """First a tile, then a row in it: a running total over all rows would take longest of all."""
    by_tile = chances.reshape(-1, TILE_ROWS)
    totals = np.cumsum(np.einsum("ij->i", by_tile), dtype=np.float64)
    tiles = np.minimum(
        totals.searchsorted(random.random(count) * totals[-1], "right"), len(totals) - 1
    )
    within = np.cumsum(by_tile[tiles], axis=1, dtype=np.float64)
    lanes = (within <= random.random((count, 1)) * within[:, -1:]).sum(axis=1)
    return tiles * TILE_ROWS + np.minimum(lanes, TILE_ROWS - 1)  # type: ignore[no-any-return]
