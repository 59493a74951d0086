"""This module converts a plainly written cell with branch-free arithmetic on its first 8 bytes.

The technique is SWAR (SIMD within a register): a 64-bit word is treated as eight bytes side by
side, with the cell's first byte lowest. ASCII leaves the high bit of each byte free, so one
addition can compare all eight bytes without a carry between them. Since there are no branches, LLVM
also turns a loop over many cells into vector code.
"""

from typing import Any

import numpy as np
from numpy import uint64

from clickmill.arrays import DENSE_ZERO_KEY
from clickmill.backends.cpu.jit import helper
from clickmill.backends.cpu.text.cells import MINUS, ZERO

WORD_BYTES = 8


def _each_byte(byte: int) -> np.uint64:
    """Returns a word that has this value in each of its eight bytes."""
    return uint64(byte * 0x0101010101010101)


HIGH_BITS = _each_byte(0x80)
LOW_NIBBLES = _each_byte(0x0F)
ASCII_ZEROS = _each_byte(ZERO)
LOWER_CASE_BITS = _each_byte(0x20)

# Adding 0x80 - c to an ASCII byte sets its high bit exactly when the byte is at least c.
AT_LEAST_0 = _each_byte(0x80 - ord("0"))
ABOVE_9 = _each_byte(0x7F - ord("9"))
AT_LEAST_A = _each_byte(0x80 - ord("a"))
ABOVE_F = _each_byte(0x7F - ord("f"))
AT_LEAST_TEN = _each_byte(0x80 - 10)

FIRST_BYTE = uint64(0xFF)
# Eight digits become a number in three steps, each of which joins neighbouring groups of digits.
# These masks keep the four 2-digit groups, then the two 4-digit groups, and then the whole number.
EVEN_BYTES = uint64(0x00FF00FF00FF00FF)
EVEN_PAIRS = uint64(0x0000FFFF0000FFFF)
LOW_HALF = uint64(0xFFFFFFFF)


@helper
def hex_key(word: Any) -> tuple[Any, Any]:
    """Returns the value of eight hex digits, and whether all eight bytes are hex digits."""
    # `digits` and `letters` have the high bit set in each byte that lies in their range.
    digits = (word + AT_LEAST_0) & ~(word + ABOVE_9)
    lower = word | LOWER_CASE_BITS
    letters = (lower + AT_LEAST_A) & ~(lower + ABOVE_F) & HIGH_BITS
    # `~word` rejects bytes that are not ASCII, for which the comparisons do not hold.
    valid = ((digits | letters) & ~word & HIGH_BITS) == HIGH_BITS
    # The low nibble of "a" is 1, so letters need 9 more. Their high bit gives the 8 and the 1.
    value = (word & LOW_NIBBLES) + (letters >> 4) + (letters >> 7)
    value = ((value << 4) | (value >> 8)) & EVEN_BYTES
    value = ((value << 8) | (value >> 16)) & EVEN_PAIRS
    return ((value << 16) | (value >> 32)) & LOW_HALF, valid


@helper
def short_integer_key(word: Any, length: Any) -> tuple[Any, Any]:
    """Returns the key of a cell of one to eight bytes, and whether the cell is an integer."""
    negative = (word & FIRST_BYTE) == uint64(MINUS)
    digits = word ^ ASCII_ZEROS  # The digits become 0 to 9, and any other byte becomes larger.
    digits = digits & ~FIRST_BYTE if negative else digits  # The sign becomes a leading zero.
    # The shift drops the bytes after the cell, and brings in leading zeros.
    digits <<= ((WORD_BYTES - length) * 8) & 63
    valid = (((digits + AT_LEAST_TEN) | digits) & HIGH_BITS) == uint64(0)
    value = (digits * uint64(10) + (digits >> 8)) & EVEN_BYTES
    value = (value * uint64(100) + (value >> 16)) & EVEN_PAIRS
    value = (value * uint64(10_000) + (value >> 32)) & LOW_HALF
    key = uint64(DENSE_ZERO_KEY) - value if negative else uint64(DENSE_ZERO_KEY) + value
    return key, valid & (length > negative)  # A minus sign alone is not an integer.
