"""Explains why a line or a cell is bad. The parsing kernels only detect that it is."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from clickmill.arrays import DENSE_ZERO_KEY
from clickmill.errors import DataError
from clickmill.schema import BLANK_ROLE, IGNORED_ROLE, LABEL_ROLE, LineRules, Schema
from clickmill.sources.text.cells import (
    BLANKS,
    is_hash,
    is_missing,
    is_short_hash,
    is_valid,
    split_cells,
)

MAX_QUOTED_CHARACTERS = 40
AVERAGE_CELL_BYTES = 6.25
"""The average size of a cell of real text, with its separator."""
MAX_TITLE_CELLS = 5
"""A spreadsheet pads a title with separators, but fills no more of its cells than this."""

_CORRECT_IT = "Correct it, or get the file again."
_REMOVE_HEADER = "This looks like a header among the rows. Remove it."
_REMOVE_TITLE = (
    "Remove it. A title is allowed only above the rows, if it starts with # or a header follows it."
)
_SEPARATOR_NAMES = {b"\t": "tab", b",": "comma", b";": "semicolon", b" ": "space", b"|": "bar"}
_WHOLE_NUMBER = re.compile(r"-?[0-9]+(\.0)?")


@dataclass(frozen=True)
class Problem:
    """An explanation of what is wrong with a row."""

    column: str
    """The name of the column, or the number of the field if it is not in the schema."""
    reason: str
    """A clause that says what is wrong."""
    remedy: str
    """One or more sentences that say what the user can do."""

    def to_error(self, location: str, *, skippable: bool = True) -> DataError:
        """Returns the error to raise. `location` names the file and the line or row.

        With `skippable`, the message also suggests --bad-rows skip.
        """
        message = f"{location}, column {self.column}: {self.reason}.\n{self.remedy}"
        if skippable:
            message += " To leave such rows out, use --bad-rows skip."
        return DataError(message)


@dataclass(frozen=True)
class Rejection:
    """A row that --bad-rows skip left out. The field names are stored in JSON files."""

    line: int
    """The line's number in its input split, from 1. In formats other than text, it counts rows."""
    column: str
    """The column of the first bad cell, as in `Problem`."""
    reason: str
    """A clause that says what is wrong, as in `Problem`."""
    text: str
    """The whole row as text."""


def separator_name(separator: bytes) -> str:
    """Returns a word for the separator, such as "tab", or else its code in hex."""
    if len(separator) > 1:
        return quote_value(separator)
    return _SEPARATOR_NAMES.get(separator, f"0x{separator.hex()}")


def as_text(raw: bytes) -> str:
    """Decodes UTF-8, and shows any invalid byte as a backslash escape."""
    return raw.decode(errors="backslashreplace")


def cell_text(cell: object) -> str:
    """Returns a cell of any type as text, which is empty for a null."""
    if cell is None:
        return ""
    return as_text(cell) if isinstance(cell, bytes) else str(cell)


def quote_value(cell: object) -> str:
    """Quotes a value for a message. It is shortened, and control characters are escaped."""
    text = "".join(
        character if character.isalpha() else character.encode("unicode_escape").decode()
        for character in cell_text(cell)[: MAX_QUOTED_CHARACTERS + 1]
    )
    if len(text) > MAX_QUOTED_CHARACTERS:
        return f'"{text[:MAX_QUOTED_CHARACTERS]}..."'
    return f'"{text}"'


def long_line_error(location: str, schema: Schema) -> DataError:
    """Returns the error to raise for a line that exceeds the length limit."""
    return DataError(
        f"{location}: the line is over 64 KB long, but a row has only about "
        f"{schema.row_bytes(AVERAGE_CELL_BYTES)} bytes.\n"
        "Check that this is a click log, with a newline after each row."
    )


def is_title(cells: Sequence[bytes]) -> bool:
    """Returns whether a line's stripped cells are words or a date, rather than part of a row."""
    if any(map(is_hash, reversed(cells))):  # A row usually ends in a hash.
        return False
    filled = [cell for cell in cells if not is_missing(cell)]
    if not filled:
        return False
    if len(filled) > MAX_TITLE_CELLS:  # A line of units fills many cells, but has no digit.
        return not re.search(rb"[0-9\0-\x08]", b"".join(filled))
    # The first cell must have a date or a letter that is not a hex digit, and no binary data.
    has_words = re.search(rb"[G-Zg-z\x80-\xff]|[0-9][-/][0-9]{1,2}[-/][0-9]", filled[0])
    return bool(has_words) and not re.search(rb"[\0-\x08]", filled[0])


def line_problem(line: bytes, rules: LineRules, schema: Schema) -> Problem | None:
    """Returns why the line is not a valid row, or None if it is one."""
    cells = split_cells(line, rules.separator)
    problem = _first_problem(cells, rules, schema)
    if not problem or problem.remedy == _REMOVE_HEADER:
        return problem
    if len(cells) > 1 and cells[0] and is_title(cells):
        reason = (
            f"{quote_value(line.rstrip(rules.separator + BLANKS))} looks like a title, not a row"
        )
        return Problem("1", reason, _REMOVE_TITLE)
    has_unclosed_quote = any(cell.startswith(b'"') and cell.count(b'"') % 2 for cell in cells)
    if has_unclosed_quote:
        remedy = (
            "A quoted cell may not hold the separator or a newline. Save numbers without thousands "
            "separators, and remove any other column with such cells."
        )
        return replace(problem, remedy=remedy)
    return problem


