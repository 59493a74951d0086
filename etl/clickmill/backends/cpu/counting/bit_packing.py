"""Packs codes into as few bits as they need, lowest bit first, as Parquet does."""

import numpy as np
from numpy import uint64

from clickmill.arrays import CODE_GROUP, CODE_SLACK_BYTES, Array, Codes
from clickmill.backends.cpu.intrinsics import load_word, store_word
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch


def pack(places: Array, table: Array, width: int) -> Codes:
    """The codes `table[places]`, each of which must fit `width` bits."""
    packed = np.empty(Codes.bytes_for(len(places), width), np.uint8)
    # Zeroing the last group first keeps stray memory out of files.
    packed[-(width + CODE_SLACK_BYTES) :] = 0
    _pack(places, table, width, packed)
    return Codes(packed, width, len(places))


def unpack_codes(codes: Codes) -> Array:
    """The codes as integers, in a scratch array."""
    places = scratch("places", -(-codes.rows // CODE_GROUP) * CODE_GROUP, np.uint32)
    _unpack(codes.packed, codes.width, places)
    return places[: codes.rows]


def first_rows(codes: Codes, size: int) -> Array:
    firsts = np.full(size, codes.rows, np.int64)
    _note_rows(unpack_codes(codes), firsts)
    return firsts


@kernel((reads("uint32"), writes("int64")))
def _note_rows(places: Array, firsts: Array) -> None:
    # Backwards, the last store is the first row, so no row needs a load or a comparison.
    for row in range(len(places) - 1, -1, -1):
        firsts[places[uint64(row)]] = row


@helper
def _pack_by(step: int, places: Array, table: Array, width: int, packed: Array) -> None:
    """Join `step` codes for each store. They and 7 bits left from the last one must fit a word."""
    whole = len(places) - len(places) % step
    bit, carried = 0, uint64(0)
    for first in range(0, whole, step):
        joined = uint64(0)
        for index in range(step):
            joined |= uint64(table[places[uint64(first + index)]]) << (index * width)
        word = carried | (joined << (bit & 7))
        store_word(packed, bit >> 3, word)
        carried = word >> (((bit & 7) + step * width) & 56)
        bit += step * width
    for index in range(whole, len(places)):
        word = carried | (uint64(table[places[index]]) << (bit & 7))
        store_word(packed, bit >> 3, word)
        carried = word >> (((bit & 7) + width) & 56)
        bit += width


@kernel((reads("uint32"), reads("uint32"), INT, writes("uint8")))
def _pack(places: Array, table: Array, width: int, packed: Array) -> None:
    # Constant steps let LLVM unroll the inner loop.
    if width <= 7:
        _pack_by(8, places, table, width, packed)
    elif width <= 14:
        _pack_by(4, places, table, width, packed)
    elif width <= 28:
        _pack_by(2, places, table, width, packed)
    else:
        _pack_by(1, places, table, width, packed)


@kernel((reads("uint8"), INT, writes("uint32")))
def _unpack(packed: Array, width: int, places: Array) -> None:
    mask = (uint64(1) << width) - uint64(1)
    for group in range(len(places) // CODE_GROUP):
        for index in range(CODE_GROUP):
            bit = index * width
            word = load_word(packed, group * width + (bit >> 3))
            places[uint64(group * CODE_GROUP + index)] = (word >> (bit & 7)) & mask
