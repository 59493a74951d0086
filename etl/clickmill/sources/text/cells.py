"""The rules for a cell in plain Python, to recognise a file and to explain a refusal."""

import re
from collections.abc import Mapping, Sequence

from clickmill.arrays import DENSE_ZERO_KEY
from clickmill.errors import DataError
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, MISSING_WORDS, Schema

BLANKS = b" \t\r"
HASH_DIGITS = 8
MIN_SHORT_VALUES = 2
"""A single short value is more likely damage than a way of writing."""
MAX_VALUES_ALL_SHORT = 4
INTEGER_DIGITS = 10

# Without an exponent, a comma before three digits may mark thousands, and so is no decimal comma.
_NUMBER = re.compile(
    rb"(?P<sign>[+-]?)(?P<whole>[0-9]++)"
    rb"(?:(?:\.|,(?=[0-9]{1,2}\Z|[0-9]*+[eE]))(?P<fraction>[0-9]*+))?"
    rb"(?:[eE](?P<exponent_sign>[+-]?)(?P<exponent>[0-9]++))?"
)
_HASH = re.compile(rb"[0-9a-f]{8}|0x[0-9a-f]{1,8}")
_SHORT_HASH = re.compile(rb"[0-9a-f]{1,7}")


def bare(cell: bytes) -> bytes:
    """Without blanks and quotes."""
    cell = cell.strip(BLANKS)
    quoted = len(cell) > 1 and cell[0] == cell[-1] == ord('"')
    return cell[1:-1].strip(BLANKS) if quoted else cell


def is_missing(cell: bytes) -> bool:
    return not cell or cell.lower() in MISSING_WORDS


def integer(cell: bytes) -> int | None:
    """Returns the cell's value if it is a whole number of 32 bits, however it is written."""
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
    return _HASH.fullmatch(cell.lower()) is not None


def is_short_hash(cell: bytes) -> bool:
    return _SHORT_HASH.fullmatch(cell.lower()) is not None


def is_valid(role: int, cell: bytes, schema: Schema, *, short_hashes: bool = False) -> bool:
    """For a bare cell."""
    if role == LABEL_ROLE:
        return integer(cell) in (0, 1)
    if role == IGNORED_ROLE or is_missing(cell):
        return True
    if schema.is_categorical(role):
        return is_hash(cell) or (short_hashes and is_short_hash(cell))
    return role != BLANK_ROLE and integer(cell) is not None


def zeros_were_dropped(columns: Mapping[str, Sequence[bytes]], where: str) -> bool:
    """Whether a sample of categorical columns comes from a writer that drops leading zeros.

    Hashes are spread evenly, so one in 16 then is short, and the rest still have eight digits.
    """
    cells = [cell for column in columns.values() for cell in column if not is_missing(cell)]
    short = list(filter(is_short_hash, cells))
    keeps_zeros = any(cell.startswith(b"0") and len(cell) == HASH_DIGITS for cell in cells)
    if keeps_zeros or len(set(short)) < MIN_SHORT_VALUES:
        return False
    for name, column in columns.items():
        values = {cell for cell in column if not is_missing(cell)}
        if _are_decimal_ids(values):
            raise DataError(
                f'{where}, column {name}: it holds decimal numbers such as "{min(values).decode()}"'
                ", where hex hashes belong.\nThe data may be prepared already, with ids in place "
                "of the hashes. Give the raw logs."
            )
        if len(values) > MAX_VALUES_ALL_SHORT and all(map(is_short_hash, values)):
            return False
    return 2 * len(short) < len(cells)


def _are_decimal_ids(values: set[bytes]) -> bool:
    """One hash in 40 has no letter, so a column of one or two long values proves nothing."""
    if not all(map(bytes.isdigit, values)) or not any(map(is_short_hash, values)):
        return False
    return len(values) > 2 or all(len(value) < HASH_DIGITS - 1 for value in values)
