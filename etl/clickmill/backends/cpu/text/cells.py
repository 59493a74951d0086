"""This module parses one cell a byte at a time, and accepts every form that a cell may have.

A cell may be surrounded by blanks and double quotes. An integer may have a sign, a decimal point or
comma, and an exponent, as long as its value is whole. A hash may be in upper or lower case, and may
start with 0x. backends/gpu/kernels/cells.cuh repeats these rules in C++.
"""

from typing import Any

from clickmill.arrays import DENSE_ZERO_KEY, KEY_SPACE, Array
from clickmill.backends.cpu.jit import helper
from clickmill.schema import BLANK_ROLE, LABEL_ROLE, MISSING_WORDS

SPACE, TAB, RETURN, QUOTE, PLUS, MINUS, POINT, COMMA, ZERO = b' \t\r"+-.,0'
UPPER_A, UPPER_Z, LOWER_A, LOWER_E, LOWER_F, LOWER_X = b"AZaefx"
HASH_DIGITS = 8
THOUSANDS_DIGITS = 3
"""Without an exponent, a comma before this many digits or more is refused, as in 5,000.

It may be a thousands separator. A point before zeros is always a decimal point, so 5.000 is five.
"""

# These are returned in place of a key, which is never negative.
MISSING = -1
BAD = -2

# Each word that means "missing" is packed into one integer. A leading 1 preserves its length.
_MISSING_CODES = tuple(int.from_bytes(b"\1" + word) for word in MISSING_WORDS)
_LONGEST_MISSING_WORD = max(map(len, MISSING_WORDS))


@helper
def is_blank(byte: Any) -> Any:
    """Returns whether the byte is a space, a tab or a carriage return."""
    return (byte == SPACE) | (byte == TAB) | (byte == RETURN)


@helper
def cell_key(text: Array, start: Any, end: Any, is_hash: bool, short_hashes: bool) -> int:
    """Returns the key of the cell `text[start:end]`, or MISSING, or BAD."""
    start, end = _trimmed(text, start, end)
    if end - start >= 2 and text[start] == QUOTE and text[end - 1] == QUOTE:
        start, end = _trimmed(text, start + 1, end - 1)
    if start == end:
        return MISSING
    key = _hash_key(text, start, end, short_hashes) if is_hash else _integer_key(text, start, end)
    return MISSING if key == BAD and _is_missing_word(text, start, end) else key


@helper
def store_key(key: int, role: int, row: int, labels: Array, keys: Array, missing: Array) -> bool:
    """Writes a result of `cell_key` to a block, and returns whether it is valid for the role."""
    if role == BLANK_ROLE:
        return key == MISSING
    if role == LABEL_ROLE:
        labels[row] = key & 1  # DENSE_ZERO_KEY is even, so the lowest bit is the label.
        return 0 <= key - DENSE_ZERO_KEY <= 1
    keys[role, row] = max(key, 0)
    missing[role, row] = key == MISSING
    return key != BAD


@helper
def _trimmed(text: Array, start: int, end: int) -> tuple[int, int]:
    while start < end and is_blank(text[start]):
        start += 1
    while start < end and is_blank(text[end - 1]):
        end -= 1
    return start, end


@helper
def _lower(byte: Any) -> int:
    """Returns the byte in lower case."""
    if UPPER_A <= int(byte) <= UPPER_Z:
        return int(byte) + (LOWER_A - UPPER_A)
    return int(byte)


@helper
def _is_missing_word(text: Array, start: int, end: int) -> bool:
    """Returns whether the cell is one of MISSING_WORDS, in any case."""
    if end - start > _LONGEST_MISSING_WORD:
        return False
    code = 1
    is_match = False
    for position in range(start, end):
        code = code * 256 + _lower(text[position])
    for missing_code in _MISSING_CODES:
        is_match |= code == missing_code
    return is_match


