"""Reads and updates the rows of an embedding matrix that a batch uses."""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.counting.hash_table import distinct
from clickmill.backends.cpu.intrinsics import prefetch_range
from clickmill.backends.cpu.jit import INT, kernel, reads, writes

PREFETCH_ROWS, PREFETCH_READS = 8, 32


def take_rows(matrix: Array, rows: Array) -> Array:
    taken = np.empty((rows.size, matrix.shape[1]), np.float32)
    if not _take(matrix, np.ascontiguousarray(rows, np.int64).reshape(-1), taken):
        raise IndexError(f"a row is not among the matrix's {len(matrix):,}")
    return taken.reshape(*rows.shape, matrix.shape[1])


@kernel((reads("float32", 2), reads("int64"), writes("float32", 2)))
def _take(matrix: Array, rows: Array, taken: Array) -> bool:
    width = matrix.shape[1]
    for index in range(len(rows)):
        prefetch_range(matrix, rows[min(index + PREFETCH_READS, len(rows) - 1)] * width, width)
        row = uint64(rows[index])
        if row >= uint64(len(matrix)):
            return False
        for cell in range(width):
            taken[index, cell] = matrix[row, cell]
    return True


def update_rows(
    weights: Array, squares: Array, rows: Array, gradients: Array, rate: float, epsilon: float
) -> None:
    used, places = distinct(rows.astype(np.uint32))
    sums = np.zeros((len(used), weights.shape[1]), np.float32)
    _add_up(places, gradients, sums)
    _step(used, sums, weights, squares, np.array([rate, epsilon], np.float32), weights.shape[1])


@kernel((reads("uint32"), reads("float32", 2), writes("float32", 2)))
def _add_up(places: Array, gradients: Array, sums: Array) -> None:
    for index in range(len(places)):
        total, gradient = sums[places[index]], gradients[index]
        for cell in range(len(total)):
            total[cell] += gradient[cell]


@kernel((reads("uint32"), reads("float32", 2), *[writes("float32", 2)] * 2, reads("float32"), INT))
def _step(
    used: Array, sums: Array, weights: Array, squares: Array, rates: Array, width: int
) -> None:
    rate, epsilon = rates[0], rates[1]
    for index in range(len(used)):
        ahead = int(used[min(index + PREFETCH_ROWS, len(used) - 1)]) * width
        prefetch_range(weights, ahead, width)
        row, gradient = weights[used[index]], sums[index]
        if not len(squares):
            for cell in range(width):
                row[cell] -= rate * gradient[cell]
            continue
        prefetch_range(squares, ahead, width)
        square = squares[used[index]]
        for cell in range(width):
            square[cell] += gradient[cell] * gradient[cell]
            row[cell] -= rate * gradient[cell] / (np.sqrt(square[cell]) + epsilon)
