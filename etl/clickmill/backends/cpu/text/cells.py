"""The full rules for one cell, a byte at a time. gpu/kernels/cells.cuh repeats them in C++.

A cell may have blanks and double quotes round it. An integer may have a sign, a decimal point or
comma, and an exponent, as long as its value is whole. A hash may be in either case, and may start
with 0x.
"""

from typing import Any

from clickmill.arrays import DENSE_ZERO_KEY, KEY_SPACE, Array
from clickmill.backends.cpu.jit import helper
from clickmill.schema import BLANK_ROLE, LABEL_ROLE, MISSING_WORDS

SPACE, TAB, RETURN, QUOTE, PLUS, MINUS, POINT, COMMA, ZERO = b' \t\r"+-.,0'
UPPER_A, UPPER_Z, LOWER_A, LOWER_E, LOWER_F, LOWER_X = b"AZaefx"
HASH_DIGITS = 8
THOUSANDS_DIGITS = 3

MISSING, BAD = -1, -2
"""Returned in place of a key."""

# A leading 1 keeps the length in the number.
_MISSING_CODES = tuple(int.from_bytes(b"\1" + word) for word in MISSING_WORDS)
_LONGEST_MISSING_WORD = max(map(len, MISSING_WORDS))


@helper
def is_blank(byte: Any) -> Any:
    return (byte == SPACE) | (byte == TAB) | (byte == RETURN)


@helper
def cell_key(text: Array, start: Any, end: Any, is_hash: bool, short_hashes: bool) -> int:
    start, end = _trimmed(text, start, end)
    if end - start >= 2 and text[start] == QUOTE and text[end - 1] == QUOTE:
        start, end = _trimmed(text, start + 1, end - 1)
    if start == end:
        return MISSING
    key = _hash_key(text, start, end, short_hashes) if is_hash else _integer_key(text, start, end)
    return MISSING if key == BAD and _is_missing_word(text, start, end) else key


@helper
def store(key: int, role: int, row: int, labels: Array, keys: Array, missing: Array) -> bool:
    """Put what `cell_key` gave in a block. Returns whether it suits the role."""
    if role == BLANK_ROLE:
        return key == MISSING
    if role == LABEL_ROLE:
        labels[row] = key & 1
        return 0 <= key - DENSE_ZERO_KEY <= 1
    keys[role, row], missing[role, row] = max(key, 0), key == MISSING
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
    return int(byte) + (LOWER_A - UPPER_A) * (UPPER_A <= int(byte) <= UPPER_Z)


@helper
def _is_missing_word(text: Array, start: int, end: int) -> bool:
    if end - start > _LONGEST_MISSING_WORD:
        return False
    code, found = 1, False
    for at in range(start, end):
        code = code * 256 + _lower(text[at])
    for known in _MISSING_CODES:
        found |= code == known
    return found


@helper
def _sign(text: Array, at: int, end: int) -> tuple[int, int]:
    """Returns -1 or 1, and the position after the sign if there is one."""
    is_negative = at < end and int(text[at]) == MINUS
    return 1 - 2 * is_negative, at + (is_negative or (at < end and int(text[at]) == PLUS))


@helper
def _digits(text: Array, at: int, end: int) -> tuple[int, int]:
    """Returns the value of a run of digits, capped at KEY_SPACE, and the position after it."""
    value = 0
    while at < end and 0 <= int(text[at]) - ZERO <= 9:
        value = min(value * 10 + int(text[at]) - ZERO, KEY_SPACE)
        at += 1
    return value, at


@helper
def _integer_key(text: Array, start: int, end: int) -> int:
    sign, first = _sign(text, start, end)
    value, point = _digits(text, first, end)
    if point == first:
        return BAD
    at = point
    if at < end and text[at] == POINT:
        at += 1
        while at < end and text[at] == ZERO:
            at += 1
    if at < end:
        value = _scientific_value(text, first, point, end)
    key = DENSE_ZERO_KEY + sign * value
    return key if 0 <= key < KEY_SPACE else BAD


@helper
def _scientific_value(text: Array, first: int, point: int, end: int) -> int:
    """Returns the value of a cell such as 1.2E+05, or KEY_SPACE if it is no whole number.

    Its first digits lie from `first` to `point`. The exponent only moves the decimal point among
    the digits, so nothing is rounded.
    """
    last, exponent = point, 0
    if text[point] == POINT or text[point] == COMMA:
        _, last = _digits(text, point + 1, end)
    if last < end:
        sign, digits_start = _sign(text, last + 1, end)
        exponent, digits_end = _digits(text, digits_start, end)
        if _lower(text[last]) != LOWER_E or digits_start == end or digits_end < end:
            return KEY_SPACE
        exponent *= sign
    elif not 0 < last - point - 1 < THOUSANDS_DIGITS:  # 5,0 is five, but 5,000 may be thousands.
        return KEY_SPACE
    value, whole_digits = 0, point - first + exponent
    for at in range(first, last):
        if at == point:
            continue
        if whole_digits > 0:
            value = min(value * 10 + int(text[at]) - ZERO, KEY_SPACE)
        elif text[at] != ZERO:
            return KEY_SPACE
        whole_digits -= 1
    while whole_digits > 0 and 0 < value < KEY_SPACE:
        value, whole_digits = value * 10, whole_digits - 1
    return value


@helper
def _hash_key(text: Array, start: int, end: int, short_hashes: bool) -> int:
    prefixed = end - start > 2 and int(text[start]) == ZERO and _lower(text[start + 1]) == LOWER_X
    start += 2 * prefixed
    # The prefix says that a short cell is hex, and no decimal id.
    if end - start > HASH_DIGITS or (end - start < HASH_DIGITS and not (short_hashes or prefixed)):
        return BAD
    key, valid = 0, True
    for at in range(start, end):
        byte = _lower(text[at])
        is_letter = (byte >= LOWER_A) & (byte <= LOWER_F)
        valid &= is_letter | ((byte >= ZERO) & (byte <= ZERO + 9))
        key = key * 16 + (byte & 15) + 9 * is_letter
    return key if valid else BAD
