"""The rules for a plainly written cell, as branch-free arithmetic on its first eight bytes.

Each function treats a 64-bit word as eight bytes side by side, the cell's first byte lowest. With
no branches, LLVM turns a loop over many cells into vector code.
"""

from typing import Any

import numpy as np
from numpy import uint64

from clickmill.arrays import DENSE_ZERO_KEY
from clickmill.backends.cpu.jit import helper
from clickmill.backends.cpu.text.cells import MINUS, ZERO

WORD_BYTES = 8


def _each_byte(byte: int) -> np.uint64:
    return uint64(byte * 0x0101010101010101)


HIGH_BITS, LOW_NIBBLES = _each_byte(0x80), _each_byte(0x0F)
ZEROS, LOWER_CASE = _each_byte(ZERO), _each_byte(0x20)
# Adding 0x80 - c to an ASCII byte sets its high bit exactly when the byte is at least c.
FROM_0, PAST_9 = _each_byte(0x80 - ord("0")), _each_byte(0x7F - ord("9"))
FROM_A, PAST_F = _each_byte(0x80 - ord("a")), _each_byte(0x7F - ord("f"))
FROM_TEN = _each_byte(0x80 - 10)
FIRST_BYTE, LOW_HALF = uint64(0xFF), uint64(0xFFFFFFFF)
EVEN_BYTES, EVEN_PAIRS = uint64(0x00FF00FF00FF00FF), uint64(0x0000FFFF0000FFFF)


@helper
def hex_key(word: Any) -> tuple[Any, Any]:
    """The value of eight hex digits, and whether they all are hex digits."""
    digits = (word + FROM_0) & ~(word + PAST_9)
    lower = word | LOWER_CASE
    letters = (lower + FROM_A) & ~(lower + PAST_F) & HIGH_BITS
    valid = ((digits | letters) & ~word & HIGH_BITS) == HIGH_BITS
    # The low nibble of "a" is 1, so letters need 8 + 1 more.
    value = (word & LOW_NIBBLES) + (letters >> 4) + (letters >> 7)
    value = ((value << 4) | (value >> 8)) & EVEN_BYTES
    value = ((value << 8) | (value >> 16)) & EVEN_PAIRS
    return ((value << 16) | (value >> 32)) & LOW_HALF, valid


@helper
def short_integer_key(word: Any, length: Any) -> tuple[Any, Any]:
    """The key of an integer of one to eight bytes, and whether it is an integer."""
    negative = (word & FIRST_BYTE) == uint64(MINUS)
    digits = word ^ ZEROS
    digits = digits & ~FIRST_BYTE if negative else digits
    # The shift drops the bytes after the cell, and brings in leading zeros.
    digits <<= ((WORD_BYTES - length) * 8) & 63
    valid = (((digits + FROM_TEN) | digits) & HIGH_BITS) == uint64(0)
    value = (digits * uint64(10) + (digits >> 8)) & EVEN_BYTES
    value = (value * uint64(100) + (value >> 16)) & EVEN_PAIRS
    value = (value * uint64(10_000) + (value >> 32)) & LOW_HALF
    key = uint64(DENSE_ZERO_KEY) - value if negative else uint64(DENSE_ZERO_KEY) + value
    return key, valid & (length > negative)
