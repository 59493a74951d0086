"""This module implements `Seeding`, the state of k-means++, on the CPU."""

from typing import Any

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.cpu.clustering.nearest import padded_centers, squared_differences
from clickmill.backends.cpu.clustering.tiling import FLOAT_DTYPES
from clickmill.backends.cpu.clustering.vectors import register_sized_code
from clickmill.backends.cpu.intrinsics import intrinsic
from clickmill.backends.cpu.jit import kernel, reads, types, writes
from clickmill.backends.tiles import TILE_ROWS, Tiles


class HostSeeding:
    """A `Seeding` that tries all candidates for a center in one pass over the tiles."""

    def __init__(self, tiles: Tiles, weights: Array) -> None:
        self._tiles = tiles
        self._weights = np.zeros((len(tiles.values), TILE_ROWS), weights.dtype)
        self._weights.reshape(-1)[: tiles.rows] = weights
        self._costs = self._weights
        self._min_costs = np.where(self._weights > 0, np.inf, self._weights)
        self._candidate_costs = np.empty((0, *self._weights.shape), weights.dtype)

    def tile_costs(self) -> Array:
        """Returns the sum of the costs in each tile."""
        return np.asarray(np.einsum("ij->i", self._costs))

    def costs_in(self, tiles: Array) -> Array:
        """Returns the rows' costs in the tiles at these indices."""
        return np.asarray(self._costs[tiles])

    def add_best(self, candidates: Array) -> int:
        """Adds as a center the candidate row that lowers the total cost most, and returns it."""
        dtype = self._weights.dtype
        centers = padded_centers(self._tiles.take(candidates), dtype)
        if len(self._candidate_costs) < len(centers):
            self._candidate_costs = np.empty((len(centers), *self._weights.shape), dtype)
        totals = np.zeros((len(centers), TILE_ROWS), dtype)
        costs = self._weights, self._min_costs, self._candidate_costs, totals
        _try_candidates(self._tiles.values, centers, *costs)
        best = totals[: len(candidates)].sum(axis=1).argmin()
        self._min_costs[:] = self._candidate_costs[best]
        self._costs = self._min_costs
        return int(candidates[best])


@intrinsic
def _tile_costs(
    _: Any, tile: Any, index: Any, centers: Any, weights: Any, old: Any, new: Any, totals: Any
) -> Any:
    """Stores the costs of the tile at `index` with each candidate, and adds them to its totals."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        tile, (_, index), centers, weights, old, new, totals = zip(
            signature.args, args, strict=True
        )
        with register_sized_code(context, builder, tile[0].dtype.bitwidth) as code:
            tile_count, _ = code.shape(weights)
            for center, squares in squared_differences(builder, code, tile, centers):
                costs = builder.fmul(squares, code.load(weights, index))
                old_costs = code.load(old, index)
                costs = builder.select(
                    builder.fcmp_ordered("<", costs, old_costs), costs, old_costs
                )
                code.store(costs, new, builder.add(builder.mul(center, tile_count), index))
                code.store(builder.fadd(code.load(totals, center), costs), totals, center)
        return context.get_dummy_value()

    return types.void(tile, types.int64, centers, weights, old, new, totals), generate


@kernel(
    *[
        (reads(dtype, 3), *[reads(dtype, 2)] * 3, writes(dtype, 3), writes(dtype, 2))
        for dtype in FLOAT_DTYPES
    ]
)
def _try_candidates(
    values: Array, centers: Array, weights: Array, old_costs: Array, new_costs: Array, totals: Array
) -> None:
    for index in range(len(values)):
        _tile_costs(values[index], index, centers, weights, old_costs, new_costs, totals)
