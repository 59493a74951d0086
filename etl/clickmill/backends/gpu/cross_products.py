"""This module sums over pairs of columns on the device, as cpu/counting/cross_products.py does."""

from collections.abc import Sequence

import numpy as np

from clickmill.arrays import Array, Counts
from clickmill.backends.cpu.counting.cross_products import LOW_BITS, fixed_point_logs
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.packing import NO_TABLE, Packer
from clickmill.backends.gpu.rows import BYTE_BITS, WORD_BITS, DeviceRows
from clickmill.backends.gpu.source import THREADS_PER_PAIR, prepare_source


def sum_cross_products(
    device: Device, rows: DeviceRows, codes: DeviceArray, dense_counts: Sequence[Counts]
) -> tuple[Array, Array]:
    """Returns the `products` and `missing_together` of a `CountedPart`.

    The host takes the distinct values' logarithms, since a GPU's could differ in the last bit.
    """
    xp = device.xp
    row_count = len(rows)
    feature_count = len(codes)
    dense_count = len(dense_counts)

    # One launch writes the dense columns' logarithms, and then a bitmap of missing cells for each
    # feature. Each table ends in a 0 for the code of missing cells.
    packer = Packer(device)
    missing_log = np.zeros(1, np.uint32)
    tables = [
        np.concatenate([fixed_point_logs(counts.keys), missing_log]) for counts in dense_counts
    ]
    if tables:
        for index, table in enumerate(packer.upload_tables(tables)):
            first = index * row_count
            packer.add(device.address(codes), WORD_BITS, first, row_count, table, WORD_BITS)
    bitmaps_start = packer.word_count
    for index in range(feature_count):
        first = index * rows.stride
        packer.add(device.address(rows.missing), BYTE_BITS, first, row_count, NO_TABLE, 1)
    words = packer.run()

    factor_count = dense_count + 1  # The last factor is a column of ones.
    halves = xp.zeros((2, factor_count, factor_count), np.uint64)
    thread_count = factor_count**2 * THREADS_PER_PAIR
    device.launch(
        prepare_source(), "sum_products", thread_count, words, row_count, dense_count, halves
    )

    together = xp.zeros((feature_count, feature_count), np.uint64)
    bitmap_words = -(-row_count // WORD_BITS)
    thread_count = feature_count**2 * THREADS_PER_PAIR
    arguments = words[bitmaps_start:], bitmap_words, feature_count, together
    device.launch(prepare_source(), "count_common_flags", thread_count, *arguments)

    high, low = device.download(halves).astype(object)  # Python's integers cannot overflow.
    products = _symmetric((high << LOW_BITS) + low)
    return products, _symmetric(device.download(together).astype(np.int64))


def _symmetric(lower_triangle: Array) -> Array:
    return np.asarray(lower_triangle + np.tril(lower_triangle, -1).T)
