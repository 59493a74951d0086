"""This module packs codes into as few bits as they need, lowest bit first, as Parquet does.

The kernels load and store unaligned 64-bit words. Bit `b` lies in byte `b >> 3`, at position `b &
7`.
"""

import numpy as np
from numpy import uint64

from clickmill.arrays import CODE_GROUP, CODE_SLACK_BYTES, Array, Codes
from clickmill.backends.cpu.intrinsics import load_word, store_word
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, writes
from clickmill.backends.cpu.scratch import scratch

WHOLE_BYTES_MASK = 0b111000
"""This rounds a bit count below 64 down to a multiple of 8."""


def pack(indices: Array, table: Array, width: int) -> Codes:
    """Returns the codes `table[indices]`, packed. Each of them must fit in `width` bits."""
    packed = np.empty(Codes.bytes_for(len(indices), width), np.uint8)
    # Zeroing the last group first keeps uninitialized memory out of the output files.
    packed[-(width + CODE_SLACK_BYTES) :] = 0
    _pack(indices, table, width, packed)
    return Codes(packed, width, len(indices))


def unpack_codes(codes: Codes) -> Array:
    """Returns the codes as uint32 values, valid until this thread next counts or unpacks."""
    group_count = -(-codes.rows // CODE_GROUP)
    indices = scratch("indices", group_count * CODE_GROUP, np.uint32)
    _unpack(codes.packed, codes.width, indices)
    return indices[: codes.rows]


def first_rows(codes: Codes, code_count: int) -> Array:
    """Returns the first row in which each code occurs, or the number of rows if it never does."""
    first_indices = np.full(code_count, codes.rows, np.int64)
    _find_first_rows(unpack_codes(codes), first_indices)
    return first_indices


@kernel((reads("uint32"), writes("int64")))
def _find_first_rows(indices: Array, first_indices: Array) -> None:
    # Going backwards, the last store for a code is its first row, so nothing has to be compared.
    for row in range(len(indices) - 1, -1, -1):
        first_indices[indices[uint64(row)]] = row


@helper
def _pack_by(step: int, indices: Array, table: Array, width: int, packed: Array) -> None:
    """Packs `step` codes with each store.

    Each store overwrites the partly filled byte that the previous one ended in, so `carry` keeps
    that byte's bits. The `step` codes and up to 7 carried bits must fit in 63 bits.
    """
    full_steps_end = len(indices) - len(indices) % step
    bit = 0
    carry = uint64(0)
    for first in range(0, full_steps_end, step):
        joined = uint64(0)
        for index in range(step):
            joined |= uint64(table[indices[uint64(first + index)]]) << (index * width)
        word = carry | (joined << (bit & 7))
        store_word(packed, bit >> 3, word)
        carry = word >> (((bit & 7) + step * width) & WHOLE_BYTES_MASK)
        bit += step * width
    for index in range(full_steps_end, len(indices)):
        word = carry | (uint64(table[indices[index]]) << (bit & 7))
        store_word(packed, bit >> 3, word)
        carry = word >> (((bit & 7) + width) & WHOLE_BYTES_MASK)
        bit += width


@kernel((reads("uint32"), reads("uint32"), INT, writes("uint8")))
def _pack(indices: Array, table: Array, width: int, packed: Array) -> None:
    # Each branch joins at most 56 bits. A constant step lets LLVM unroll the inner loop.
    if width <= 7:
        _pack_by(8, indices, table, width, packed)
    elif width <= 14:
        _pack_by(4, indices, table, width, packed)
    elif width <= 28:
        _pack_by(2, indices, table, width, packed)
    else:
        _pack_by(1, indices, table, width, packed)


@kernel((reads("uint8"), INT, writes("uint32")))
def _unpack(packed: Array, width: int, indices: Array) -> None:
    """Unpacks whole groups of codes. A group takes exactly `width` bytes."""
    mask = (uint64(1) << width) - uint64(1)
    for group in range(len(indices) // CODE_GROUP):
        for index in range(CODE_GROUP):
            bit = index * width
            word = load_word(packed, group * width + (bit >> 3))
            indices[uint64(group * CODE_GROUP + index)] = (word >> (bit & 7)) & mask
