"""This module splits texts into lists and shortens those, as lengths and all items' indices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import int64, uint64

from clickmill.arrays import Array, TextBuffers
from clickmill.backends.cpu.counting.text_index import TextIndex
from clickmill.backends.cpu.intrinsics import MASK_BYTES, match_mask, trailing_zeros
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

BATCH_ROWS = 1 << 13
"""This many lists are split at a time, and indexed while their items are in the cache."""


def index_items(
    chunks: Sequence[TextBuffers], separator: int, max_length: int
) -> tuple[TextBuffers, Array, Array]:
    """Returns the distinct items, each item's index among those from 1 on, and the lists' lengths.

    Each string is cut at the byte `separator`. It keeps its last `max_length` items that are not
    empty, or all of them if that is 0.
    """
    lengths = np.empty(sum(len(chunk.offsets) - 1 for chunk in chunks), np.int32)
    byte_count = sum(chunk.size for chunk in chunks)
    indices = np.empty(_max_items(byte_count, len(lengths)), np.uint32)
    index = TextIndex(len(indices), byte_count)
    row = item_count = 0
    for chunk in chunks:
        for first in range(0, len(chunk.offsets) - 1, BATCH_ROWS):
            offsets = chunk.offsets[first : first + BATCH_ROWS + 1].astype(np.int64)
            capacity = _max_items(int(offsets[-1] - offsets[0]), len(offsets))
            starts = scratch("item starts", capacity, np.int64)
            stops = scratch("item stops", capacity, np.int64)
            limit = max_length or capacity
            count = _split(offsets, chunk.data, separator, limit, starts, stops, lengths[row:])
            index.add(starts[:count], stops[:count], chunk.data, indices[item_count:])
            row += len(offsets) - 1
            item_count += count
    return index.texts(), indices[:item_count], lengths


def _max_items(byte_count: int, row_count: int) -> int:
    """Returns a bound with one to spare. Each item has a byte, and a separator or its row's end."""
    return (byte_count + row_count) // 2 + 1


@helper
def _separators(data: Array, start: Any, stop: Any, separator: int) -> Any:
    """Returns a mask of the separators among up to 64 bytes from `start` on."""
    length = min(stop - start, MASK_BYTES)
    if start + MASK_BYTES <= len(data):
        return match_mask(data, start, separator) & (~uint64(0) >> uint64(MASK_BYTES - length))
    mask = uint64(0)
    for index in range(length):
        mask |= uint64(data[start + index] == separator) << uint64(index)
    return mask


@kernel((reads("int64"), reads("uint8"), INT, INT, *[writes("int64")] * 2, writes("int32")))
def _split(
    offsets: Array,
    data: Array,
    separator: int,
    limit: int,
    starts: Array,
    stops: Array,
    lengths: Array,
) -> int:
    # Every item is stored, and the next one overwrites it if it is empty.
    count = 0
    for row in range(len(offsets) - 1):
        first = count
        start, stop = offsets[row], offsets[row + 1]
        for base in range(start, stop, MASK_BYTES):
            mask = _separators(data, base, stop, separator)
            while mask:
                position = base + int64(trailing_zeros(mask))
                mask &= mask - uint64(1)  # This clears the lowest set bit.
                starts[uint64(count)] = start
                stops[uint64(count)] = position
                count += int(position > start)
                start = position + 1
        starts[uint64(count)] = start
        stops[uint64(count)] = stop
        count += int(stop > start)
        if count - first > limit:
            for offset in range(limit):
                starts[uint64(first + offset)] = starts[uint64(count - limit + offset)]
                stops[uint64(first + offset)] = stops[uint64(count - limit + offset)]
            count = first + limit
        lengths[row] = count - first
    return count


def keep_last_items(
    indices: Array, lengths: Array, is_item: Array, max_length: int
) -> tuple[Array, Array]:
    """Drops the indices that are not items, and then all but the last `max_length` of each list."""
    kept = np.empty(len(indices), np.uint32)
    kept_lengths = np.empty(len(lengths), np.int32)
    limit = max_length or len(indices)
    count = _keep_last(indices, lengths, is_item.view(np.uint8), limit, kept, kept_lengths)
    return kept[:count], kept_lengths


@kernel((reads("uint32"), reads("int32"), reads("uint8"), INT, writes("uint32"), writes("int32")))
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