def truncation_problem(line: bytes, rules: LineRules, schema: Schema) -> Problem | None:
    """Returns a problem if a last line without a newline seems to be truncated.

    Such a line can still be valid under rules that allow short hashes or pad short rows.
    """
    cells = line.split(rules.separator)
    if len(cells) > len(rules.roles):
        return None
    last_field = len(cells) - 1
    last_cell = cells[last_field]
    is_categorical = schema.is_categorical(rules.roles[last_field])
    # A row that has only lost its trailing separators ends in a hash.
    ends_in_hash = is_categorical and bool(last_cell)
    if is_categorical and is_short_hash(last_cell.lstrip().lower().removeprefix(b"0x")):
        ending = f"{quote_value(last_cell)}, which may be a hash that was cut short"
    elif len(cells) < len(rules.roles) and not ends_in_hash:
        ending = "the middle of a row"
    else:
        return None
    return Problem(
        _field_name(rules.roles, last_field, schema),
        f"the file ends in {ending}",
        "Get the file again. If it is complete, add a newline at its end.",
    )


def cell_problem(role: int, cell: object, schema: Schema) -> Problem:
    """Explains why a cell, which is known to be bad, is not valid in its role."""
    if role == LABEL_ROLE:
        expected = "a label, 0 or 1"
    elif not schema.is_categorical(role):
        expected = "a 32-bit integer"
    elif isinstance(cell, bytes):
        expected = "a hex value of eight digits"
    else:
        expected = "a 32-bit hash"
    remedy = _cell_remedy(role, cell_text(cell), schema)
    return Problem(schema.role_name(role), f"{quote_value(cell)} is not {expected}", remedy)


def _first_problem(cells: list[bytes], rules: LineRules, schema: Schema) -> Problem | None:
    """Checks the number of fields, and then each cell in turn."""
    roles = rules.roles
    can_be_padded = rules.pad_short_rows and 1 < len(cells) < len(roles)
    if len(cells) != len(roles) and not can_be_padded:
        column = _field_name(roles, min(len(cells), len(roles) - 1), schema)
        noun = "fields" if len(cells) > 1 else "field"
        separator = separator_name(rules.separator)
        reason = f"the line has {len(cells)} {separator}-separated {noun}, not {len(roles)}"
        return Problem(column, reason, _field_count_remedy(len(cells), rules))
    padded_cells = cells + [b""] * (len(roles) - len(cells))
    for field, (role, cell) in enumerate(zip(roles, padded_cells, strict=True)):
        if role == BLANK_ROLE and not is_valid(role, cell, schema):
            reason = f"{quote_value(cell)} follows the last column, where other lines have nothing"
            return Problem(_field_name(roles, field, schema), reason, _CORRECT_IT)
        if not is_valid(role, cell, schema, short_hashes=rules.short_hashes):
            return cell_problem(role, cell, schema)
    return None


def _cell_remedy(role: int, text: str, schema: Schema) -> str:
    if schema.is_categorical(role) and re.fullmatch(r"[0-9.,]+E[+-][0-9]+", text):
        return "A spreadsheet may have rewritten it. Use the original file."
    if text.lower() in ("label", "click", "id", schema.label.lower(), schema.features[0].lower()):
        return _REMOVE_HEADER
    if role == LABEL_ROLE:
        return "If this field is not the label, add a header that names it. Otherwise correct it."
    if not schema.is_categorical(role):
        return _dense_remedy(text)
    if _WHOLE_NUMBER.fullmatch(text):
        return (
            "A spreadsheet may have taken it for a number, or the data may be prepared already. "
            "Use the original file."
        )
    if is_short_hash(text.encode()):
        return (
            "The file does not seem to drop leading zeros, so the hash may be cut short. "
            f"{_CORRECT_IT}"
        )
    return f"The file may be damaged. {_CORRECT_IT}"


def _dense_remedy(text: str) -> str:
    if _WHOLE_NUMBER.fullmatch(text):
        return f"It is out of range, and two cells may have run together. {_CORRECT_IT}"
    if re.fullmatch(r"-?[1-9][0-9]{0,2}([, '\xa0\u202f][0-9]{3})+", text):  # As in 1,234
        return "It may have a thousands separator. Save the numbers without one."
    if re.fullmatch(r"-?[1-9][0-9]{0,2}(\.[0-9]{3})+", text):  # As in 1.234
        return (
            "If the point separates thousands, save the numbers without it. Otherwise the data may "
            "be prepared already, so use the raw logs."
        )
    if re.fullmatch(r"\([0-9]+\)|[0-9]+-|\u2212[0-9]+", text):  # As in (5), 5- or a Unicode minus
        return "Save negative numbers with a plain minus sign in front, as in -1."
    if re.fullmatch(r"-?[0-9]*[.,][0-9]+([eE][+-]?[0-9]+)?|-?[0-9]+[eE][+-][0-9]+", text):
        if abs(float(text.replace(",", "."))) >= DENSE_ZERO_KEY:
            return f"It is out of range. {_CORRECT_IT}"
        return "The data may be prepared already. Use the raw logs."
    return f"The file may be damaged. {_CORRECT_IT}"


def _field_name(roles: tuple[int, ...], field: int, schema: Schema) -> str:
    """Returns the name of the field's column, or else the field's number, counted from 1."""
    if roles[field] in (IGNORED_ROLE, BLANK_ROLE):
        return str(field + 1)
    return schema.role_name(roles[field])


def _field_count_remedy(field_count: int, rules: LineRules) -> str:
    if field_count == 1:
        return f"It is not a row of a click log, and may be a title. {_REMOVE_TITLE}"
    if field_count > len(rules.roles):
        return f"Two rows may have run together, or a cell may hold the separator. {_CORRECT_IT}"
    return (
        f"If the row lost its trailing {separator_name(rules.separator)}s, use --pad-short-rows. "
        "If the file was cut short, get it again."
    )
