"""The KMeans kernels equal NumPy, and neither bounds nor integers ever change a label."""

import numpy as np
import pytest

from clickmill.backends import cpu
from clickmill.backends.cpu.clustering import kmeans

FLOAT_TYPES = np.float32, np.float64
SHAPES = (1, 1, 1), (33, 8, 3), (1000, 13, 9), (200, 17, 4)


def fixed_point_sums(rows, scaling, labels, k):
    steps = np.rint((rows.astype(np.float64) - scaling[0]) * scaling[1])
    steps = np.column_stack([steps, np.ones(len(rows))]).astype(np.int64)
    return [steps[labels == cluster].sum(axis=0) for cluster in range(k)]


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize(("size", "columns", "k"), SHAPES)
def test_kmeans_kernels_equal_numpy(dtype, order, size, columns, k):
    random = np.random.default_rng(size)
    rows = random.normal(5, 2, (size, columns)).astype(dtype, order=order)
    exact, tiles = rows.astype(np.float64), cpu.tile(rows.T)
    np.testing.assert_array_equal(tiles.take(np.arange(size)), rows)
    profile = [exact.min(0), exact.max(0), exact.mean(0), exact.var(0) * size]
    np.testing.assert_allclose(kmeans.profile(tiles), profile, rtol=1e-12)
    np.testing.assert_array_equal(cpu.matrix(rows).profile, kmeans.profile(tiles))

    scaling = np.stack([np.full(columns, 4.0), np.full(columns, 2.0**40)])
    mask = random.random(size) < 0.3
    for matrix in cpu.matrix(tiles), cpu.matrix(rows):
        state = None
        for _ in range(3):
            centers = random.normal(5, 1, (k, columns)).astype(dtype)
            distances = ((exact[:, None] - centers) ** 2).sum(axis=2)
            closest = distances.argmin(axis=1)
            lloyd = cpu.lloyd_pass(centers, scaling)
            state = lloyd.update(matrix, state)
            np.testing.assert_array_equal(lloyd.sums(), fixed_point_sums(rows, scaling, closest, k))
            nearest = matrix.nearest(centers, state)
            np.testing.assert_array_equal(nearest.labels(), closest)
            np.testing.assert_array_equal(nearest.sizes(mask), np.bincount(closest, mask, k))
            np.testing.assert_allclose(nearest.squared_distances, distances.min(axis=1), rtol=1e-5)
            np.testing.assert_array_equal(nearest.squared_distances, cpu.nearest(tiles, centers)[1])


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(("size", "columns", "k"), SHAPES)
def test_seeding_equals_numpy(dtype, size, columns, k):
    random = np.random.default_rng(size)
    rows = random.normal(size=(size, columns)).astype(dtype)
    weights = random.uniform(0.1, 1, size).astype(dtype)
    seeding = cpu.matrix(cpu.tile(rows.T)).seeding(weights)
    costs = np.full(size, np.inf)
    for count in 1, k, 2:
        candidates = random.integers(size, size=count)
        tried = np.minimum(costs, ((rows - rows[candidates, None]) ** 2).sum(axis=2) * weights)
        best = tried.sum(axis=1).argmin()
        assert seeding.add_best(candidates) == candidates[best]
        costs = tried[best]
        by_tile = np.pad(costs, (0, -size % 32)).reshape(-1, 32)
        np.testing.assert_allclose(seeding.costs_in(np.arange(len(by_tile))), by_tile, rtol=1e-5)
        np.testing.assert_allclose(seeding.tile_costs(), by_tile.sum(axis=1), rtol=1e-5)


def whole_numbers(random, shape):
    """Many of these rows lie exactly between two centers."""
    return random.integers(0, 4, shape)


def heavy_tails(random, shape):
    """Some of these rows lie far beyond the reach of int16."""
    return random.standard_cauchy(shape)


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize(
    ("columns", "layout"), [(13, "C"), (13, "F"), (13, "tiles"), (2, "C"), (4, "C"), (40, "C")]
)
@pytest.mark.parametrize(
    ("draw", "offset", "unit", "k"),
    [
        (whole_numbers, 0, 1, 1),
        (whole_numbers, 0, 1, 9),
        (whole_numbers, 3000, 1, 9),
        (whole_numbers, 0, 2.0**-70, 9),
        (whole_numbers, 0, 2.0**40, 9),
        (heavy_tails, 0, 1, 70),
    ],
)
def test_passes_that_skip_and_round_give_the_labels_of_plain_distances(
    dtype, columns, layout, draw, offset, unit, k
):
    random = np.random.default_rng(columns)
    values = (draw(random, (5001, columns)) + offset) * unit
    rows = np.array(values, dtype, order="F" if layout == "F" else "C")
    tiles = cpu.tile(rows.T)
    matrix = cpu.matrix(tiles if layout == "tiles" else rows)
    scaling = np.array([rows.min(axis=0), np.full(columns, 1024 / unit)], np.float64)
    centers, state, skipped = rows[:k].astype(np.float64), None, 0
    for step in [0, 1e-7, 0.3, 1e-3, 1e-6, 50, 0.01] * 2:
        is_moved = random.random((k, 1)) < 0.4
        centers = centers + random.normal(0, step * unit, centers.shape) * is_moved
        before = None if state is None else state.limits.copy()
        state = cpu.lloyd_pass(centers, scaling).update(matrix, state)
        labels, _ = cpu.nearest(tiles, centers)
        np.testing.assert_array_equal(state.labels, labels)
        np.testing.assert_array_equal(state.sums, fixed_point_sums(rows, scaling, labels, k))
        skipped += step == 0.01 and np.count_nonzero(before == state.limits)
    assert skipped > len(rows) / 2 or unit < 1  # Squares of the tiny rows underflow float32.


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("columns", [1, 13])
def test_rows_within_a_rounding_step_of_a_boundary_get_the_nearer_center(dtype, columns):
    random = np.random.default_rng(columns)
    centers = random.normal(size=(2, columns))
    axis = centers[1] - centers[0]
    rows = random.normal(size=(20_000, columns))
    near = rows[::4] - np.outer((rows[::4] - centers.mean(axis=0)) @ axis / (axis @ axis), axis)
    rows[::4] = near + np.outer(random.normal(0, 1e-4, len(near)), axis)
    rows = rows.astype(dtype)
    scaling = np.stack([np.zeros(columns), np.ones(columns)])
    state = cpu.lloyd_pass(centers, scaling).update(cpu.matrix(rows), None)
    np.testing.assert_array_equal(state.labels, cpu.nearest(cpu.tile(rows.T), centers)[0])
