"""This module splits texts into lists and shortens those, as offsets or lengths and all items."""

import numpy as np
from numpy import uint64

from clickmill.arrays import Array, TextBuffers
from clickmill.backends.cpu.jit import INT, kernel, reads, writes


def split_texts(texts: TextBuffers, separator: int) -> tuple[Array, TextBuffers]:
    """Cuts each string at a byte. Returns the offsets of each string's items, and all items."""
    offsets = texts.offsets.astype(np.int64)
    data = texts.data[offsets[0] : offsets[-1]]
    item_count = len(offsets) - 1 + np.count_nonzero(data == separator)
    items = TextBuffers(np.zeros(item_count + 1, np.int64), np.empty(len(data), np.uint8))
    list_offsets = np.zeros(len(offsets), np.int64)
    _split(offsets, texts.data, separator, list_offsets, *items)
    return list_offsets, items


@kernel((reads("int64"), reads("uint8"), INT, writes("int64"), writes("int64"), writes("uint8")))
def _split(
    offsets: Array,
    data: Array,
    separator: int,
    list_offsets: Array,
    item_offsets: Array,
    item_data: Array,
) -> None:
    # Items are short, so a branch at each separator would often be mispredicted. Every byte is
    # therefore stored, and only the positions depend on whether it is a separator.
    size = uint64(0)
    item = uint64(1)
    for row in range(len(offsets) - 1):
        for position in range(offsets[row], offsets[row + 1]):
            byte = data[uint64(position)]
            item_data[size] = byte
            item_offsets[item] = size
            size += uint64(byte != separator)
            item += uint64(byte == separator)
        item_offsets[item] = size
        list_offsets[row + 1] = item
        item += uint64(1)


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
