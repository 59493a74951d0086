"""This slow reference parser follows the documented rules, and does not import clickmill."""

import re
from decimal import Decimal

MISSING = {b"", b"na", b"nan", b"null", b"\\n", b"n/a", b"<na>", b"none"}
BLANKS = b" \t\r"
NUMBER = re.compile(rb"(?i)[-+]?[0-9]+(\.[0-9]*|,[0-9]{1,2}|([.,][0-9]*)?e[-+]?[0-9]+)?")


# The parser raises this for a cell or a line that the rules do not allow.
class BadCellError(Exception):
    pass


def cell_key(kind, cell, short_hashes):
    """Returns a cell's key, or -1 if it is missing, and raises BadCellError if it is invalid.

    `kind` is "label", "I", "C" or "blank". The key of a dense value is that value plus 2**31.
    """
    cell = cell.strip(BLANKS)
    if re.fullmatch(rb'".*"', cell, re.DOTALL):
        cell = cell[1:-1].strip(BLANKS)
    if cell.lower() in MISSING and kind != "label":
        return -1
    if kind == "C":
        digits = "1,8" if short_hashes else "8"
        if re.fullmatch(rb"(?i)0x[0-9a-f]{1,8}|[0-9a-f]{%s}" % digits.encode(), cell):
            return int(cell, 16)
    elif kind != "blank" and NUMBER.fullmatch(cell):
        # Decimal limits its exponents, and any with seven or more digits has the same effect.
        cell = re.sub(rb"(?i)(e[-+]?)0*[1-9][0-9]{6,}", rb"\g<1>9999999", cell)
        value = Decimal(cell.decode().replace(",", "."))
        if kind == "label" and value in (0, 1):
            return int(value)
        if kind == "I" and -(2**31) <= value < 2**31 and value == int(value):
            return int(value) + 2**31
    raise BadCellError


def read_lines(text, separator, names, *, short_hashes=False, pad=False):
    """Yields each non-blank line's number, with its keys by column name or None if it is bad.

    Among the `names`, "id" is ignored and "blank" must be empty.
    """
    lines = text.split(b"\n")
    for number, line in enumerate(lines, 1):
        cells = line.split(separator)
        try:
            if len(cells) != len(names) and not (pad and 1 < len(cells) < len(names)):
                raise BadCellError
            if len(cells) != len(names) and not line.strip(BLANKS + separator):
                continue
            if number == len(lines):  # A last line without a newline must not look truncated.
                ends_in_hash = names[len(cells) - 1].startswith("C") and cells[-1]
                if ends_in_hash and re.fullmatch(rb"(?i)\s*(0x)?[0-9a-f]{1,7}", cells[-1]):
                    raise BadCellError
                if not ends_in_hash and len(cells) < len(names):
                    raise BadCellError
            cells += [b""] * (len(names) - len(cells))
            yield (
                number,
                {
                    name: cell_key(name.rstrip("0123456789"), cell, short_hashes)
                    for name, cell in zip(names, cells, strict=True)
                    if name != "id"
                },
            )
        except BadCellError:
            if line.strip(BLANKS + separator):
                yield number, None
