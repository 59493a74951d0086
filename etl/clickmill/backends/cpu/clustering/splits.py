"""This module sorts the rows of a k-d tree's nodes, so that each node's halves are its children."""

import numpy as np
from numpy import float32, uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.jit import INT, kernel, reads, writes

VARIANCE_SAMPLE_ROWS = 512
"""This many rows are enough to tell which column has the largest variance."""
POSITION_BITS = 32
"""The low bits of a sort key hold a row's position, and the high bits hold its value."""
SIGN_BIT = 1 << 31


def sort_nodes(rows: Array, nodes: Array) -> None:
    """Sorts the row indices of each node in place, by the node's column of largest variance."""
    keys = np.empty(nodes.shape, np.int64)
    step = -(-nodes.shape[1] // VARIANCE_SAMPLE_ROWS)
    means, variances = np.empty((2, rows.shape[1]), np.float32)
    _write_sort_keys(rows, rows.view(np.int32), nodes, step, means, variances, keys)
    # The order must be the same on every type of CPU. NumPy's stable sort is several times slower
    # than its default one, which gives the same order here because no two keys are equal.
    keys.sort(axis=1)
    keys &= (1 << POSITION_BITS) - 1
    nodes[:] = nodes.take(keys)


@kernel(
    (
        *(reads("float32", 2), reads("int32", 2), reads("int64", 2), INT),
        *(writes("float32"), writes("float32"), writes("int64", 2)),
    )
)
def _write_sort_keys(
    rows: Array, bits: Array, nodes: Array, step: int, means: Array, variances: Array, keys: Array
) -> None:
    """Measures every `step`th row of a node, and rounds as `np.var` does in float32."""
    size, columns = nodes.shape[1], rows.shape[1]
    sample_size = float32((size + step - 1) // step)
    for node in range(len(nodes)):
        widest = 0
        for column in range(columns):
            means[column] = variances[column] = 0
        for position in range(0, size, step):
            row = uint64(nodes[node, position])
            for column in range(columns):
                means[column] += rows[row, column]
        for column in range(columns):
            means[column] /= sample_size
        for position in range(0, size, step):
            row = uint64(nodes[node, position])
            for column in range(columns):
                deviation = rows[row, column] - means[column]
                variances[column] += deviation * deviation
        for column in range(columns):
            variances[column] /= sample_size
            if variances[column] > variances[widest]:
                widest = column
        for position in range(size):
            # A float's bits are a sign and a magnitude, and magnitudes compare like integers.
            value = np.int64(bits[uint64(nodes[node, position]), widest])
            if value < 0:
                value = -(value + SIGN_BIT)
            keys[node, position] = (value << POSITION_BITS) + node * size + position
