"""This module packs codes into as few bits as they need, lowest bit first, as Parquet does.

The kernels load and store unaligned 64-bit words. Bit `b` lies in byte `b >> 3`, at position `b &
7`.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numpy import uint64

from clickmill.arrays import CODE_GROUP, CODE_SLACK_BYTES, Array, Codes
from clickmill.backends.cpu.intrinsics import I32, I64, intrinsic, pointer, splat, store_word
from clickmill.backends.cpu.jit import INT, helper, kernel, reads, types, writes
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
    unpack_into(codes.packed, codes.width, indices)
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


def _group_unpacker(codes_per_word: int) -> Any:
    """Returns an intrinsic that unpacks one group of codes with vector shifts.

    It loads a word for every `codes_per_word` codes, copies it to that many lanes, and shifts each
    lane to its own code. Those codes and up to 7 bits before them must fit in the word.
    """

    @intrinsic
    def unpack_group(
        _: Any, packed: Any, position: Any, width: Any, base: Any, output: Any, index: Any
    ) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            source, start, bits, addend, target, first = args
            words = shifts = ir.Constant(ir.VectorType(I64, CODE_GROUP), ir.Undefined)
            for lane in range(CODE_GROUP):
                first_bit = builder.mul(bits, I64(lane - lane % codes_per_word))
                offset = builder.add(start, builder.lshr(first_bit, I64(3)))
                word = builder.load(pointer(context, builder, packed, source, offset, I64), align=1)
                bit_in_word = builder.mul(bits, I64(lane % codes_per_word))
                shift = builder.add(builder.and_(first_bit, I64(7)), bit_in_word)
                words = builder.insert_element(words, word, I32(lane))
                shifts = builder.insert_element(shifts, shift, I32(lane))
            codes = builder.trunc(builder.lshr(words, shifts), ir.VectorType(I32, CODE_GROUP))
            mask = builder.trunc(builder.sub(builder.shl(I64(1), bits), I64(1)), I32)
            codes = builder.and_(codes, splat(builder, mask, CODE_GROUP))
            codes = builder.add(codes, splat(builder, builder.trunc(addend, I32), CODE_GROUP))
            builder.store(codes, pointer(context, builder, output, target, first, codes.type), 4)
            return context.get_dummy_value()

        return types.void(packed, INT, INT, INT, output, INT), generate

    return unpack_group


_unpack_narrow_group = _group_unpacker(4)
_unpack_wide_group = _group_unpacker(1)
MAX_NARROW_WIDTH = 14
"""Four codes of this width fit in a word."""


@helper
def unpack_groups(
    packed: Array, position: int, width: int, base: int, output: Array, start: int, count: int
) -> None:
    """Writes `base` plus each of `count` codes to `output[start:]`, rounded up to whole groups.

    The codes begin at byte `position`. A group takes exactly `width` bytes.
    """
    if width <= MAX_NARROW_WIDTH:
        for index in range(start, start + count, CODE_GROUP):
            _unpack_narrow_group(packed, position, width, base, output, index)
            position += width
    else:
        for index in range(start, start + count, CODE_GROUP):
            _unpack_wide_group(packed, position, width, base, output, index)
            position += width


@kernel((reads("uint8"), INT, writes("uint32")))
def unpack_into(packed: Array, width: int, indices: Array) -> None:
    """Fills `indices`, which must have whole groups, with the first codes of `packed`."""
    unpack_groups(packed, 0, width, 0, indices, 0, len(indices))
