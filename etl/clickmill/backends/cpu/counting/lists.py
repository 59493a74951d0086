"""This module shortens lists, which it takes as the length of each and the items of all."""

import numpy as np

from clickmill.arrays import Array
from clickmill.backends.cpu.jit import INT, kernel, reads, writes


def keep_last_items(
    indices: Array, lengths: Array, is_item: Array, max_length: int
) -> tuple[Array, Array]:
    """Drops the indices that are not items, and then all but the last `max_length` of each list."""
    kept = np.empty(len(indices), np.uint32)
    kept_lengths = np.empty(len(lengths), np.int32)
    limit = max_length or len(indices)
    count = _keep_last(indices, lengths, is_item.view(np.uint8), limit, kept, kept_lengths)
    return kept[:count], kept_lengths


@kernel((reads("uint32"), reads("int64"), reads("uint8"), INT, writes("uint32"), writes("int32")))
def _keep_last(
    indices: Array, lengths: Array, is_item: Array, limit: int, kept: Array, kept_lengths: Array
) -> int:
    count = position = 0
    for row in range(len(lengths)):
        first = count
        for index in indices[position : position + lengths[row]]:
            kept[count] = index
            count += is_item[index]
        position += lengths[row]
        if count - first > limit:
            for offset in range(limit):
                kept[first + offset] = kept[count - limit + offset]
            count = first + limit
        kept_lengths[row] = count - first
    return count
