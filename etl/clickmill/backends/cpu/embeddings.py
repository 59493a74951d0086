"""This module reads and updates the rows of an embedding matrix that a batch uses."""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.counting.hash_table import factorize
from clickmill.backends.cpu.intrinsics import prefetch_range
from clickmill.backends.cpu.jit import INT, kernel, reads, writes

# A batch's rows are scattered in memory, so the kernels prefetch this many rows ahead.
UPDATE_PREFETCH_ROWS = 8
READ_PREFETCH_ROWS = 32


def take_rows(matrix: Array, rows: Array) -> Array:
    """Returns `matrix[rows]` for a float32 matrix, prefetching the rows that come next."""
    output = np.empty((rows.size, matrix.shape[1]), np.float32)
    if not _take(matrix, np.ascontiguousarray(rows, np.int64).reshape(-1), output):
        raise IndexError(f"A row index is out of range for a matrix of {len(matrix):,} rows.")
    return output.reshape(*rows.shape, matrix.shape[1])


@kernel((reads("float32", 2), reads("int64"), writes("float32", 2)))
def _take(matrix: Array, rows: Array, output: Array) -> bool:
    """Copies the rows to `output`, and returns False if an index is out of range."""
    width = matrix.shape[1]
    for index in range(len(rows)):
        prefetch_range(matrix, rows[min(index + READ_PREFETCH_ROWS, len(rows) - 1)] * width, width)
        row = uint64(rows[index])  # A negative index wraps round, and so fails the check too.
        if row >= uint64(len(matrix)):
            return False
        for column in range(width):
            output[index, column] = matrix[row, column]
    return True


def distinct_rows(rows: Array) -> tuple[Array, Array]:
    """Returns the distinct row numbers as uint32, and each given one's index among them."""
    return factorize(rows.astype(np.uint32).reshape(-1))


def update_rows(
    weights: Array, squares: Array, rows: Array, gradients: Array, rate: float, epsilon: float
) -> None:
    """Applies one Adagrad step in place, or an SGD step if there are no squared gradients.

    The gradients of a row that occurs several times in the batch are summed first.
    """
    unique_rows, indices = distinct_rows(rows)
    gradient_sums = np.zeros((len(unique_rows), weights.shape[1]), np.float32)
    _sum_gradients(indices, gradients, gradient_sums)
    hyperparameters = np.array([rate, epsilon], np.float32)
    _apply_gradients(
        unique_rows, gradient_sums, weights, squares, hyperparameters, weights.shape[1]
    )


@kernel((reads("uint32"), reads("float32", 2), writes("float32", 2)))
def _sum_gradients(indices: Array, gradients: Array, gradient_sums: Array) -> None:
    for index in range(len(indices)):
        total = gradient_sums[indices[index]]
        gradient = gradients[index]
        for column in range(len(total)):
            total[column] += gradient[column]


@kernel((reads("uint32"), reads("float32", 2), *[writes("float32", 2)] * 2, reads("float32"), INT))
def _apply_gradients(
    unique_rows: Array,
    gradient_sums: Array,
    weights: Array,
    squared_sums: Array,
    hyperparameters: Array,
    width: int,
) -> None:
    """Updates each row by Adagrad, or by SGD if `squared_sums` is empty."""
    rate, epsilon = hyperparameters[0], hyperparameters[1]
    for index in range(len(unique_rows)):
        upcoming_row = unique_rows[min(index + UPDATE_PREFETCH_ROWS, len(unique_rows) - 1)]
        prefetch_start = int(upcoming_row) * width
        prefetch_range(weights, prefetch_start, width)
        row = weights[unique_rows[index]]
        gradient = gradient_sums[index]
        if not len(squared_sums):
            for column in range(width):
                row[column] -= rate * gradient[column]
            continue
        prefetch_range(squared_sums, prefetch_start, width)
        squared_sum = squared_sums[unique_rows[index]]
        for column in range(width):
            squared_sum[column] += gradient[column] * gradient[column]
            row[column] -= rate * gradient[column] / (np.sqrt(squared_sum[column]) + epsilon)
