"""Parses and checks single cells in plain Python, by the same rules as the kernels.

That is used to detect a file's dialect and to explain a bad row. All functions but `strip_cell` and
`split_cells` expect cells that are already stripped.
"""

import re
from collections.abc import Mapping, Sequence

from clickmill.arrays import DENSE_ZERO_KEY
from clickmill.errors import DataError
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, MISSING_WORDS, Schema

BLANKS = b" \t\r"
"""The characters that may surround a cell."""
HASH_DIGITS = 8
MIN_SHORT_VALUES = 2
"""The number of distinct short hashes that shows a convention. One alone is probably damage."""
MAX_VALUES_ALL_SHORT = 4
"""A column with more distinct values than this, all of them short, does not hold hashes."""
INTEGER_DIGITS = 10
"""The maximum number of digits in a 32-bit integer."""

Cells = list[bytes]

# Without an exponent, a comma before three digits may mark thousands, so it is not a decimal comma.
_NUMBER = re.compile(
    rb"(?P<sign>[+-]?)(?P<whole>[0-9]++)"
    rb"(?:(?:\.|,(?=[0-9]{1,2}\Z|[0-9]*+[eE]))(?P<fraction>[0-9]*+))?"
    rb"(?:[eE](?P<exponent_sign>[+-]?)(?P<exponent>[0-9]++))?"
)
_HASH = re.compile(rb"[0-9a-f]{8}|0x[0-9a-f]{1,8}")
_SHORT_HASH = re.compile(rb"[0-9a-f]{1,7}")


def strip_cell(cell: bytes) -> bytes:
    """Removes the blanks and the double quotes around a cell."""
    cell = cell.strip(BLANKS)
    is_quoted = len(cell) > 1 and cell[0] == cell[-1] == ord('"')
    return cell[1:-1].strip(BLANKS) if is_quoted else cell


def split_cells(line: bytes, separator: bytes) -> Cells:
    """Returns the stripped cells of a line."""
    cells = line.split(separator)
    content = b"".join(cells)
    has_nothing_to_strip = content.translate(None, BLANKS + b'"') == content
    return cells if has_nothing_to_strip else list(map(strip_cell, cells))


def is_missing(cell: bytes) -> bool:
    """Returns whether the cell is empty, or is a word for a missing value, such as NA."""
    return not cell or cell.lower() in MISSING_WORDS


def parse_integer(cell: bytes) -> int | None:
    """Returns the value of a 32-bit integer in any notation, and None for any other cell."""
    if len(cell) < INTEGER_DIGITS and cell.isdigit():
        return int(cell)
    if not (match := _NUMBER.fullmatch(cell)):
        return None
    parts = match.groupdict(b"")
    digits = (parts["whole"] + parts["fraction"]).lstrip(b"0")
    if not digits:
        return 0
    # An exponent that is cut to ten digits is still far out of range.
    exponent = int(parts["exponent_sign"] + b"0" + parts["exponent"].lstrip(b"0")[:INTEGER_DIGITS])
    whole_digits = len(digits) - len(parts["fraction"]) + exponent
    if not len(digits.rstrip(b"0")) <= whole_digits <= INTEGER_DIGITS:
        return None
    value = int(parts["sign"] + digits[:whole_digits].ljust(whole_digits, b"0"))
    return value if -DENSE_ZERO_KEY <= value < DENSE_ZERO_KEY else None


def is_hash(cell: bytes) -> bool:
    """Returns whether the cell is eight hex digits, or up to eight after 0x."""
    return _HASH.fullmatch(cell.lower()) is not None


def is_short_hash(cell: bytes) -> bool:
    """Returns whether the cell is one to seven hex digits, like a hash without leading zeros."""
    return _SHORT_HASH.fullmatch(cell.lower()) is not None


def is_valid(role: int, cell: bytes, schema: Schema, *, short_hashes: bool = False) -> bool:
    """Returns whether the cell is allowed in a field with this role."""
    if role == LABEL_ROLE:
        return parse_integer(cell) in (0, 1)
    if role == IGNORED_ROLE or is_missing(cell):
        return True
    if schema.is_categorical(role):
        return is_hash(cell) or (short_hashes and is_short_hash(cell))
    return role != BLANK_ROLE and parse_integer(cell) is not None


def zeros_were_dropped(columns: Mapping[str, Sequence[bytes]], file_name: str) -> bool:
    """Returns whether a sample of categorical columns is from a writer that drops leading zeros.

    Hashes are uniformly distributed, so one in 16 is then short, and the rest still have eight
    digits. It raises a DataError if a column seems to hold decimal ids instead.
    """
    cells = [cell for column in columns.values() for cell in column if not is_missing(cell)]
    short_cells = list(filter(is_short_hash, cells))
    keeps_zeros = any(cell.startswith(b"0") and len(cell) == HASH_DIGITS for cell in cells)
    if keeps_zeros or len(set(short_cells)) < MIN_SHORT_VALUES:
        return False
    for name, column in columns.items():
        values = {cell for cell in column if not is_missing(cell)}
        if _are_decimal_ids(values):
            raise DataError(
                f"{file_name}, column {name}: it holds decimal numbers such as "
                f'"{min(values).decode()}" instead of hex hashes.\nThe data may be prepared '
                "already, with ids in place of the hashes. Use the raw logs."
            )
        if len(values) > MAX_VALUES_ALL_SHORT and all(map(is_short_hash, values)):
            return False
    return 2 * len(short_cells) < len(cells)


def _are_decimal_ids(values: set[bytes]) -> bool:
    """Returns whether a column's distinct values look like decimal ids rather than hashes.

    One hash in 40 has no letter, so one or two long values without a letter prove nothing.
    """
    if not all(map(bytes.isdigit, values)) or not any(map(is_short_hash, values)):
        return False
    return len(values) > 2 or all(len(value) < HASH_DIGITS - 1 for value in values)
