"""This kernel decompresses Snappy, which is the codec of Criteo's Parquet files.

Hex strings compress to a great many elements of a few bytes each. On those, this loop is a third
faster than pyarrow's, and it takes all pages of a chunk in one call, without a copy.

A stream starts with its decompressed size as a varint. Each element then starts with a tag byte,
whose two low bits give its kind: literal bytes, or a copy of earlier output whose distance follows
in one, two or four bytes. format_description.txt in Snappy's repository has the details.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy import int64, uint64

from clickmill.arrays import Array
from clickmill.backends.cpu.intrinsics import I8, intrinsic, load_word, pointer
from clickmill.backends.cpu.jit import FLAG, INT, helper, kernel, reads, types, writes
from clickmill.backends.cpu.parquet.thrift import VARINT_BITS, VARINT_MASK, VARINT_MORE

COPY_BYTES = 16
"""Bytes are copied this many at a time, so the source and the target need as many spare ones."""
KIND_BITS = 2
KIND_MASK = 0b11
TAG_MASK = 0xFF
LITERAL = 0
FAR_COPY = 3
"""This kind has a distance of four bytes. The others have as many as their own number."""
MAX_SHORT_LITERAL = 60
"""A literal's tag holds a length up to this. Above it, the excess is the bytes of the length."""
MAX_SIZE_SHIFT = 28
"""The size is a 32-bit varint, so its last byte is shifted by this much at most."""


def _describe_tag(tag: int) -> tuple[int, int, int]:
    """Returns an element's length, the mask of its distance bytes, and the tag's part of that."""
    kind = tag & KIND_MASK
    if kind == 1:  # The tag has three bits of the length, and the three high bits of the distance.
        return (tag >> KIND_BITS & 0b111) + 4, 0xFF, tag >> 5 << 8
    return (tag >> KIND_BITS) + 1, (0, 0, 0xFFFF, 0xFFFFFFFF)[kind], 0


_TAGS = np.array([_describe_tag(tag) for tag in range(TAG_MASK + 1)], np.int64)


def decompress_streams(source: Array, streams: Array, target: Array) -> bool:
    """Decompresses several streams, and returns whether each was valid and of the expected size.

    A row of `streams` has the start and end of one in `source`, and then those in `target`. Output
    may spill past its end, so the targets must ascend.
    """
    return _decompress_streams(source, streams, target, _TAGS)


@intrinsic
def _copy(
    _: Any, is_literal: Any, source: Any, position: Any, target: Any, origin: Any, filled: Any
) -> Any:
    """Copies bytes to `target[filled]`, from `source[position]` or else from `target[origin]`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = ir.VectorType(I8, COPY_BYTES)
        literal = pointer(context, builder, source, args[1], args[2], vector)
        earlier = pointer(context, builder, target, args[3], args[4], vector)
        value = builder.load(builder.select(args[0], literal, earlier), align=1)
        builder.store(value, pointer(context, builder, target, args[3], args[5], vector), 1)
        return context.get_dummy_value()

    return types.void(FLAG, source, INT, target, INT, INT), generate


@helper
def _decompress(
    source: Array, position: int, end: int, target: Array, first: int, stop: int, tags: Array
) -> bool:
    size = shift = 0
    while shift == 0 or source[position - 1] >= VARINT_MORE:
        if position >= end or shift > MAX_SIZE_SHIFT:
            return False
        size |= (source[position] & VARINT_MASK) << shift
        shift += VARINT_BITS
        position += 1
    filled = first
    while position < end:
        word: Any = int64(load_word(source, position))
        tag = word & TAG_MASK
        kind = word & KIND_MASK
        length = tags[uint64(tag), 0]
        distance = ((word >> 8) & tags[uint64(tag), 1]) + tags[uint64(tag), 2]
        origin = filled - distance
        is_literal = kind == LITERAL

        # The kind cannot be predicted, so short elements of all common kinds share one path.
        is_simple = is_literal | ((distance >= length) & (origin >= first) & (kind != FAR_COPY))
        if is_simple & (length <= COPY_BYTES) & (filled + length <= stop):
            _copy(is_literal, source, position + 1, target, origin, filled)
            # This does not use `length`, so that the next element need not wait for the table.
            position += (tag >> KIND_BITS) + 2 if is_literal else kind + 1
            filled += length
            continue

        position += 1
        step = COPY_BYTES
        if is_literal:
            if length > MAX_SHORT_LITERAL:
                length_bytes = length - MAX_SHORT_LITERAL
                length = ((word >> 8) & ((1 << (8 * length_bytes)) - 1)) + 1
                position += length_bytes
            is_valid = position + length <= end
        else:
            position += 4 if kind == FAR_COPY else kind
            is_valid = (distance > 0) & (origin >= first) & (position <= end)
            step = min(distance, COPY_BYTES)  # A copy may repeat bytes that it has just written.
        if not is_valid or filled + length > stop:
            return False
        for offset in range(0, length, step):
            from_source = position + offset if is_literal else position
            _copy(is_literal, source, from_source, target, origin + offset, filled + offset)
        if is_literal:
            position += length
        filled += length
    return position == end and filled == stop and size == stop - first


@kernel((reads("uint8"), reads("int64", 2), writes("uint8"), reads("int64", 2)))
def _decompress_streams(source: Array, streams: Array, target: Array, tags: Array) -> bool:
    for index in range(len(streams)):
        start, end = streams[index, 0], streams[index, 1]
        if not _decompress(source, start, end, target, streams[index, 2], streams[index, 3], tags):
            return False
    return True
