"""This module reads and updates the rows of an embedding matrix that a batch uses."""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.counting.hash_table import factorize
from clickmill.backends.cpu.intrinsics import prefetch_range
from clickmill.backends.cpu.jit import FLOAT, INT, kernel, reads, writes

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
    update_distinct_rows(weights, squares, unique_rows, gradient_sums, rate, epsilon)


def update_distinct_rows(
    weights: Array, squares: Array, rows: Array, gradients: Array, rate: float, epsilon: float
) -> None:
    """Does the same for uint32 rows of which none occurs twice."""
    hyperparameters = np.array([rate, epsilon], np.float32)
    _apply_gradients(rows, gradients, weights, squares, hyperparameters, weights.shape[1])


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


@kernel(
    (reads("float32", 2), reads("int32"), reads("int32"), reads("float32"), writes("float32", 2))
)
def spread_bags(
    gradients: Array, offsets: Array, indices: Array, weights: Array, totals: Array
) -> None:
    """Adds each bag's gradient, times each entry's weight, to that entry's row of `totals`."""
    width, last_entry = totals.shape[1], offsets[-1] - 1
    for bag in range(len(offsets) - 1):
        gradient = gradients[bag]
        for entry in range(offsets[bag], offsets[bag + 1]):
            upcoming_row = indices[min(entry + UPDATE_PREFETCH_ROWS, last_entry)]
            prefetch_range(totals, int(upcoming_row) * width, width)
            total, weight = totals[indices[entry]], weights[entry]
            for column in range(width):
                total[column] += weight * gradient[column]


@kernel(
    (
        reads("int64"),
        reads("float32", 2),
        reads("float32"),
        *[writes("float32", 2)] * 2,
        FLOAT,
        FLOAT,
    )
)
def apply_gradient_sums(
    rows: Array,
    gradients: Array,
    squares: Array,
    weights: Array,
    squared_sums: Array,
    rate: float,
    epsilon: float,
) -> None:
    """Takes an Adagrad step for several updates of each row, given their mean squared gradients."""
    for index in range(len(rows)):
        row, squared_sum, gradient = (
            weights[rows[index]],
            squared_sums[rows[index]],
            gradients[index],
        )
        square = squares[index]
        for column in range(len(row)):
            squared_sum[column] += square
            root = np.sqrt(squared_sum[column])
            row[column] -= np.float32(rate) * gradient[column] / (root + np.float32(epsilon))


@kernel((reads("int64"), *[reads("float32", 2)] * 2, reads("float32"), writes("float32", 2)))
def read_copies(slots: Array, values: Array, sums: Array, rates: Array, output: Array) -> None:
    """Writes `values[slots] - rates[:, None] * sums[slots]` to `output`."""
    width = values.shape[1]
    for index in range(len(slots)):
        upcoming = slots[min(index + UPDATE_PREFETCH_ROWS, len(slots) - 1)] * width
        prefetch_range(values, upcoming, width)
        prefetch_range(sums, upcoming, width)
        value, total, rate = values[slots[index]], sums[slots[index]], rates[index]
        result = output[index]
        for column in range(width):
            result[column] = value[column] - rate * total[column]


@kernel((reads("int64"), reads("float32", 2), writes("float32", 2)))
def add_to_rows(rows: Array, gradients: Array, sums: Array) -> None:
    """Adds `gradients` to `sums[rows]`."""
    width = sums.shape[1]
    for index in range(len(rows)):
        prefetch_range(sums, rows[min(index + UPDATE_PREFETCH_ROWS, len(rows) - 1)] * width, width)
        total, gradient = sums[rows[index]], gradients[index]
        for column in range(width):
            total[column] += gradient[column]
