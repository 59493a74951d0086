"""Sums over pairs of columns, on the device."""

from collections.abc import Sequence

import numpy as np

from clickmill.arrays import Array, Counts
from clickmill.backends.cpu.counting.cross_products import log_steps
from clickmill.backends.gpu.device import Device, DeviceArray
from clickmill.backends.gpu.packing import UNCHANGED, Packer
from clickmill.backends.gpu.rows import WORD_BITS, DeviceRows
from clickmill.backends.gpu.source import PAIR_LANES, prepare_source


def pair_sums(
    device: Device, rows: DeviceRows, codes: DeviceArray, dense: Sequence[Counts]
) -> tuple[Array, Array]:
    """Returns the `products` and `missing_together` of a `CountedPart`.

    The host takes the distinct values' logarithms, since a GPU's could differ in the last bit.
    """
    xp, size, features, packer = device.xp, len(rows), len(codes), Packer(device)
    of_missing = np.zeros(1, np.uint32)
    tables = [np.concatenate([log_steps(counts.keys), of_missing]) for counts in dense]
    for index, table in enumerate(packer.upload_tables(tables) if tables else ()):
        packer.add(device.address(codes), WORD_BITS, index * size, size, table, WORD_BITS)
    first_flag = packer.words
    for index in range(features):
        packer.add(device.address(rows.missing), 8, index * rows.stride, size, UNCHANGED, 1)
    words = packer.run()

    halves = xp.zeros((2, len(dense) + 1, len(dense) + 1), np.uint64)
    summing = words, size, len(dense), halves
    device.launch(prepare_source(), "sum_products", halves.size // 2 * PAIR_LANES, *summing)
    together = xp.zeros((features, features), np.uint64)
    counting = words[first_flag:], -(-size // WORD_BITS), features, together
    device.launch(prepare_source(), "count_common_flags", together.size * PAIR_LANES, *counting)
    high, low = device.download(halves).astype(object)
    return _mirrored((high << 32) + low), _mirrored(device.download(together).astype(np.int64))


def _mirrored(lower_triangle: Array) -> Array:
    return np.asarray(lower_triangle + np.tril(lower_triangle, -1).T)