@helper
def _read_sign(text: Array, position: int, end: int) -> tuple[int, int]:
    """Returns -1 or 1, and the position after the sign if there is one."""
    if position < end and int(text[position]) == MINUS:
        return -1, position + 1
    if position < end and int(text[position]) == PLUS:
        return 1, position + 1
    return 1, position


@helper
def _read_digits(text: Array, position: int, end: int) -> tuple[int, int]:
    """Returns the value of a run of digits, capped at KEY_SPACE, and the position after it."""
    value = 0
    while position < end and 0 <= int(text[position]) - ZERO <= 9:
        value = min(value * 10 + int(text[position]) - ZERO, KEY_SPACE)
        position += 1
    return value, position


@helper
def _integer_key(text: Array, start: int, end: int) -> int:
    """Returns the key of an integer cell, or BAD if it is not an integer that fits in 32 bits."""
    sign, digits_start = _read_sign(text, start, end)
    value, point = _read_digits(text, digits_start, end)
    if point == digits_start:
        return BAD
    position = point
    # A fraction of zeros, as in 5.0, changes nothing.
    if position < end and text[position] == POINT:
        position += 1
        while position < end and text[position] == ZERO:
            position += 1
    if position < end:
        value = _scientific_value(text, digits_start, point, end)
    key = DENSE_ZERO_KEY + sign * value
    return key if 0 <= key < KEY_SPACE else BAD


@helper
def _scientific_value(text: Array, digits_start: int, point: int, end: int) -> int:
    """Returns the magnitude of a cell with an exponent or a decimal comma, such as 1.2E+05 or 5,0.

    The result is KEY_SPACE or more if the cell is malformed, too large, or not a whole number. The
    leading digits are `text[digits_start:point]`. The exponent only moves the decimal point among
    the digits, so nothing is rounded.
    """
    mantissa_end = point
    exponent = 0
    if text[point] == POINT or text[point] == COMMA:
        _, mantissa_end = _read_digits(text, point + 1, end)
    if mantissa_end < end:
        sign, exponent_start = _read_sign(text, mantissa_end + 1, end)
        exponent, exponent_end = _read_digits(text, exponent_start, end)
        if _lower(text[mantissa_end]) != LOWER_E or exponent_start == end or exponent_end < end:
            return KEY_SPACE
        exponent *= sign
    elif not 0 < mantissa_end - point - 1 < THOUSANDS_DIGITS:
        return KEY_SPACE  # 5,0 is five, but 5,000 may be five thousand.
    value = 0
    whole_digits = point - digits_start + exponent
    for position in range(digits_start, mantissa_end):
        if position == point:
            continue
        if whole_digits > 0:
            value = min(value * 10 + int(text[position]) - ZERO, KEY_SPACE)
        elif text[position] != ZERO:
            return KEY_SPACE
        whole_digits -= 1
    while whole_digits > 0 and 0 < value < KEY_SPACE:
        value = value * 10
        whole_digits -= 1
    return value


@helper
def _hash_key(text: Array, start: int, end: int, short_hashes: bool) -> int:
    """Returns the value of a hex cell, or BAD. `short_hashes` allows fewer than eight digits."""
    has_prefix = end - start > 2 and int(text[start]) == ZERO and _lower(text[start + 1]) == LOWER_X
    if has_prefix:
        start += 2
    length = end - start
    # The prefix shows that a short cell is hex, and not a decimal id.
    if length > HASH_DIGITS or (length < HASH_DIGITS and not (short_hashes or has_prefix)):
        return BAD
    key = 0
    valid = True
    for position in range(start, end):
        byte = _lower(text[position])
        is_letter = (byte >= LOWER_A) & (byte <= LOWER_F)
        valid &= is_letter | ((byte >= ZERO) & (byte <= ZERO + 9))
        # A digit's low nibble is its value. That of "a" is 1, so letters need 9 more. Letters and
        # digits come in random order, so a branch here would often be mispredicted.
        key = key * 16 + (byte & 15) + 9 * is_letter
    return key if valid else BAD
